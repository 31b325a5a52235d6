//! Records a call in the ring, from when a thread enters the backend until it leaves.

use std::cell::Cell;
use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{AcqRel, Relaxed},
};

use parking_lot::Mutex;
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, Op, Progress, Route, Signature, SiteId, Splits,
};
use rankwatch_ring::{CallSlot, Flag, SLOTS};
use tracing::{debug, trace};

use super::groups::{Group, Tail};
use super::keeper::{self, Connection};
use super::{RUNTIME, failures, order, threads};

/// What the worker keeps about a call beside its slot.
struct Beside {
    thread: AtomicU64,
    /// The call itself, and each piece of work that it has given to Gloo.
    parts: AtomicU32,
}

/// Apart from [`RUNTIME`], since as zeros it takes no room in the library's file.
static BESIDE: [Beside; SLOTS] =
    [const { Beside { thread: AtomicU64::new(0), parts: AtomicU32::new(0) } }; SLOTS];

pub(crate) struct Calls {
    /// Contended only if two threads issue collectives at the same moment.
    publishing: Mutex<()>,
}

impl Calls {
    pub(super) const fn new() -> Self {
        Self { publishing: Mutex::new(()) }
    }
}

thread_local! {
    /// The call out of which this thread is carrying an exception.
    pub(crate) static THROWN: Cell<Option<Handle>> = const { Cell::new(None) };
    static CURRENT: Cell<Option<Active>> = const { Cell::new(None) };
    static SITE: Cell<SiteId> = const { Cell::new(0) };
    static SPLITS: Cell<Splits> = const { Cell::new(Splits([0; 3])) };
}

/// Leads to a call's record.
#[derive(Clone, Copy)]
pub struct Handle {
    pub call_id: u64,
    pub group: &'static Group,
    keeper: &'static Connection,
}

/// What the backend has made of a call so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Issued {
    Nothing,
    /// It is with Gloo's threads or on a stream.
    Queued,
    /// It is a Gloo send or receive, or one that NCCL gets later as part of a batch.
    Posted,
    /// It went into a CUDA graph, and runs at each replay instead.
    Captured,
}

/// The call that this thread is in.
#[derive(Clone, Copy)]
pub struct Active {
    pub handle: Handle,
    pub op: Op,
    pub issued: Issued,
    /// Whether its timeout is rankwatch's to enforce.
    pub owns_timeout: bool,
    route: Route,
    before: Tail,
}

/// The group was cancelled, so the call must not be made.
pub struct Refused;

/// Names the Python stack of the call that this thread is about to make.
pub fn set_site(site: SiteId) {
    SITE.set(site);
}

/// And its split sizes.
pub(crate) fn set_splits(splits: Splits) {
    SPLITS.set(splits);
}

pub fn current() -> Option<Active> {
    CURRENT.get()
}

pub(crate) fn note_issued(issued: Issued) {
    CURRENT.set(current().map(|active| Active { issued, ..active }));
}

/// `comparable` is false if a correct program may differ between ranks in this call.
pub fn enter(
    group: &'static Group,
    route: Route,
    signature: Signature,
    comparable: bool,
) -> Result<(), Refused> {
    let keeper = keeper::get().ok_or(Refused)?;
    if group.is_cancelled() {
        failures::note_refusal();
        return Err(Refused);
    }
    let thread = threads::note_issue();
    let is_collective = route == Route::All && !signature.op.forms_a_group();
    let commits = order::commits_before(group.generation).filter(|_| is_collective);
    let signature = Signature { commits, ..signature };
    let mut numbering = group.numbering.lock();
    if numbering.extension.1.is_some_and(|call_id| !Handle { call_id, group, keeper }.is_open()) {
        numbering.extension = Default::default();
    }
    let ((seq, digest), before) = numbering.number(route, signature, comparable);
    let position = CallPosition { channel: Channel { group: group.id, route }, seq };
    let call = Call {
        call_id: 0,
        position,
        signature,
        digest,
        splits: SPLITS.take(),
        site: SITE.take(),
        limit: numbering.limit(signature.op),
    };
    let handle = {
        let _turn = RUNTIME.calls.publishing.lock();
        Handle { call_id: keeper.ring.publish(call), group, keeper }
    };
    handle.beside().thread.store(thread, Relaxed);
    handle.beside().parts.store(1, Relaxed);
    if !numbering.extension.0.is_zero() {
        numbering.extension.1.get_or_insert(handle.call_id);
    }
    // The watchdog cancels the groups and then reads the ring, so one of the two sees the other.
    if group.is_cancelled() {
        numbering.unnumber(route, before, true);
        handle.advance(Progress::Void);
        return Err(Refused);
    }
    trace!(call_id = handle.call_id, group = group.id, seq, op = ?signature.op, "call entered");
    let owns_timeout = keeper::policy().intervenes();
    CURRENT.set(Some(Active {
        handle,
        op: signature.op,
        issued: Issued::Nothing,
        owns_timeout,
        route,
        before,
    }));
    Ok(())
}

/// Records a call that a thread has made with no record, only for it to be cancelled.
pub(crate) fn publish_for(keeper: &Connection, thread: u64, call: Call) {
    let _turn = RUNTIME.calls.publishing.lock();
    BESIDE[keeper.ring.publish(call) as usize % SLOTS].thread.store(thread, Relaxed);
}

/// Leaves this call's timeout with torch.
pub fn leave_timeout_to_torch() {
    CURRENT.set(current().map(|active| Active { owns_timeout: false, ..active }));
}

/// `returned` is false if the backend has thrown an exception.
pub fn leave(returned: bool) {
    let Some(Active { handle, issued, route, before, .. }) = CURRENT.take() else { return };
    trace!(call_id = handle.call_id, returned, "call left");
    if !returned {
        THROWN.set(Some(handle));
    }
    match (returned, issued) {
        (true, Issued::Posted) => handle.advance(Progress::Posted),
        (true, Issued::Queued) if handle.group.on_gpu => handle.advance(Progress::Queued),
        (true, Issued::Nothing | Issued::Queued) => {
            handle.advance(Progress::Queued);
            handle.end_part();
        }
        // Other ranks never hear of a call that is refused for its arguments.
        (false, Issued::Nothing) | (_, Issued::Captured) => {
            handle.group.numbering.lock().unnumber(route, before, issued == Issued::Nothing);
            handle.advance(Progress::Void);
        }
        (false, _) => handle.fail(),
    }
}

/// Freezes every open call as cancelled, and returns the threads that made them.
pub(crate) fn cancel_open(keeper: &Connection) -> Vec<u64> {
    let slots = keeper.ring.slots().iter().zip(&BESIDE);
    let cancelled = slots.filter(|(slot, _)| slot.cancel());
    // A call that has only just been published has no thread yet.
    let thread = |beside: &Beside| match beside.thread.load(Relaxed) {
        0 => keeper.ring.issuer.load(Relaxed),
        thread => thread,
    };
    let mut threads: Vec<_> = cancelled.map(|(_, beside)| thread(beside)).collect();
    threads.sort_unstable();
    threads.dedup();
    threads
}

/// The oldest call that is on a stream and has not ended.
pub fn oldest_on_gpu() -> Option<Call> {
    let open = keeper::get()?.ring.slots().iter().filter(|slot| slot.is_open());
    let records = open.filter_map(|slot| slot.read(slot.call_id()));
    records
        .filter(|(_, status)| status.stream.is_some())
        .map(|(call, _)| call)
        .min_by_key(|call| call.call_id)
}

impl Handle {
    pub(crate) fn slot(&self) -> &'static CallSlot {
        self.keeper.ring.slot(self.call_id)
    }

    fn beside(&self) -> &'static Beside {
        &BESIDE[self.call_id as usize % SLOTS]
    }

    pub(crate) fn call(&self) -> Option<Call> {
        self.slot().read(self.call_id).map(|(call, _)| call)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.slot().call_id() == self.call_id && self.slot().is_open()
    }

    pub(crate) fn thread(&self) -> u64 {
        self.beside().thread.load(Relaxed)
    }

    pub(crate) fn advance(&self, progress: Progress) {
        self.slot().advance(self.call_id, progress);
    }

    pub(crate) fn set_blocked(&self, blocked: bool) {
        self.slot().set(self.call_id, Flag::Blocked, blocked);
    }

    pub(crate) fn note_failure(&self) {
        debug!(call_id = self.call_id, group = self.group.id, "the backend failed a call");
        failures::note_failure(self.call(), self.group);
    }

    pub(crate) fn fail(&self) {
        self.note_failure();
        self.advance(Progress::Failed);
    }

    pub(crate) fn add_part(&self) {
        self.beside().parts.fetch_add(1, AcqRel);
    }

    pub(crate) fn end_part(&self) {
        if self.slot().call_id() == self.call_id && self.beside().parts.fetch_sub(1, AcqRel) == 1 {
            self.advance(Progress::Done);
        }
    }
}
