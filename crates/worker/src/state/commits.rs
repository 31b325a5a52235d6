//! The worker's side of its commits: which slot is next, and what has come of the last one.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::{Commit, FromWorker};
use rankwatch_core::types::commit::{CommitId, LagWish, Resolution, Slot};
use tracing::debug;

use super::{RUNTIME, fault, groups, keeper, lag, order};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommitState {
    /// The last commit is undecided, so its slot and the good one are both taken.
    Pending,
    /// As `Pending`, and nobody is to wait for that.
    Paused,
    Counted(Resolution),
}

struct LastCommit {
    id: CommitId,
    next: Slot,
    state: CommitState,
    /// The script is to wait for the count before it leaves the commit.
    waits: bool,
    /// The seal of the last commit that the keeper was told of.
    announced: u64,
    /// When the script entered the commit that it is in.
    begun_at: Option<Instant>,
    /// How long it has waited for counts outside of commits, since the last one.
    waited: Duration,
}

pub(crate) struct Commits {
    last: Mutex<LastCommit>,
    changed: Condvar,
}

impl Commits {
    pub(super) const fn new() -> Self {
        Self {
            last: Mutex::new(LastCommit {
                id: CommitId { round: 0, generation: 0, count: 0 },
                next: 0,
                state: CommitState::Counted(Resolution::Void),
                waits: false,
                announced: 0,
                begun_at: None,
                waited: Duration::ZERO,
            }),
            changed: Condvar::new(),
        }
    }
}

pub(crate) fn settle(resolution: Resolution, next: Slot) {
    debug!(?resolution, next, "the last commit is decided");
    lag::settle();
    let mut previous = RUNTIME.commits.last.lock();
    (previous.state, previous.next) = (CommitState::Counted(resolution), next);
    RUNTIME.commits.changed.notify_all();
}

pub(crate) fn set_free_slot(next: Slot) {
    RUNTIME.commits.last.lock().next = next;
}

pub(crate) fn pause() {
    debug!("commits are paused");
    RUNTIME.commits.last.lock().state = CommitState::Paused;
    RUNTIME.commits.changed.notify_all();
}

pub(crate) fn go_on() {
    debug!("another rank has gone on from the last commit");
    RUNTIME.commits.last.lock().waits = false;
    RUNTIME.commits.changed.notify_all();
}

/// False once another rank is known not to wait in the last commit.
pub fn waits() -> bool {
    RUNTIME.commits.last.lock().waits
}

/// Makes a waiter look for a fault.
pub(crate) fn wake() {
    RUNTIME.commits.changed.notify_all();
}

/// May return `Pending` early.
pub fn await_count(timeout: Duration) -> CommitState {
    let mut previous = RUNTIME.commits.last.lock();
    if previous.state == CommitState::Pending {
        let since = Instant::now();
        RUNTIME.commits.changed.wait_for(&mut previous, timeout);
        if previous.begun_at.is_none() {
            previous.waited += since.elapsed();
        }
    }
    previous.state
}

/// How many warm restarts have come before this worker.
pub fn round() -> u32 {
    keeper::get().map_or(0, |keeper| keeper.worker_config.round)
}

/// Returns the next commit's seal. One that fails or is skipped counts too, so ranks stay in step.
pub fn begin() -> u64 {
    order::note_commit(groups::generation());
    let (round, generation) = (round(), fault::number());
    let mut previous = RUNTIME.commits.last.lock();
    let count = if previous.id.generation == generation { previous.id.count + 1 } else { 1 };
    previous.id = CommitId { round, generation, count };
    previous.begun_at = Some(Instant::now());
    previous.id.seal()
}

/// The commit that was begun last.
pub fn current() -> CommitId {
    RUNTIME.commits.last.lock().id
}

/// Ends a commit's wait for another rank, once the script is to get `Fault`.
pub fn unless_cancelled() -> io::Result<()> {
    let is_cancelled = fault::is_open() && keeper::policy().raises();
    if is_cancelled { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
}

pub fn free_slot() -> Option<Slot> {
    let previous = RUNTIME.commits.last.lock();
    matches!(previous.state, CommitState::Counted(_)).then_some(previous.next)
}

/// Tells the keeper of the commit that was begun last.
pub fn announce(origin: u64, waits: bool, last: bool, written: bool, wish: LagWish) {
    let Some(keeper) = keeper::get() else { return };
    let gpu_slot = lag::end_filling(written);
    let mut previous = RUNTIME.commits.last.lock();
    if written && previous.state != CommitState::Paused {
        previous.state = CommitState::Pending;
    }
    previous.waits = waits;
    let inside = previous.begun_at.take().map(|since| since.elapsed()).unwrap_or_default();
    let took = inside + std::mem::take(&mut previous.waited);
    let (commit_id, call_id) = (previous.id, keeper.ring.head());
    let commit =
        Commit { commit_id, call_id, origin, waits, last, written, gpu_slot, lag: wish, took };
    drop(previous);
    debug!(id = ?commit.commit_id, last, written, "announcing a commit");
    keeper::tell(&FromWorker::Commit(commit));
    RUNTIME.commits.last.lock().announced = commit.commit_id.seal();
    RUNTIME.commits.changed.notify_all();
}

/// The keeper must hear of a commit before it hears what is wrong with it.
pub(crate) fn await_announcement(seal: u64) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    if keeper::get().is_some() {
        RUNTIME.commits.changed.wait_while_for(
            &mut RUNTIME.commits.last.lock(),
            |previous| previous.announced != seal,
            TIMEOUT,
        );
    }
}
