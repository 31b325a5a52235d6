//! The line to torchrun's agent in `rankwatch run`, where that can go on with other hosts.
//!
//! Each message is one packet of JSON. A keeper that gets a seat in a new grouping of hosts starts
//! afresh in the same process, and so keeps its fork server.

mod seat;
pub mod spare;

use std::env;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::socket::sockopt::{PeerCredentials, SendTimeout};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, getsockopt, recv, setsockopt,
    socket,
};
use nix::sys::time::TimeVal;
use nix::unistd::getppid;
use rankwatch_core::protocol::peer_message::RegroupReason;
use rankwatch_core::types::ranks::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use crate::sys::children;
use crate::sys::or_log::OrLog;
pub use seat::{Carried, Progress, Seat};

/// Names the agent's socket.
const AGENT: &str = "_RANKWATCH_AGENT";
/// The keeper is to start no worker until it has a seat.
const SPARE: &str = "_RANKWATCH_SPARE";
/// In seconds. An agent that reads nothing must not hold the keeper up.
const SEND_TIMEOUT: i64 = 2;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// End the worker, and start afresh.
    Seat(Seat),
    /// There is no way on, now or later.
    Refuse,
    /// The job goes on without this host: end the worker, and save nothing.
    Leave,
    /// A host waits to join.
    Grow,
    /// For a spare: answer once the imports that are noted by now have been made.
    Import,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub progress: Progress,
    pub has_state: bool,
    /// This grouping no longer needs the commit that it began from.
    pub is_safe: bool,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum News<'a> {
    /// Comes with the file of import notes.
    Notes,
    /// Comes with the worker's compiled code, before `Regroup`.
    Compiled,
    Status(&'a Status),
    /// Comes with that rank's slot, before `Regroup`.
    Slot {
        rank: Rank,
    },
    Regroup {
        reason: RegroupReason,
        leaving: &'a RankSet,
        suspects: &'a RankSet,
        commit: Option<String>,
        restarts_used: u32,
    },
    Imported,
}

pub struct Agent {
    name: String,
    socket: OwnedFd,
    pub is_spare: bool,
    has_gone: bool,
}

impl Agent {
    /// `None` under any other launcher. The process must have one thread.
    pub fn connect() -> io::Result<Option<Self>> {
        let (name, is_spare) = (take_variable(AGENT), take_variable(SPARE).is_some());
        let Some(name) = name else { return Ok(None) };
        let socket =
            socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
        setsockopt(&socket, SendTimeout, &TimeVal::new(SEND_TIMEOUT, 0))?;
        connect(socket.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)
            .map_err(|error| io::Error::other(format!("cannot reach the launcher: {error}")))?;
        if getsockopt(&socket, PeerCredentials)?.pid() != getppid().as_raw() {
            return Err(io::Error::other("the launcher has ended"));
        }
        Ok(Some(Self { name, socket, is_spare, has_gone: false }))
    }

    pub fn register(&self, (registry, token): (&Registry, Token)) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, Interest::READABLE)
    }

    pub fn has_gone(&self) -> bool {
        self.has_gone
    }

    pub fn tell(&self, news: &News, file: Option<&File>) {
        let descriptors: Vec<_> = file.into_iter().map(AsRawFd::as_raw_fd).collect();
        serde_json::to_vec(news)
            .map_err(io::Error::other)
            .and_then(|text| children::hand_over(&self.socket, &text, &descriptors))
            .or_log("tell the agent");
    }

    /// Does not wait.
    pub fn next_order(&mut self) -> Option<Order> {
        let (socket, at_once) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        while !self.has_gone {
            match recv(socket, &mut [], at_once | MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC) {
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(_) | Ok(0) => self.has_gone = true,
                Ok(length) => {
                    let mut text = vec![0; length];
                    recv(socket, &mut text, at_once).ok()?;
                    match serde_json::from_slice(&text) {
                        Ok(order) => return Some(order),
                        Err(error) => tracing::debug!(%error, "cannot read the agent's order"),
                    }
                }
            }
        }
        None
    }
}

/// So that the worker, which may start a job of its own, does not inherit it.
fn take_variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    // SAFETY: the callers have one thread.
    unsafe { env::remove_var(name) };
    Some(value)
}
