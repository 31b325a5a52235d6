//! Saves and preemption.

use pyo3::prelude::*;
use rankwatch_tap::preemption;

#[pyfunction]
fn watch_sigterm() {
    preemption::watch();
}

#[pyfunction]
fn watches_sigterm() -> bool {
    preemption::is_watching()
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

export!(functions: [watch_sigterm, watches_sigterm, spare_loader, preempt, is_preempted], classes: []);
