//! The fork server: a Python that has made the worker's slow imports, and forks on the keeper's
//! order.
//!
//! An order is JSON, with a socket for the new process. The answer is that process's id, given
//! once the keeper has adopted it. It does nothing until the keeper writes to its socket:
//! for a worker, first its variables and its signal mask.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, socketpair};
use nix::unistd::{Pid, getpgrp};
use rankwatch_core::Time;
use rankwatch_core::protocol::worker_message::FORK_SERVER;
use rankwatch_core::types::duration::Limit;

use crate::sys::liveness::Liveness;
use crate::sys::memory::Memory;
use crate::sys::or_log::OrLog;
use crate::sys::{children, signals};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Worker,
    /// The one with this number.
    Standby(u32),
    /// For the save with this number.
    Saver(u32),
}

pub struct ForkServer {
    pub pid: Pid,
    socket: OwnedFd,
    /// `None` for an answer that nobody takes up.
    ordered: VecDeque<Option<Role>>,
    liveness: Liveness,
}

/// It is started as a worker is. `saves` says that there is a state folder.
pub fn command(worker: &Command, saves: bool) -> Command {
    let mut command = children::copy(worker);
    // If the keeper's group is killed while it still imports, it forks the saver even so. A group
    // that has no number in this namespace could not take a worker back.
    if saves && getpgrp().as_raw() > 0 {
        command.process_group(0);
    }
    command
}

impl ForkServer {
    /// Signals that are meant for the job pass it by.
    pub fn start(command: Command, memory: &Memory, poll: (&Registry, Token)) -> io::Result<Self> {
        let (socket, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        children::hand_over(&socket, b"imports", &[memory.imports.as_raw_fd()])?;
        let passed = Some((FORK_SERVER, theirs.as_fd()));
        let pid = children::spawn(command, SigSet::all(), passed)?;
        Self::from_parts(pid, socket, 0, poll)
    }

    /// Its process, its socket, and how many answers it owes.
    pub fn parts(&self) -> (Pid, &OwnedFd, usize) {
        (self.pid, &self.socket, self.ordered.len())
    }

    pub fn from_parts(
        pid: Pid,
        socket: OwnedFd,
        owed: usize,
        (registry, token): (&Registry, Token),
    ) -> io::Result<Self> {
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self { pid, socket, ordered: vec![None; owed].into(), liveness: Liveness::default() })
    }

    /// It answers once it has made the imports that are noted by now.
    pub fn probe(&mut self) {
        // If it has died, the answer is the end of its socket.
        children::hand_over(&self.socket, b"probe", &[]).or_log("probe the fork server");
        self.ordered.push_back(None);
    }

    /// For one that has had only probes.
    pub fn has_caught_up(&mut self) -> bool {
        self.answers();
        self.ordered.is_empty()
    }

    pub fn order(
        &mut self,
        role: Role,
        order: &serde_json::Value,
        socket: &impl AsRawFd,
    ) -> io::Result<()> {
        children::hand_over(&self.socket, order.to_string().as_bytes(), &[socket.as_raw_fd()])?;
        self.ordered.push_back(Some(role));
        Ok(())
    }

    /// Whether it is frozen while something waits for it. The time before the order counts too.
    pub fn holds_up_an_order(&mut self, now: Time, unresponsive: Limit) -> bool {
        self.liveness.is_frozen(now, self.pid, unresponsive) && !self.ordered.is_empty()
    }

    /// Returns the orders that it has left undone.
    pub fn kill(self) -> VecDeque<Role> {
        signals::send(self.pid, libc::SIGKILL);
        self.ordered.into_iter().flatten().collect()
    }

    /// The orders that have been carried out, or with `None`, that never will be.
    pub fn answers(&mut self) -> Vec<(Role, Option<Pid>)> {
        let next = || {
            let (role, mut bytes) = (*self.ordered.front()?, [0; 4]);
            let pid = match recv(self.socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN | Errno::EINTR) => return None,
                _ => i32::from_le_bytes(bytes),
            };
            self.ordered.pop_front();
            Some(role.map(|role| (role, (pid > 0).then(|| Pid::from_raw(pid)))))
        };
        std::iter::from_fn(next).flatten().collect()
    }
}
