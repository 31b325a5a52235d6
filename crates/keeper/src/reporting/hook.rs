//! Runs one of the user's commands, apart from the job.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{ForkResult, Pid, fork};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::text::first_line;

use crate::sys::memory;
use crate::sys::or_log::OrLog;

struct Process {
    pid: Pid,
    since: Instant,
    /// A pipe of the job's would keep the launcher waiting.
    stderr: File,
}

pub struct Hook {
    option: &'static str,
    /// The program and its arguments. Empty if there is none.
    words: Vec<OsString>,
    /// Oldest first.
    running: Vec<Process>,
}

impl Hook {
    pub fn new(option: &'static str, words: Vec<OsString>) -> Self {
        Self { option, words, running: Vec::new() }
    }

    pub fn is_set(&self) -> bool {
        !self.words.is_empty()
    }

    /// Returns once there is a process. The keeper's loop comes here too, so this must not wait as
    /// `Command::spawn` does for the program to be loaded, from a file system that may hang.
    pub fn start(&mut self, last_argument: Option<&Path>, input: &[u8]) -> io::Result<()> {
        let Some((program, arguments)) = self.words.split_first() else { return Ok(()) };
        let (stdin, stderr) = (memory::file("rankwatch-event")?, memory::file("rankwatch-pager")?);
        stdin.write_all_at(input, 0)?;
        let mut command = Command::new(program);
        command.args(arguments).args(last_argument).process_group(0).env_remove("RANKWATCH_TOKEN");
        command.stdin(stdin).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        // SAFETY: the child takes no lock but the allocator's, which the C library resets, and that
        // of the environment, which nothing writes to once the keeper has threads.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => {
                self.running.push(Process { pid: child, since: Instant::now(), stderr });
            }
            ForkResult::Child => become_command(command),
        }
        Ok(())
    }

    pub fn pids(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.running.iter().map(|process| process.pid)
    }

    /// For how long the latest of those that still run has done so.
    pub fn latest_age(&self) -> Option<Duration> {
        self.running.last().map(|process| process.since.elapsed())
    }

    /// Ends the oldest, with their process groups. None is reaped yet, so their ids are theirs.
    pub fn kill_all_but(&self, newest: usize) {
        for process in self.running.iter().rev().skip(newest) {
            killpg(process.pid, Signal::SIGKILL).or_log("end a command that hangs");
        }
    }

    /// `None` if this child was not the command. An error is the text of a warning.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) -> Option<Result<(), String>> {
        let index = self.pids().position(|running| running == pid)?;
        let Process { stderr, .. } = self.running.remove(index);
        // Far more than is shown, so that a secret is whole when it is masked.
        let mut said = vec![0; 64 << 10];
        let length = stderr.read_at(&mut said, 0).unwrap_or(0);
        let said = first_line(&String::from_utf8_lossy(&said[..length]));
        Some(match exit {
            Exit::SUCCESS => Ok(()),
            _ => Err(format!("the {} command failed ({exit}): {said}", self.option)),
        })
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
