//! The worker's side of its commits: which slot is next, and what has come of the last one.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::{Commit, FromWorker};
use rankwatch_core::types::commit::{CommitId, Resolution, Slot};

use super::{fault, groups, keeper, order};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// The last commit is undecided, so its slot and the good one are both taken.
    Pending,
    /// As `Pending`, and nobody is to wait for that.
    Paused,
    Counted(Resolution),
}

struct Ledger {
    latest: CommitId,
    next: Slot,
    standing: Standing,
    /// The seal of the last commit that the keeper was told of.
    announced: u64,
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
    latest: CommitId { round: 0, era: 0, count: 0 },
    next: 0,
    standing: Standing::Counted(Resolution::Void),
    announced: 0,
});
static CHANGED: Condvar = Condvar::new();

pub(crate) fn settle(resolution: Resolution, next: Slot) {
    let mut ledger = LEDGER.lock();
    (ledger.standing, ledger.next) = (Standing::Counted(resolution), next);
    CHANGED.notify_all();
}

pub(crate) fn pause() {
    LEDGER.lock().standing = Standing::Paused;
    CHANGED.notify_all();
}

/// Makes a waiter look for a fault.
pub(crate) fn wake() {
    CHANGED.notify_all();
}

/// May return `Pending` early.
pub fn await_count(patience: Duration) -> Standing {
    let mut ledger = LEDGER.lock();
    if ledger.standing == Standing::Pending {
        CHANGED.wait_for(&mut ledger, patience);
    }
    ledger.standing
}

/// Returns the next commit's seal. One that fails or is skipped counts too, so ranks stay in step.
pub fn begin() -> u64 {
    order::note_commit(groups::era());
    let (round, era) = (keeper::get().map_or(0, |it| it.worker_config.round), fault::number());
    let mut ledger = LEDGER.lock();
    let count = if ledger.latest.era == era { ledger.latest.count + 1 } else { 1 };
    ledger.latest = CommitId { round, era, count };
    ledger.latest.seal()
}

pub fn free_slot() -> Option<Slot> {
    let ledger = LEDGER.lock();
    matches!(ledger.standing, Standing::Counted(_)).then_some(ledger.next)
}

/// Tells the keeper of the commit that was begun last.
pub fn announce(origin: u64, last: bool, written: bool) {
    let Some(keeper) = keeper::get() else { return };
    let mut ledger = LEDGER.lock();
    if written && ledger.standing != Standing::Paused {
        ledger.standing = Standing::Pending;
    }
    let commit =
        Commit { commit_id: ledger.latest, call_id: keeper.ring.head(), origin, last, written };
    drop(ledger);
    keeper::tell(&FromWorker::Commit(commit));
    LEDGER.lock().announced = commit.commit_id.seal();
    CHANGED.notify_all();
}

/// The keeper must hear of a commit before it hears what is wrong with it.
pub(crate) fn await_announcement(seal: u64) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    if keeper::get().is_some() {
        CHANGED.wait_while_for(&mut LEDGER.lock(), |ledger| ledger.announced != seal, TIMEOUT);
    }
}
