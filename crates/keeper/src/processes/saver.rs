//! The process that writes one slot to disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use mio::net::UnixStream;
use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::protocol::peer_message::SaveError;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::duration::Limit;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::text::clip;

use crate::sys::liveness::Liveness;
use crate::sys::or_log::OrLog;
use crate::sys::{children, outbox, signals};

/// What a saver sends while it lives. Anything else is its error.
const HEARTBEAT: u8 = 0;
const DETACH: &[u8] = b"d";
const CANCEL: &[u8] = b"c";

pub struct Saver {
    pub number: u32,
    /// Whose part it writes.
    pub rank: Rank,
    /// `None` until the fork server has forked it, and once it is reaped.
    pub pid: Option<Pid>,
    socket: UnixStream,
    /// The slot, and any pool's memory.
    files: Vec<File>,
    said: Vec<u8>,
    liveness: Liveness,
    is_detached: bool,
}

impl Saver {
    /// Also returns the saver's end of its socket.
    pub fn new(
        number: u32,
        rank: Rank,
        files: Vec<File>,
    ) -> io::Result<(Self, std::os::unix::net::UnixStream)> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let socket = UnixStream::from_std(socket);
        let (said, liveness) = Default::default();
        Ok((
            Self { number, rank, pid: None, socket, files, said, liveness, is_detached: false },
            theirs,
        ))
    }

    pub fn release(&mut self, pid: Pid) {
        self.pid = Some(pid);
        if !self.is_detached {
            self.hand_over_slot();
        }
    }

    fn hand_over_slot(&self) {
        // This fails only if it has died already, which is noticed by itself.
        let descriptors: Vec<_> = self.files.iter().map(File::as_raw_fd).collect();
        children::hand_over(&self.socket, b"!", &descriptors).or_log("hand the saver its slot");
    }

    /// Lets it finish even if the keeper's process group is killed, and even before it is forked.
    pub fn detach(&mut self) {
        if !std::mem::replace(&mut self.is_detached, true) {
            if self.pid.is_none() {
                self.hand_over_slot();
            }
            self.socket.write_all(DETACH).or_log("detach the saver");
        }
    }

    /// Says whether it has sent anything.
    fn listen(&mut self) -> bool {
        let mut heard = false;
        outbox::drain(&mut self.socket, |bytes| {
            self.said.extend(bytes.iter().filter(|byte| **byte != HEARTBEAT));
            heard = true;
            true
        });
        heard
    }

    pub fn is_frozen(&mut self, now: Time, unresponsive: Limit) -> bool {
        if self.listen() {
            self.liveness.hear(now);
        }
        self.pid.is_some_and(|pid| self.liveness.is_frozen(now, pid, unresponsive))
    }

    /// Why it failed, if it did.
    pub fn error(mut self, exit: Exit) -> Option<SaveError> {
        self.pid = None;
        self.listen();
        let said = clip(&String::from_utf8_lossy(&self.said), 2000);
        let lost_saver = said.is_empty();
        let text = if lost_saver { format!("the saver ended: {exit}") } else { said };
        (exit != Exit::SUCCESS).then_some(SaveError { text, lost_saver })
    }
}

/// Its slot is about to be written again, so it must not read on.
impl Drop for Saver {
    fn drop(&mut self) {
        match self.pid {
            Some(pid) => signals::send(pid, libc::SIGKILL),
            None if self.is_detached => self.socket.write_all(CANCEL).or_log("cancel the save"),
            None => {}
        }
    }
}
