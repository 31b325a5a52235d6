//! Commits.

use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Cause;
use rankwatch_core::types::commit::{Resolution, Slot};
use rankwatch_worker::commits::{self, CommitState};
use rankwatch_worker::{fault, keeper, threads};

#[pyfunction]
fn tell_state_made() {
    rankwatch_worker::order::note_state();
    keeper::tell(&FromWorker::StateMade);
}

#[pyfunction]
fn tell_commit_wait(waits: bool) {
    keeper::tell(&FromWorker::AwaitsCommit(waits));
}

#[pyfunction]
fn await_count(py: Python<'_>, seconds: f64) -> &'static str {
    match py.detach(|| commits::await_count(Duration::from_secs_f64(seconds))) {
        CommitState::Pending => "pending",
        CommitState::Paused => "paused",
        CommitState::Counted(Resolution::Good) => "good",
        CommitState::Counted(Resolution::Last) => "last",
        CommitState::Counted(Resolution::Void) => "void",
        CommitState::Counted(Resolution::Refused) => "refused",
    }
}

/// `None` if this commit is to be skipped.
#[pyfunction]
fn free_slot() -> Option<Slot> {
    commits::free_slot()
}

#[pyfunction]
fn begin_commit() -> u64 {
    threads::note_issue();
    commits::begin()
}

#[pyfunction]
fn end_commit(origin: u64, last: bool, written: bool) {
    commits::announce(origin, last, written);
}

/// `sharded` says that the tensor is one rank's part of a whole.
#[pyfunction]
fn report_non_finite(what: String, sharded: bool) {
    fault::report(Cause::NonFinite { what, sharded });
}

export!(
    functions: [
        tell_state_made, tell_commit_wait, await_count, free_slot, begin_commit, end_commit,
        report_non_finite,
    ],
    classes: [],
);
