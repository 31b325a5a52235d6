//! This worker's connection to its keeper.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use rankwatch_core::protocol::wire;
use rankwatch_core::protocol::worker_message::{FromWorker, WorkerConfig};
use rankwatch_core::types::config::Policy;
use rankwatch_core::types::ranks::Rank;
use rankwatch_ring::Ring;

use super::interpreter::Interpreter;

const ENDPOINT_PATIENCE: Duration = Duration::from_secs(30);

/// What to put in the store, if the keeper could listen, and whose endpoints to look for.
pub type Endpoint = (Option<Vec<u8>>, Vec<Rank>);

pub struct Keeper {
    pub ring: Ring,
    pub worker_config: WorkerConfig,
    pub(crate) python: &'static dyn Interpreter,
    pub(crate) socket: Mutex<UnixStream>,
    pub(crate) policy: RwLock<Policy>,
    pub(crate) endpoint: (Mutex<Option<Endpoint>>, Condvar),
}

pub(crate) static KEEPER: OnceLock<Keeper> = OnceLock::new();
/// A forked child shares the ring and the socket, but is not the worker.
pub(crate) static FORKED: AtomicBool = AtomicBool::new(false);

/// Zero until this worker has joined.
static RANK: AtomicU32 = AtomicU32::new(0);

pub(crate) fn rank() -> Rank {
    RANK.load(Relaxed)
}

/// `None` in a process that nothing watches.
pub fn get() -> Option<&'static Keeper> {
    KEEPER.get().filter(|_| !FORKED.load(Relaxed))
}

pub fn tell(message: &FromWorker) {
    if let (Some(keeper), Ok(frame)) = (get(), wire::encode_marked(message)) {
        // A dead keeper is for the watchdog to notice.
        let _ = send_all(&keeper.socket.lock(), &frame);
    }
}

/// With no SIGPIPE, whose default action a script may have put back.
fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let (start, length) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the bytes are only read.
        let sent = unsafe { libc::send(socket.as_raw_fd(), start, length, libc::MSG_NOSIGNAL) };
        match usize::try_from(sent).map_err(|_| io::Error::last_os_error()) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn policy() -> Policy {
    get().map_or(Policy::Observe, |keeper| *keeper.policy.read())
}

pub fn join(rank: Rank, world_size: u32, store_host: Option<String>) -> Option<Endpoint> {
    let (endpoint, arrived) = &get()?.endpoint;
    RANK.store(rank, Relaxed);
    tell(&FromWorker::Join { rank, world_size, store_host });
    let mut endpoint = endpoint.lock();
    arrived.wait_while_for(&mut endpoint, |endpoint| endpoint.is_none(), ENDPOINT_PATIENCE);
    endpoint.take()
}
