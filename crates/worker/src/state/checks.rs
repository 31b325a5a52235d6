//! Has the keepers compare this rank's finished calls with the other ranks', now.

use std::time::Duration;

use parking_lot::Mutex;
use rankwatch_core::protocol::worker_message::FromWorker;

use super::{RUNTIME, fault, keeper};

#[derive(Clone, Copy)]
struct Progress {
    requested: u64,
    answered: u64,
    /// All calls up to this call id agree.
    call_id: u64,
}

pub(crate) struct Checks {
    progress: Mutex<Progress>,
}

impl Checks {
    pub(super) const fn new() -> Self {
        Self { progress: Mutex::new(Progress { requested: 0, answered: 0, call_id: 0 }) }
    }
}

pub fn last_call() -> u64 {
    keeper::get().map_or(0, |keeper| keeper.ring.head())
}

pub fn are_due() -> bool {
    last_call() > RUNTIME.checks.progress.lock().call_id
}

pub(crate) fn answer(request: u64, call_id: u64) {
    let mut checks = RUNTIME.checks.progress.lock();
    (checks.answered, checks.call_id) = (request, call_id);
    drop(checks);
    fault::wake();
}

/// False if a fault comes first, or the time runs out.
pub fn run(timeout: Duration) -> bool {
    let mut checks = RUNTIME.checks.progress.lock();
    checks.requested += 1;
    let request = checks.requested;
    keeper::tell(&FromWorker::Check(request));
    drop(checks);
    fault::await_until(timeout, || {
        RUNTIME.checks.progress.lock().answered >= request || fault::is_open()
    }) && !fault::is_open()
}
