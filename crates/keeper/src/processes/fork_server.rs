//! The fork server: a Python that has made the worker's slow imports, and forks on the keeper's
//! order.
//!
//! An order is JSON, with a socket for the new process. The answer is that process's id, given
//! once the keeper has adopted it. It does nothing until the keeper writes to its socket.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, socketpair};
use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::protocol::worker_message::FORK_SERVER;
use rankwatch_core::types::duration::Limit;

use crate::sys::liveness::Liveness;
use crate::sys::memory::Memory;
use crate::sys::{children, signals};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Worker,
    /// For the save with this number.
    Saver(u32),
}

pub struct ForkServer {
    pub pid: Pid,
    socket: OwnedFd,
    ordered: VecDeque<Role>,
    liveness: Liveness,
}

impl ForkServer {
    /// Signals that are meant for the job pass it by.
    pub fn start(
        command: Command,
        memory: &Memory,
        (registry, token): (&Registry, Token),
    ) -> io::Result<Self> {
        let (socket, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        children::hand_over(&socket, b"imports", &[memory.imports.as_raw_fd()])?;
        let passed = Some((FORK_SERVER, theirs.as_fd()));
        let pid = children::spawn(command, SigSet::all(), passed)?;
        Ok(Self { pid, socket, ordered: VecDeque::new(), liveness: Liveness::default() })
    }

    pub fn order(
        &mut self,
        role: Role,
        order: &serde_json::Value,
        socket: &impl AsRawFd,
    ) -> io::Result<()> {
        children::hand_over(&self.socket, order.to_string().as_bytes(), &[socket.as_raw_fd()])?;
        self.ordered.push_back(role);
        Ok(())
    }

    /// Whether it is frozen while something waits for it. The time before the order counts too.
    pub fn holds_up_an_order(&mut self, now: Time, unresponsive: Limit) -> bool {
        self.liveness.is_frozen(now, self.pid, unresponsive) && !self.ordered.is_empty()
    }

    /// Returns the orders that it has left undone.
    pub fn kill(self) -> VecDeque<Role> {
        signals::send(self.pid, libc::SIGKILL);
        self.ordered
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
            Some((role, (pid > 0).then(|| Pid::from_raw(pid))))
        };
        std::iter::from_fn(next).collect()
    }
}
