//! Commits and preemption.

use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_core::commit::{Resolution, Slot};
use rankwatch_core::worker_message::FromWorker;
use rankwatch_tap::commits::{self, Standing};
use rankwatch_tap::{keeper, preemption, threads};

#[pyfunction]
pub fn tell_state_made() {
    keeper::tell(&FromWorker::StateMade);
}

#[pyfunction]
pub fn tell_commit_wait(waits: bool) {
    keeper::tell(&FromWorker::AwaitsCommit(waits));
}

#[pyfunction]
pub fn await_count(py: Python<'_>, seconds: f64) -> &'static str {
    match py.detach(|| commits::await_count(Duration::from_secs_f64(seconds))) {
        Standing::Pending => "pending",
        Standing::Paused => "paused",
        Standing::Counted(Resolution::Good) => "good",
        Standing::Counted(Resolution::Last) => "last",
        Standing::Counted(Resolution::Void) => "void",
        Standing::Counted(Resolution::Refused) => "refused",
    }
}

/// `None` if this commit is to be skipped.
#[pyfunction]
pub fn free_slot() -> Option<Slot> {
    commits::free_slot()
}

#[pyfunction]
pub fn begin_commit() -> u64 {
    threads::note_issue();
    commits::begin()
}

#[pyfunction]
pub fn end_commit(origin: u64, last: bool, written: bool) {
    commits::announce(origin, last, written);
}

#[pyfunction]
pub fn watch_sigterm() {
    preemption::watch();
}

#[pyfunction]
pub fn watches_sigterm() -> bool {
    preemption::is_watching()
}

#[pyfunction]
pub fn spare_loader(served: i32) {
    preemption::spare_loader(served);
}

/// Does what SIGTERM does, for a handler that is not ours.
#[pyfunction]
pub fn preempt() {
    preemption::request();
}

#[pyfunction]
pub fn is_preempted() -> bool {
    preemption::poll()
}
