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
use super::keeper::{self, Keeper};
use super::{calls, damage, threads};

const NAME: &str = "unwatched";

static GROUP: Mutex<Option<&'static Group>> = Mutex::new(None);
/// How much of each kind is open.
static OPEN: Mutex<FxHashMap<Kind, u64>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    group: u64,
    era: u32,
    thread: u64,
    op: Op,
}

/// Work that is dropped without [`Work::end`] counts as open at the next fault.
pub(crate) struct Work(Kind);

/// Stands for all such work of this rank until the next fault.
pub(crate) fn group() -> &'static Group {
    let (mut group, era, me) = (GROUP.lock(), groups::era(), keeper::rank());
    group.take_if(|old| old.is_cancelled());
    group.get_or_insert_with(|| {
        let id = FxBuildHasher.hash_one((NAME, me, era));
        Group::new(id, NAME.to_owned(), (vec![me], me), true, Duration::ZERO, era)
    })
}

pub(crate) fn is_ours(group: &Group) -> bool {
    group.id == FxBuildHasher.hash_one((NAME, group.me, group.era))
}

/// The caller looks for a cancel after this, and the cancel reads what is open after it has ended
/// the era, so one of the two sees the other.
pub(crate) fn begin(op: Op) -> Work {
    let &Group { id, era, .. } = group();
    let kind = Kind { group: id, era, thread: threads::issuer(), op };
    *OPEN.lock().entry(kind).or_default() += 1;
    Work(kind)
}

impl Work {
    pub(crate) fn end(self) {
        OPEN.lock().entry(self.0).and_modify(|count| *count = count.saturating_sub(1));
    }
}

pub fn is_any_open() -> bool {
    OPEN.lock().values().any(|count| *count > 0)
}

/// Enters what is open as calls for the cancel to find.
pub(crate) fn disclose(keeper: &Keeper) {
    let mut open = OPEN.lock();
    let old = open.extract_if(|kind, _| kind.era < groups::era());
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
