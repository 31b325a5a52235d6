//! The calls that a backend has failed, or that were refused because their group was cancelled.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{Call, GroupId};

use super::groups::Group;
use super::{fault, keeper};

/// What a call on a cancelled group throws.
pub(crate) const REFUSAL: &std::ffi::CStr = c"rankwatch has cancelled this process group";

const ANNOUNCEMENT: Duration = Duration::from_secs(2);
const REFUSAL_PACE: Duration = Duration::from_millis(100);

/// The last call that a backend failed.
static FAILURE: Mutex<Option<(Call, &'static Group)>> = Mutex::new(None);
/// The groups whose errors are the script's to handle.
static GIVEN_UP: Mutex<Vec<GroupId>> = Mutex::new(Vec::new());
static REFUSAL_TOLD_AT: Mutex<Option<Instant>> = Mutex::new(None);
static EVER_FAILED: AtomicBool = AtomicBool::new(false);

thread_local! {
    pub(crate) static TIMED_WAIT_FAILED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn note_failure(call: Option<Call>, group: &'static Group) {
    if let Some(call) = call.filter(|_| !is_given_up(group)) {
        *FAILURE.lock() = Some((call, group));
        EVER_FAILED.store(true, Relaxed);
    }
}

pub(crate) fn is_given_up(group: &Group) -> bool {
    GIVEN_UP.lock().contains(&group.id)
}

pub(crate) fn give_up(id: GroupId) {
    GIVEN_UP.lock().push(id);
    FAILURE.lock().take_if(|(_, group)| group.id == id);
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
    let mut told_at = REFUSAL_TOLD_AT.lock();
    if told_at.is_none_or(|at| at.elapsed() >= REFUSAL_PACE) {
        *told_at = Some(Instant::now());
        keeper::tell(&FromWorker::Refused);
    }
}

pub(crate) fn note_timed_wait_failure() {
    TIMED_WAIT_FAILED.set(true);
}

/// Whether a call of this era has failed, and so left its tensors half done.
pub(crate) fn take_failure(era: u32) -> bool {
    FAILURE.lock().take().is_some_and(|(_, group)| group.era == era)
}

pub(crate) fn has_any() -> bool {
    EVER_FAILED.load(Relaxed)
}

pub(crate) fn last() -> Option<(Call, &'static Group)> {
    *FAILURE.lock()
}
