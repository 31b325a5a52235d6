//! What is known of the calls so far: whether they agree, and what a fault has done to them.

use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::formations::{Formation, GroupName};
use rankwatch_core::types::ranks::Rank;
use rankwatch_worker::{checks, keeper};

use crate::faults::{PyRaised, PyStack, raised, stack};

/// The first damaged call, the start and end of each storage, and whether a GPU ran one.
type Damage = (u64, Vec<(usize, usize)>, bool);

#[pyfunction]
fn last_call() -> u64 {
    checks::last_call()
}

#[pyfunction]
fn has_unchecked_calls() -> bool {
    checks::are_due()
}

#[pyfunction]
fn await_check(py: Python<'_>, seconds: f64) -> bool {
    py.detach(|| checks::run(Duration::from_secs_f64(seconds)))
}

#[pyfunction]
fn damage(py: Python<'_>) -> Option<Damage> {
    let damage = py.detach(rankwatch_worker::damage::assess)?;
    let storages = damage.storages.into_iter().map(|storage| (storage.start, storage.end));
    Some((damage.call_id, storages.collect(), damage.on_gpu))
}

#[pyfunction]
fn tell_new_group(world: u64, number: u64, ranks: Vec<Rank>, frames: PyStack) {
    let (name, listed) = (GroupName { world, number }, ranks.into_iter().collect());
    keeper::tell(&FromWorker::NewGroup(Formation { name, listed, stack: stack(frames) }));
}

#[pyfunction]
fn tell_in_flight(error: Option<PyRaised>) {
    keeper::tell(&FromWorker::InFlight(checks::last_call(), error.map(raised)));
}

export!(
    functions: [
        last_call, has_unchecked_calls, await_check, damage, tell_new_group, tell_in_flight,
    ],
    classes: [],
);
