//! The calls that a backend has failed, or that were refused because their group was cancelled.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{Call, GroupId};

use super::groups::Group;
use super::{RUNTIME, fault, keeper};

/// What a call on a cancelled group throws.
pub(crate) const REFUSAL: &std::ffi::CStr = c"rankwatch has cancelled this process group";

const ANNOUNCEMENT: Duration = Duration::from_secs(2);
const REFUSAL_PACE: Duration = Duration::from_millis(100);

pub(crate) struct Failures {
    /// The last call that a backend failed.
    last: Mutex<Option<(Call, &'static Group)>>,
    /// The groups whose errors are the script's to handle.
    given_up: Mutex<Vec<GroupId>>,
    refusal_told_at: Mutex<Option<Instant>>,
    ever_failed: AtomicBool,
}

impl Failures {
    pub(super) const fn new() -> Self {
        Self {
            last: Mutex::new(None),
            given_up: Mutex::new(Vec::new()),
            refusal_told_at: Mutex::new(None),
            ever_failed: AtomicBool::new(false),
        }
    }
}

thread_local! {
    pub(crate) static TIMED_WAIT_FAILED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn note_failure(call: Option<Call>, group: &'static Group) {
    if let Some(call) = call.filter(|_| !is_given_up(group)) {
        *RUNTIME.failures.last.lock() = Some((call, group));
        RUNTIME.failures.ever_failed.store(true, Relaxed);
    }
}

pub(crate) fn is_given_up(group: &Group) -> bool {
    RUNTIME.failures.given_up.lock().contains(&group.id)
}

pub(crate) fn give_up(id: GroupId) {
    RUNTIME.failures.given_up.lock().push(id);
    RUNTIME.failures.last.lock().take_if(|(_, group)| group.id == id);
    fault::wake();
}

/// A timeout that the script asked for has run out. Gloo has closed the group for that, so the
/// other ranks must hear of it before their calls fail, or the script goes on.
pub(crate) fn announce_own_timeout(call: Option<Call>, group: &'static Group, waited: Duration) {
    if let Some(call) = call.filter(|_| !is_given_up(group)) {
        keeper::tell(&FromWorker::TimedOut { call, waited });
        fault::await_until(ANNOUNCEMENT, || is_given_up(group) || fault::is_open());
    }
}

pub(crate) fn note_refusal() {
    let mut told_at = RUNTIME.failures.refusal_told_at.lock();
    if told_at.is_none_or(|at| at.elapsed() >= REFUSAL_PACE) {
        *told_at = Some(Instant::now());
        keeper::tell(&FromWorker::Refused);
    }
}

pub(crate) fn note_timed_wait_failure() {
    TIMED_WAIT_FAILED.set(true);
}

/// Whether a call of this generation has failed, and so left its tensors half done.
pub(crate) fn take_failure(generation: u32) -> bool {
    RUNTIME.failures.last.lock().take().is_some_and(|(_, group)| group.generation == generation)
}

pub(crate) fn has_any() -> bool {
    RUNTIME.failures.ever_failed.load(Relaxed)
}

pub(crate) fn last() -> Option<(Call, &'static Group)> {
    *RUNTIME.failures.last.lock()
}
