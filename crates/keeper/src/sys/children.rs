//! Starts the keeper's children, hands them descriptors, and reaps them.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::SigSet;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use rankwatch_core::types::cause::Exit;

use crate::sys::or_log::OrLog;
use crate::sys::{procfs, signals};

/// A process that is frozen in the kernel outlasts SIGKILL.
const DYING: Duration = Duration::from_secs(5);

pub fn copy(command: &Command) -> Command {
    let mut copy = Command::new(command.get_program());
    copy.args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => copy.env(name, value),
            None => copy.env_remove(name),
        };
    }
    copy
}

/// The child blocks the signals in `mask`, and finds the descriptor's number in the variable.
pub fn spawn(
    mut command: Command,
    mask: SigSet,
    passed: Option<(&str, BorrowedFd)>,
) -> io::Result<Pid> {
    let descriptor = passed.map(|(variable, descriptor)| {
        command.env(variable, descriptor.as_raw_fd().to_string());
        descriptor.as_raw_fd()
    });
    let prepare = move || {
        if let Some(descriptor) = descriptor {
            // SAFETY: it stays open until `spawn` has returned.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: `prepare` makes only system calls that are safe after a fork.
    let child = unsafe { command.pre_exec(prepare) }.spawn().map_err(|error| {
        let program = command.get_program().display();
        io::Error::new(error.kind(), format!("cannot start {program}: {error}"))
    })?;
    Ok(Pid::from_raw(child.id() as i32))
}

pub fn hand_over(socket: &impl AsRawFd, bytes: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
    let (bytes, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(descriptors)]);
    sendmsg::<()>(socket.as_raw_fd(), &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Kills these children, and reaps them.
pub fn end(pids: &[Pid]) {
    pids.iter().for_each(|pid| signals::send(*pid, libc::SIGKILL));
    await_exits(pids, DYING);
    for pid in pids {
        waitpid(*pid, Some(WaitPidFlag::WNOHANG)).map(drop).or_log("reap a killed child");
    }
}

/// Waits until these have closed their files, and leaves them to be reaped. Parents must come first.
pub fn await_exits(pids: &[Pid], limit: Duration) {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let start = Instant::now();
    for pid in pids {
        while waitid(Id::Pid(*pid), flags) == Ok(WaitStatus::StillAlive) && start.elapsed() < limit
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Every child that has ended, adopted orphans too. The `waitpid` of `nix` would lose one that a
/// real-time signal has killed.
pub fn reap() -> Vec<(Pid, Exit)> {
    let next = || {
        let mut status = 0;
        // SAFETY: `status` is a valid place to write to.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        (pid > 0).then(|| (Pid::from_raw(pid), procfs::decode_exit(status)))
    };
    std::iter::from_fn(next).collect()
}
