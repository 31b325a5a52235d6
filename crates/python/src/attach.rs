//! Puts the hooks into torch.

use std::path::PathBuf;

use pyo3::prelude::*;
use rankwatch_worker::nccl;

use crate::translate;

/// Returns whether Gloo and NCCL can be watched, and the NCCL functions that are not known.
#[pyfunction]
fn attach(folder: PathBuf, known_version: bool) -> (bool, bool, Vec<String>) {
    let attached = rankwatch_worker::attach(&folder, known_version);
    translate::attach();
    (attached.gloo, attached.nccl, attached.unknown_nccl)
}

#[pyfunction]
fn known_nccl() -> Vec<&'static str> {
    nccl::known()
}

#[pyfunction]
fn begin_estimate() {
    nccl::begin_estimate();
}

export!(functions: [attach, begin_estimate, known_nccl], classes: []);
