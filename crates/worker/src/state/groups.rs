//! The process groups that are watched, found by the address of their C++ backend.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{
    self, FIRST_DIGEST, GroupId, NO_DIGEST, Op, Route, Signature, UNNUMBERED,
};
use rankwatch_core::types::cause::Raised;
use rankwatch_core::types::duration::Limit;
use rankwatch_core::types::ranks::Rank;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tracing::debug;

use super::{RUNTIME, keeper};

/// Some scripts use a new tag for every message, so only small tags get a count of their own.
const NUMBERED_TAGS: i32 = 256;

pub(crate) struct Groups {
    /// Counts the cancels. A group is cancelled once this has passed its own generation.
    generation: AtomicU32,
    by_address: RwLock<FxHashMap<usize, &'static Group>>,
}

impl Groups {
    pub(super) const fn new() -> Self {
        Self {
            generation: AtomicU32::new(0),
            by_address: RwLock::new(FxHashMap::with_hasher(FxBuildHasher)),
        }
    }
}

pub fn generation() -> u32 {
    RUNTIME.groups.generation.load(SeqCst)
}

/// Returns the generation that has ended.
pub(crate) fn cancel_all() -> u32 {
    RUNTIME.groups.generation.fetch_add(1, SeqCst)
}

pub(crate) fn at(address: usize) -> Option<&'static Group> {
    RUNTIME.groups.by_address.read().get(&address).copied()
}

/// Never freed, since a backend's threads can outlive the group.
pub struct Group {
    pub id: GroupId,
    /// Each member's rank in the job, by its rank in the group.
    pub ranks: Vec<Rank>,
    pub me: Rank,
    pub on_gpu: bool,
    pub(crate) generation: u32,
    pub(crate) numbering: Mutex<Numbering>,
}

/// A channel's last place and digest.
pub(crate) type Tail = (u64, u64);

#[derive(Default)]
pub(crate) struct Numbering {
    channels: FxHashMap<Route, Tail>,
    /// A receive from any source has made the counts of the other receives meaningless.
    any_source: bool,
    pub first_timeout: Duration,
    pub timeout: Duration,
    /// The script has chosen this timeout, and may catch it, so for receives it stays Gloo's.
    pub leaves_receives: bool,
    /// More time for each call until the one with this call id has ended.
    pub extension: (Duration, Option<u64>),
}

impl Numbering {
    /// Gives a call its place and digest, and returns the channel's tail before it too.
    pub fn number(&mut self, route: Route, signature: Signature, comparable: bool) -> (Tail, Tail) {
        self.any_source |= matches!(route, Route::AnySource { .. });
        let places = match route {
            Route::All if signature.op == Op::GraphReplay => signature.count.unwrap_or(0),
            Route::All => 1,
            Route::Pair { from, to, tag } => {
                (from != to && (0..NUMBERED_TAGS).contains(&tag)).into()
            }
            Route::AnySource { .. } => 0,
        };
        if places == 0 {
            return ((UNNUMBERED, NO_DIGEST), (UNNUMBERED, NO_DIGEST));
        }
        let comparable = comparable && !(self.any_source && signature.op == Op::Recv);
        let tail = self.channels.entry(route).or_insert((0, FIRST_DIGEST));
        let digest = if comparable { signature.digest_after(tail.1) } else { NO_DIGEST };
        let before = std::mem::replace(tail, (tail.0 + places, digest));
        (*tail, before)
    }

    /// Takes back the call after `before`, unless another has followed it.
    pub fn unnumber(&mut self, route: Route, before: Tail, comparable: bool) {
        if let Some(tail) = self.channels.get_mut(&route).filter(|tail| tail.0 == before.0 + 1) {
            *tail = (before.0, if comparable { before.1 } else { NO_DIGEST });
        }
    }

    pub fn limit(&self, op: Op) -> Limit {
        let is_ours = op != Op::Recv || !self.leaves_receives;
        Some(self.timeout + self.extension.0).filter(|limit| is_ours && !limit.is_zero())
    }
}

impl Group {
    pub fn new(
        id: GroupId,
        name: String,
        (ranks, me): (Vec<Rank>, Rank),
        on_gpu: bool,
        timeout: Duration,
        generation: u32,
    ) -> &'static Self {
        debug!(group = id, %name, size = ranks.len(), me, on_gpu, ?timeout, "new group");
        let members = ranks.iter().copied().collect();
        keeper::tell(&FromWorker::Group(call::Group { id, name, members, on_gpu }));
        let numbering =
            Mutex::new(Numbering { first_timeout: timeout, timeout, ..Numbering::default() });
        Box::leak(Box::new(Self { id, ranks, me, on_gpu, generation, numbering }))
    }

    pub fn is_cancelled(&self) -> bool {
        self.generation < generation()
    }

    pub(crate) fn register(&'static self, address: usize) {
        RUNTIME.groups.by_address.write().insert(address, self);
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.numbering.lock().timeout = timeout;
    }

    pub fn leave_receives_to_torch(&self, leaves: bool) {
        self.numbering.lock().leaves_receives = leaves;
    }

    pub fn extend_timeout(&self, by: Duration) {
        let extension = &mut self.numbering.lock().extension;
        *extension = (extension.0 + by, None);
    }

    /// Tells the keeper that this rank makes no more calls here.
    pub fn announce_destroy(&self, in_flight: Option<Raised>) {
        debug!(group = self.id, "destroying a group");
        keeper::tell(&FromWorker::Destroyed(self.id, in_flight));
    }

    /// Called before the backend is freed and its address can be another's.
    pub fn forget(&self) {
        RUNTIME.groups.by_address.write().retain(|_, group| !std::ptr::eq(*group, self));
    }

    pub(crate) fn global_rank(&self, in_group: i64) -> Option<Rank> {
        self.ranks.get(usize::try_from(in_group).ok()?).copied()
    }
}
