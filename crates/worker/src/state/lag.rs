//! What the GPU slots hold, while the host's copy lags: which is free, and what is to be offloaded.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::commit::{CommitId, GPU_SLOTS, Slot};
use tracing::debug;

use super::{RUNTIME, fault, keeper};

/// How often a waiter looks for a fault.
const LOOK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Offload {
    pub commit_id: CommitId,
    pub source: Slot,
    pub target: Slot,
}

struct Uses {
    is_on: bool,
    /// The script's thread writes a commit into it, and has not told the keeper yet.
    filling: Option<(Slot, ThreadId)>,
    /// Its commit is undecided.
    pending: Option<Slot>,
    /// Its commit is the newest that counts, and not all hosts have it.
    on_gpu: Option<Slot>,
    /// The first is under way.
    offloads: VecDeque<Offload>,
}

impl Uses {
    fn taken(&self) -> impl Iterator<Item = Slot> {
        let sources = self.offloads.iter().map(|offload| offload.source);
        sources.chain(self.filling.map(|(slot, _)| slot)).chain(self.pending).chain(self.on_gpu)
    }

    fn is_idle(&self) -> bool {
        self.taken().next().is_none()
    }
}

pub(crate) struct Lag {
    uses: Mutex<Uses>,
    changed: Condvar,
}

impl Lag {
    pub(super) const fn new() -> Self {
        let offloads = VecDeque::new();
        let uses = Uses { is_on: false, filling: None, pending: None, on_gpu: None, offloads };
        Self { uses: Mutex::new(uses), changed: Condvar::new() }
    }
}

fn change<T>(change: impl FnOnce(&mut Uses) -> T) -> T {
    let result = change(&mut RUNTIME.lag.uses.lock());
    RUNTIME.lag.changed.notify_all();
    result
}

pub(crate) fn begin(resume: Option<Slot>) {
    let on_gpu = resume.filter(|slot| GPU_SLOTS.contains(slot));
    hear(on_gpu.is_some(), on_gpu);
}

pub(crate) fn hear(is_on: bool, on_gpu: Option<Slot>) {
    change(|uses| (uses.is_on, uses.on_gpu) = (is_on, on_gpu));
}

/// Whether the next commit is to go into a GPU slot.
pub fn is_on() -> bool {
    RUNTIME.lag.uses.lock().is_on
}

/// Takes the first of these that is free, for the commit that this thread is in.
pub(crate) fn claim(slots: impl IntoIterator<Item = Slot>) -> Option<Slot> {
    change(|uses| {
        let slot = slots.into_iter().find(|slot| uses.taken().all(|taken| taken != *slot))?;
        uses.filling = Some((slot, thread::current().id()));
        Some(slot)
    })
}

/// Returns the slot of the commit that is about to be announced, if it has one.
pub(super) fn end_filling(is_written: bool) -> Option<Slot> {
    change(|uses| {
        let slot = uses.filling.take().filter(|_| is_written).map(|(slot, _)| slot);
        uses.pending = slot.or(uses.pending);
        slot
    })
}

pub(super) fn settle() {
    change(|uses| uses.pending = None);
}

pub(crate) fn order(offload: Offload) {
    change(|uses| uses.offloads.push_back(offload));
}

/// The first offload that is not done, if there is one by then.
pub(crate) fn await_order(timeout: Duration) -> Option<Offload> {
    let mut uses = RUNTIME.lag.uses.lock();
    RUNTIME.lag.changed.wait_while_for(&mut uses, |uses| uses.offloads.is_empty(), timeout);
    uses.offloads.front().copied()
}

pub(crate) fn end_offload(is_done: bool) {
    if let Some(offload) = change(|uses| uses.offloads.pop_front()).filter(|_| is_done) {
        debug!(?offload, "a commit has reached the host");
        keeper::tell(&FromWorker::Offloaded(offload.commit_id));
    }
}

/// Returns once an offload has ended, or after a moment.
pub fn await_offload() {
    RUNTIME.lag.changed.wait_for(&mut RUNTIME.lag.uses.lock(), LOOK);
}

/// Waits until all hosts have this worker's last commit, so that no GPU slot is in use.
///
/// False after a fault, or once it has waited for other ranks for `patience`.
pub fn await_hosts(patience: Duration) -> bool {
    let mut since = Instant::now();
    loop {
        let has_fault = fault::is_open();
        let mut uses = RUNTIME.lag.uses.lock();
        if uses.is_idle() {
            return true;
        }
        let is_own = uses.filling.is_some_and(|(_, filler)| filler == thread::current().id());
        if !uses.offloads.is_empty() {
            since = Instant::now();
        }
        if has_fault || is_own || since.elapsed() >= patience {
            return false;
        }
        RUNTIME.lag.changed.wait_for(&mut uses, LOOK);
    }
}

/// Whether no GPU slot is in use.
pub(crate) fn is_idle() -> bool {
    RUNTIME.lag.uses.lock().is_idle()
}
