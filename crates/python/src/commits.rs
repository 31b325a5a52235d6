//! Commits.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwatch_core::protocol::replay::{Gradients, NanSource, ReplayNote, Step};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Cause;
use rankwatch_core::types::commit::{LagWish, Resolution, Slot};
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::replicas::ReplicaSet;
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

#[pyfunction]
fn waits_in_commit() -> bool {
    commits::waits()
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
fn end_commit(origin: u64, waits: bool, last: bool, written: bool, lag: &str) -> PyResult<()> {
    let wish = match lag {
        "agrees" => LagWish::Agrees,
        "wants" => LagWish::Wants,
        "refuses" => LagWish::Refuses,
        _ => return Err(PyValueError::new_err(format!("{lag:?} is no wish"))),
    };
    commits::announce(origin, waits, last, written, wish);
    Ok(())
}

/// `sharded` says that the tensor is one rank's part of a whole.
#[pyfunction]
fn report_non_finite(what: String, sharded: bool) {
    fault::report(Cause::NonFinite { what, sharded });
}

/// As `ReplicaSet` in `_state/memory/planning.py`.
type Declared = (u64, Vec<Rank>, bool, bool, Vec<String>, Vec<(u64, u64)>);

#[pyfunction]
fn tell_replicas(sets: Vec<Declared>) {
    let sets = sets.into_iter().map(|set| {
        let (key, members, is_trained, is_averaged, names, spans) = set;
        let members = members.into_iter().collect();
        let spans = spans.into_iter().map(|(start, end)| start..end).collect();
        ReplicaSet { key, members, is_trained, is_averaged, names, spans }
    });
    keeper::tell(&FromWorker::Replicas(sets.collect()));
}

/// See [`rankwatch_core::protocol::replay::ReplayConfig`].
#[pyclass(frozen, get_all, module = "rankwatch._native")]
pub struct ReplayConfig {
    commits: u64,
    non_finite: bool,
    cuda_error: bool,
    max_skips: u32,
    skips: Vec<String>,
}

#[pyfunction]
fn replay_config() -> ReplayConfig {
    let config = keeper::replay_config();
    ReplayConfig {
        commits: config.commits,
        non_finite: config.non_finite,
        cuda_error: config.cuda_error,
        max_skips: config.max_skips,
        skips: config.skips,
    }
}

fn tell_note(note: ReplayNote) {
    keeper::tell(&FromWorker::Replay(note));
}

#[pyfunction]
fn tell_resumed(commits: Option<u64>) {
    tell_note(ReplayNote::Resumed { commits });
    tell_training_begins();
}

/// A replay's calls are counted from here.
#[pyfunction]
fn tell_training_begins() {
    let call_id = keeper::get().map_or(0, |keeper| keeper.ring.head());
    rankwatch_worker::cuda::launches::count_calls_from(call_id);
    tell_note(ReplayNote::Begins { call_id });
}

#[pyfunction]
fn tell_step(
    is_finite: bool,
    number: u64,
    batches: String,
    skip: String,
    obstacle: Option<String>,
) {
    let skip = obstacle.map_or(Ok(skip), Err);
    tell_note(ReplayNote::Step(Step { is_finite, number, batches, skip }));
}

#[pyfunction]
fn tell_nan_source(source: Option<(u64, String)>) {
    tell_note(ReplayNote::NanSource(source.map(|(order, place)| NanSource { order, place })));
}

#[pyfunction]
fn tell_gradients(through: u64, first_bad: Option<u64>, has_recovered: bool) {
    tell_note(ReplayNote::Gradients(Gradients { through, first_bad, has_recovered }));
}

export!(
    functions: [
        tell_state_made, tell_commit_wait, await_count, free_slot, begin_commit, end_commit,
        report_non_finite, replay_config, tell_resumed, tell_training_begins, tell_step,
        tell_nan_source, tell_gradients, tell_replicas, waits_in_commit,
    ],
    classes: [ReplayConfig],
);
