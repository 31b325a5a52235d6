//! Remembers the memory that open calls work on, to say after a fault what they cannot have
//! touched.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rankwatch_core::types::call::{Op, Progress, Status};

use super::calls::Handle;
use super::{RUNTIME, fault, gpu, keeper};

/// Stands for memory whose place is not known, such as a sparse tensor's.
pub(crate) const ANYWHERE: Range<usize> = 0..usize::MAX;
const FEWEST_TO_PRUNE: usize = 64;

struct Storages {
    /// With the call id of their call.
    all: Vec<(u64, Range<usize>)>,
    prune_at: usize,
}

pub(crate) struct Tracker {
    storages: Mutex<Storages>,
    has_lost_track: AtomicBool,
}

impl Tracker {
    pub(super) const fn new() -> Self {
        Self {
            storages: Mutex::new(Storages { all: Vec::new(), prune_at: 0 }),
            has_lost_track: AtomicBool::new(false),
        }
    }
}

pub struct Damage {
    /// Of the first call that was cancelled or failed.
    pub call_id: u64,
    pub storages: Vec<Range<usize>>,
    pub on_gpu: bool,
}

fn is_damaged(status: Status) -> bool {
    status.cancelled || status.progress == Progress::Failed
}

fn status_of(call_id: u64) -> Option<Status> {
    keeper::get()?.ring.slot(call_id).read(call_id).map(|(_, status)| status)
}

/// `list` passes each of the call's storages to the function that it is given.
pub(crate) fn note(call: Handle, list: impl FnOnce(&mut dyn FnMut(Range<usize>))) {
    let Storages { all, prune_at } = &mut *RUNTIME.damage.storages.lock();
    if all.len() >= *prune_at {
        let matters = |status: Status| status.progress.is_open() || is_damaged(status);
        all.retain(|(call_id, _)| status_of(*call_id).is_some_and(matters));
        *prune_at = all.len() * 2 + FEWEST_TO_PRUNE;
    }
    list(&mut |storage| all.push((call.call_id, storage)));
}

/// Work has been cut short that is not on record.
pub(crate) fn lose_track() {
    RUNTIME.damage.has_lost_track.store(true, Relaxed);
}

/// The script has recovered.
pub(crate) fn forget() {
    RUNTIME.damage.storages.lock().all.clear();
    RUNTIME.damage.has_lost_track.store(false, Relaxed);
}

/// `None` unless it is proven that the open fault has left garbage nowhere else.
pub fn assess() -> Option<Damage> {
    let keeper = keeper::get()?;
    if !fault::is_contained()
        || gpu::is_dead()
        || gpu::is_blind()
        || RUNTIME.damage.has_lost_track.load(Relaxed)
    {
        return None;
    }
    let mut damage =
        Damage { call_id: keeper.ring.head() + 1, storages: Vec::new(), on_gpu: false };
    let storages = RUNTIME.damage.storages.lock();
    for (call, status) in keeper.ring.slots().iter().filter_map(|slot| slot.read(slot.call_id())) {
        if is_damaged(status) {
            if call.signature.op == Op::GraphReplay {
                return None;
            }
            damage.call_id = damage.call_id.min(call.call_id);
            damage.on_gpu |= status.stream.is_some();
        }
    }
    let damaged =
        storages.all.iter().filter(|(call_id, _)| status_of(*call_id).is_none_or(is_damaged));
    damage.storages.extend(damaged.map(|(_, storage)| storage.clone()));
    (!damage.storages.contains(&ANYWHERE)).then_some(damage)
}
