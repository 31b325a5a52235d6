//! This worker's connection to its keeper.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use parking_lot::{Condvar, Mutex, RwLock};
use rankwatch_core::protocol::replay::ReplayConfig;
use rankwatch_core::protocol::wire;
use rankwatch_core::protocol::worker_message::{FromWorker, WorkerConfig};
use rankwatch_core::types::commit::Slot;
use rankwatch_core::types::config::Policy;
use rankwatch_core::types::ranks::Rank;
use rankwatch_ring::Ring;
use tracing::{debug, warn};

use super::RUNTIME;
use super::interpreter::Interpreter;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// What to put in the store, if the keeper could listen, and whose endpoints to look for.
pub type Endpoint = (Option<Vec<u8>>, Vec<Rank>);

pub struct Connection {
    pub ring: Ring,
    /// As it was at the worker's start.
    pub worker_config: WorkerConfig,
    /// What a standby is told when it takes over.
    pub(crate) later_config: (Mutex<Option<WorkerConfig>>, Condvar),
    pub(crate) python: &'static dyn Interpreter,
    pub(crate) socket: Mutex<UnixStream>,
    pub(crate) policy: RwLock<Policy>,
    pub(crate) endpoint: (Mutex<Option<Endpoint>>, Condvar),
    /// The neighbours whose endpoints the keeper wants read.
    pub(crate) wanted_endpoints: Mutex<BTreeSet<Rank>>,
    pub(crate) is_linked: (Mutex<bool>, Condvar),
    pub(crate) are_copies_wanted: AtomicBool,
    pub(crate) slots_in_use: (Mutex<Option<Vec<Slot>>>, Condvar),
}

pub(crate) struct Link {
    pub(crate) connection: OnceLock<Connection>,
    /// A forked child shares the ring and the socket, but is not the worker.
    pub(crate) forked: AtomicBool,
    /// Zero until this worker has joined.
    rank: AtomicU32,
}

impl Link {
    pub(super) const fn new() -> Self {
        Self {
            connection: OnceLock::new(),
            forked: AtomicBool::new(false),
            rank: AtomicU32::new(0),
        }
    }
}

pub(crate) fn rank() -> Rank {
    RUNTIME.keeper.rank.load(Relaxed)
}

/// `None` in a process that nothing watches.
pub fn get() -> Option<&'static Connection> {
    RUNTIME.keeper.connection.get().filter(|_| !RUNTIME.keeper.forked.load(Relaxed))
}

pub fn tell(message: &FromWorker) {
    let Some(keeper) = get() else { return };
    match wire::encode_marked(message) {
        Ok(frame) => {
            let sent = send_all(&keeper.socket.lock(), &frame);
            // A dead keeper is for the watchdog to notice.
            if let Err(error) = sent {
                debug!(%error, "cannot reach the keeper");
            }
        }
        Err(error) => warn!(%error, "cannot encode a message for the keeper"),
    }
}

/// With no SIGPIPE, whose default action a script may have put back.
fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        match send(socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// `None` if this standby has not taken over by then.
pub fn await_turn(timeout: Duration) -> Option<WorkerConfig> {
    let (config, arrived) = &get()?.later_config;
    let mut config = config.lock();
    arrived.wait_while_for(&mut config, |config| config.is_none(), timeout);
    config.clone()
}

pub fn replay_config() -> ReplayConfig {
    let first = || get().map(|keeper| keeper.worker_config.clone());
    await_turn(Duration::ZERO).or_else(first).map(|config| config.replay).unwrap_or_default()
}

pub fn policy() -> Policy {
    get().map_or(Policy::Observe, |keeper| *keeper.policy.read())
}

pub fn join(rank: Rank, world_size: u32, store_host: Option<String>) -> Option<Endpoint> {
    let (endpoint, arrived) = &get()?.endpoint;
    RUNTIME.keeper.rank.store(rank, Relaxed);
    debug!(rank, world_size, "joining the job");
    tell(&FromWorker::Join { rank, world_size, store_host });
    let mut endpoint = endpoint.lock();
    arrived.wait_while_for(&mut endpoint, |endpoint| endpoint.is_none(), ANSWER_TIMEOUT);
    endpoint.take()
}

pub fn take_wanted_endpoints() -> Vec<Rank> {
    let wanted = get().map(|keeper| std::mem::take(&mut *keeper.wanted_endpoints.lock()));
    wanted.into_iter().flatten().collect()
}

/// Says whether the keeper has a link to each neighbour by then.
pub fn await_links(timeout: Duration) -> bool {
    let Some((is_linked, changed)) = get().map(|keeper| &keeper.is_linked) else { return false };
    let mut is_linked = is_linked.lock();
    changed.wait_while_for(&mut is_linked, |is_linked| !*is_linked, timeout);
    *is_linked
}

pub fn are_copies_wanted() -> bool {
    get().is_some_and(|keeper| keeper.are_copies_wanted.load(Relaxed))
}

/// Returns the slots whose contents the keeper still needs.
pub fn give_up_copies() -> Option<Vec<Slot>> {
    let (slots, arrived) = &get()?.slots_in_use;
    tell(&FromWorker::GivesUpCopies);
    let mut slots = slots.lock();
    arrived.wait_while_for(&mut slots, |slots| slots.is_none(), ANSWER_TIMEOUT);
    slots.take()
}
