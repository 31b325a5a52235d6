//! Runs the command of `--on-incident`, apart from the job.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rankwatch_core::cause::Exit;
use rankwatch_core::text::first_line;

use crate::{children, memory};

#[derive(Default)]
pub struct Pager {
    /// The program and its arguments. Empty if there is none.
    words: Vec<OsString>,
    /// With the file that takes its stderr. A pipe of the job's would keep the launcher waiting.
    running: Vec<(Pid, File)>,
}

impl Pager {
    pub fn new(words: Vec<OsString>) -> Self {
        Self { words, running: Vec::new() }
    }

    pub fn page(&mut self, incident: &Path) -> io::Result<()> {
        let Some((program, arguments)) = self.words.split_first() else { return Ok(()) };
        let stderr = memory::file("rankwatch-pager")?;
        let mut command = Command::new(program);
        command.args(arguments).arg(incident).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        self.running.push((children::spawn(command, SigSet::empty(), None)?, stderr));
        Ok(())
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.running.iter().map(|(pid, _)| *pid)
    }

    /// A warning, if this child was a command that has failed.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) -> Option<String> {
        let index = self.pids().position(|it| it == pid)?;
        let (_, stderr) = self.running.swap_remove(index);
        let mut said = [0; 500];
        let length = stderr.read_at(&mut said, 0).unwrap_or(0);
        let said = first_line(&String::from_utf8_lossy(&said[..length]));
        (exit != Exit::SUCCESS)
            .then(|| format!("the --on-incident command failed ({exit}): {said}"))
    }
}
