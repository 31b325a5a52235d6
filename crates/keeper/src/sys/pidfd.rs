//! Asks the kernel how a process ended that another has reaped. Linux knows that from 6.15 on.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use rankwatch_core::types::cause::Exit;

use crate::sys::procfs;

pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: Pid) -> Option<Self> {
        // SAFETY: takes no pointer.
        let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) };
        // SAFETY: the descriptor is new, and nothing else owns it.
        (descriptor >= 0).then(|| Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub fn exit(&self) -> Option<Exit> {
        // SAFETY: the structure holds only numbers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        let wanted = u64::from(libc::PIDFD_INFO_EXIT);
        info.mask = wanted;
        // SAFETY: the request's number holds the size of `info`, and no more than that is written.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) };
        (status == 0 && info.mask & wanted != 0).then(|| procfs::decode_exit(info.exit_code))
    }
}
