//! The memory of the slots, by the keeper's rule for what is free.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::commit::Slot;
use rankwatch_memory::cgroup;
use rankwatch_memory::room::{self, Need};
use rankwatch_worker::keeper;

/// The folder and version of each memory cgroup of the process with this folder in `/proc`, and of
/// those above it.
#[pyfunction]
fn memory_cgroups(process: PathBuf) -> Vec<(PathBuf, u8)> {
    let cgroups = cgroup::memory_cgroups(&process);
    cgroups.into_iter().map(|cgroup| (cgroup.folder, cgroup.version)).collect()
}

/// The bytes that the tightest limit allows, with its name.
#[pyfunction]
fn memory_room(proc: PathBuf) -> Option<(u64, String)> {
    room::tightest(&proc).map(|room| (room.free, room.name))
}

/// With `spare_per_rank` the memory is optional, and each other rank here is left that much.
pub fn need(spare_per_rank: Option<u64>) -> Need {
    spare_per_rank.map_or(Need::Required, |each| Need::Optional {
        spare: each.saturating_mul(room::local_ranks().saturating_sub(1)),
    })
}

#[pyfunction]
fn local_ranks() -> u64 {
    room::local_ranks()
}

#[pyfunction]
fn grow_slots(
    py: Python<'_>,
    proc: PathBuf,
    descriptors: Vec<RawFd>,
    size: u64,
    spare_per_rank: Option<u64>,
) -> PyResult<()> {
    let need = need(spare_per_rank);
    // SAFETY: a worker's slots are open for as long as it lives.
    let slots: Vec<_> =
        descriptors.iter().map(|fd| unsafe { BorrowedFd::borrow_raw(*fd) }).collect();
    let outcome: io::Result<()> = py.detach(|| room::grow(&proc, &slots, size, need));
    outcome.map_err(|error| PyMemoryError::new_err(error.to_string()))
}

#[pyfunction]
fn are_copies_wanted() -> bool {
    keeper::are_copies_wanted()
}

#[pyfunction]
fn tell_slots_ready(count: u8) {
    keeper::tell(&FromWorker::SlotsReady(count));
}

/// Returns the slots whose contents the keeper still needs, or `None` if it does not answer.
#[pyfunction]
fn give_up_copies(py: Python<'_>) -> Option<Vec<u32>> {
    let in_use: Vec<Slot> = py.detach(keeper::give_up_copies)?;
    Some(in_use.into_iter().map(u32::from).collect())
}

export!(
    functions: [
        memory_cgroups, memory_room, grow_slots, are_copies_wanted, tell_slots_ready,
        give_up_copies, local_ranks,
    ],
    classes: [],
);
