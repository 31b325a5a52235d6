//! GPU work that a fault cancels although it belongs to no watched group: that of a
//! `ProcessGroupNCCL` made by hand, of a group with outsiders, or on symmetric memory.
//!
//! Its peers are unknown, so it has no place in the ring while all is well. Work that is open at a
//! fault is entered there just before the cancel, as a call with no number. That gives its thread
//! `Fault`, and taints every rank, since nobody can tell where its garbage has gone.

use std::hash::BuildHasher;
use std::time::Duration;

use parking_lot::Mutex;
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, NO_DIGEST, Op, Route, Signature, Splits, UNNUMBERED,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::groups::{self, Group};
use super::keeper::{self, Connection};
use super::{RUNTIME, calls, damage, threads};

const NAME: &str = "unwatched";

pub(crate) struct Unwatched {
    group: Mutex<Option<&'static Group>>,
    /// How much of each kind is open.
    open: Mutex<FxHashMap<Kind, u64>>,
}

impl Unwatched {
    pub(super) const fn new() -> Self {
        Self { group: Mutex::new(None), open: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    group: u64,
    generation: u32,
    thread: u64,
    op: Op,
}

/// Work that is dropped without [`Work::end`] counts as open at the next fault.
pub(crate) struct Work(Kind);

/// Stands for all such work of this rank until the next fault.
pub(crate) fn group() -> &'static Group {
    let (mut group, generation, me) =
        (RUNTIME.unwatched.group.lock(), groups::generation(), keeper::rank());
    group.take_if(|old| old.is_cancelled());
    group.get_or_insert_with(|| {
        let id = FxBuildHasher.hash_one((NAME, me, generation));
        Group::new(id, NAME.to_owned(), (vec![me], me), true, Duration::ZERO, generation)
    })
}

pub(crate) fn is_ours(group: &Group) -> bool {
    group.id == FxBuildHasher.hash_one((NAME, group.me, group.generation))
}

/// The caller looks for a cancel after this, and the cancel reads what is open after it has ended
/// the generation, so one of the two sees the other.
pub(crate) fn begin(op: Op) -> Work {
    let &Group { id, generation, .. } = group();
    let kind = Kind { group: id, generation, thread: threads::issuer(), op };
    *RUNTIME.unwatched.open.lock().entry(kind).or_default() += 1;
    Work(kind)
}

impl Work {
    pub(crate) fn end(self) {
        RUNTIME
            .unwatched
            .open
            .lock()
            .entry(self.0)
            .and_modify(|count| *count = count.saturating_sub(1));
    }
}

pub fn is_any_open() -> bool {
    RUNTIME.unwatched.open.lock().values().any(|count| *count > 0)
}

/// Enters what is open as calls for the cancel to find.
pub(crate) fn disclose(keeper: &Connection) {
    let mut open = RUNTIME.unwatched.open.lock();
    let old = open.extract_if(|kind, _| kind.generation < groups::generation());
    for (Kind { group, thread, op, .. }, _) in old.filter(|(_, count)| *count > 0) {
        let position =
            CallPosition { channel: Channel { group, route: Route::All }, seq: UNNUMBERED };
        let signature = Signature::bare(op);
        let (digest, splits) = (NO_DIGEST, Splits::default());
        let call = Call { call_id: 0, position, signature, digest, splits, site: 0, limit: None };
        damage::lose_track();
        calls::publish_for(keeper, thread, call);
    }
}
