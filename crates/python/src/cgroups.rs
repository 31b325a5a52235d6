//! Shares the keeper's way of finding cgroups.

use std::path::PathBuf;

use pyo3::prelude::*;

/// The folder and version of each memory cgroup of the process with this folder in `/proc`, and of
/// those above it.
#[pyfunction]
fn memory_cgroups(process: PathBuf) -> Vec<(PathBuf, u8)> {
    let cgroups = rankwatch_keeper::memory_cgroups(&process);
    cgroups.into_iter().map(|cgroup| (cgroup.folder, cgroup.version)).collect()
}

export!(functions: [memory_cgroups], classes: []);
