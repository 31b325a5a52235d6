//! Saves and preemption.

use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_worker::{preemption, state_dir};

#[pyfunction]
fn watch_sigterm() {
    preemption::watch();
}

#[pyfunction]
fn spare_loader(served: i32) {
    preemption::spare_loader(served);
}

/// Does what SIGTERM does, for a handler that is not ours.
#[pyfunction]
fn preempt() {
    preemption::request();
}

#[pyfunction]
fn is_preempted() -> bool {
    preemption::poll()
}

#[pyfunction]
fn take_restart_request() -> Option<u32> {
    preemption::take_restart_request()
}

#[pyfunction]
fn answer_restart_request(number: u32, refusal: Option<String>) {
    preemption::answer_restart_request(number, refusal);
}

/// `None` if there is no answer yet. Otherwise why the job is refused, which is empty if it is not.
#[pyfunction]
fn await_state_dir(py: Python<'_>, seconds: f64) -> Option<String> {
    let answer = py.detach(|| state_dir::await_turn(Duration::from_secs_f64(seconds)))?;
    Some(answer.err().unwrap_or_default())
}

/// Returns the status to exit with, in place of this one.
#[pyfunction]
fn await_last_save(py: Python<'_>, status: i32) -> i32 {
    py.detach(|| state_dir::await_last_save(status))
}

export!(
    functions: [
        await_state_dir, await_last_save, watch_sigterm, spare_loader, preempt, is_preempted,
        take_restart_request, answer_restart_request,
    ],
    classes: [],
);
