//! The process that writes one slot to disk.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use mio::net::UnixStream;
use nix::unistd::Pid;
use rankwatch_core::cause::Exit;
use rankwatch_core::text::clip;

use crate::{children, outbox, signals};

pub struct Saver {
    pub number: u32,
    /// `None` until the standby has forked it, and once it is reaped.
    pub pid: Option<Pid>,
    socket: UnixStream,
    slot: File,
}

impl Saver {
    /// Also returns the saver's end of its socket.
    pub fn new(number: u32, slot: &File) -> io::Result<(Self, std::os::unix::net::UnixStream)> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let (socket, slot) = (UnixStream::from_std(socket), slot.try_clone()?);
        Ok((Self { number, pid: None, socket, slot }, theirs))
    }

    pub fn release(&mut self, pid: Pid) {
        self.pid = Some(pid);
        let _ = children::hand_over(&self.socket, b"!", &[self.slot.as_raw_fd()]);
    }

    /// Why it failed, if it did.
    pub fn error(mut self, exit: Exit) -> Option<String> {
        self.pid = None;
        let mut said = Vec::new();
        outbox::drain(&mut self.socket, |bytes| {
            said.extend_from_slice(bytes);
            true
        });
        let said = clip(&String::from_utf8_lossy(&said), 2000);
        let error = if said.is_empty() { format!("the saver ended: {exit}") } else { said };
        (exit != Exit::SUCCESS).then_some(error)
    }
}

/// Its slot is about to be written again, so it must not read on.
impl Drop for Saver {
    fn drop(&mut self) {
        self.pid.into_iter().for_each(|pid| signals::send(pid, libc::SIGKILL));
    }
}
