//! Runs the command of `--on-incident`, apart from the job.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, Pid, fork};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::text::first_line;

use crate::sys::memory;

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

    pub fn has_a_command(&self) -> bool {
        !self.words.is_empty()
    }

    /// Returns once there is a process. The keeper's loop shares the pager, so this must not wait
    /// as `Command::spawn` does for the program to be loaded, from a file system that may hang.
    pub fn page(&mut self, incident: &Path) -> io::Result<()> {
        let Some((program, arguments)) = self.words.split_first() else { return Ok(()) };
        let stderr = memory::file("rankwatch-pager")?;
        let mut command = Command::new(program);
        command.args(arguments).arg(incident).process_group(0).env_remove("RANKWATCH_TOKEN");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        // SAFETY: the child takes no lock but the allocator's, which the C library resets, and that
        // of the environment, which nothing writes to once the keeper has threads.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => self.running.push((child, stderr)),
            ForkResult::Child => become_command(command),
        }
        Ok(())
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.running.iter().map(|(pid, _)| *pid)
    }

    /// A warning, if this child was a command that has failed.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) -> Option<String> {
        let index = self.pids().position(|running| running == pid)?;
        let (_, stderr) = self.running.swap_remove(index);
        // Far more than is shown, so that a secret is whole when it is masked.
        let mut said = vec![0; 64 << 10];
        let length = stderr.read_at(&mut said, 0).unwrap_or(0);
        let said = first_line(&String::from_utf8_lossy(&said[..length]));
        (exit != Exit::SUCCESS)
            .then(|| format!("the --on-incident command failed ({exit}): {said}"))
    }
}

fn become_command(mut command: Command) -> ! {
    let prepare = || {
        // While the program loads, the keeper's sockets would stay open, and hide its death.
        // SAFETY: nothing here uses them again. A kernel without this call closes them at the exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` makes only system calls that are safe after a fork.
    let error = unsafe { command.pre_exec(prepare) }.exec();
    let message = format!("cannot start {}: {error}", command.get_program().display());
    // SAFETY: descriptor 2 is open. `io::stderr` has a lock, which another thread may have held.
    let _ = nix::unistd::write(unsafe { BorrowedFd::borrow_raw(2) }, message.as_bytes());
    // SAFETY: ends the child, and runs none of the keeper's exit handlers.
    unsafe { libc::_exit(127) }
}
