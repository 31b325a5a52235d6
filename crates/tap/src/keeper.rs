//! This worker's connection to its keeper.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use rankwatch_core::ranks::Rank;
use rankwatch_core::terms::Policy;
use rankwatch_core::wire;
use rankwatch_core::worker_message::{Commission, FromWorker};
use rankwatch_ring::Ring;

use crate::Interpreter;

const CARD_PATIENCE: Duration = Duration::from_secs(30);

/// What to put in the store, if the keeper could listen, and whose cards to look for.
pub type Card = (Option<Vec<u8>>, Vec<Rank>);

pub struct Keeper {
    pub ring: Ring,
    pub commission: Commission,
    pub(crate) python: &'static dyn Interpreter,
    pub(crate) socket: Mutex<UnixStream>,
    pub(crate) policy: RwLock<Policy>,
    pub(crate) card: (Mutex<Option<Card>>, Condvar),
}

pub(crate) static KEEPER: OnceLock<Keeper> = OnceLock::new();
/// A forked child shares the ring and the socket, but is not the worker.
pub(crate) static FORKED: AtomicBool = AtomicBool::new(false);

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

pub fn join(rank: Rank, world_size: u32, store_host: Option<String>) -> Option<Card> {
    let (card, arrived) = &get()?.card;
    crate::unwatched::note_rank(rank);
    tell(&FromWorker::Join { rank, world_size, store_host });
    let mut card = card.lock();
    arrived.wait_while_for(&mut card, |card| card.is_none(), CARD_PATIENCE);
    card.take()
}
