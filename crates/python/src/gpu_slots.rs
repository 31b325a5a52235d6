//! The slots in which commits count while the host's copy lags.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::commit::Slot;
use rankwatch_memory::gpu_slots::GpuSlots;
use rankwatch_worker::cuda::copy_thread::{allocator, gpu_slots};
use rankwatch_worker::{keeper, lag};

use crate::pool::error_of;

/// How long a script waits for other ranks to offload, once its own copy is done.
const PATIENCE: Duration = Duration::from_secs(60);

/// Takes over the first of the descriptors that a State is handed, and returns the rest.
#[pyfunction]
fn connect_gpu_slots(descriptors: Vec<RawFd>) -> Vec<RawFd> {
    let Some((first, rest)) = descriptors.split_first_chunk() else { return Vec::new() };
    // SAFETY: the keeper has passed these to this process for this one purpose.
    let owned = first.map(|one| unsafe { OwnedFd::from_raw_fd(one) });
    gpu_slots::connect(GpuSlots::from_descriptors(owned));
    rest.to_vec()
}

/// `None` for a slot on the host.
#[pyfunction]
fn gpu_slot_descriptor(slot: Slot) -> Option<RawFd> {
    gpu_slots::file(slot).ok().map(AsRawFd::as_raw_fd)
}

#[pyfunction]
fn host_lags() -> bool {
    lag::is_on()
}

#[pyfunction]
fn gpu_slot_sizes(py: Python<'_>) -> Vec<usize> {
    py.detach(gpu_slots::sizes)
}

#[pyfunction]
fn add_gpu_slot(py: Python<'_>, size: usize) -> bool {
    allocator::watch();
    let added = py.detach(|| gpu_slots::add(size));
    added.inspect_err(|error| tracing::debug!(%error, "cannot add a GPU slot")).is_ok()
}

#[pyfunction]
fn inherit_gpu_slots(py: Python<'_>) -> PyResult<()> {
    allocator::watch();
    py.detach(gpu_slots::inherit).map_err(error_of)
}

#[pyfunction]
fn tell_lost_gpu_slot() {
    keeper::tell(&FromWorker::LostGpuSlot);
}

#[pyfunction]
fn claim_gpu_slot(py: Python<'_>) -> Option<Slot> {
    py.detach(gpu_slots::claim)
}

#[pyfunction]
fn await_offload(py: Python<'_>) {
    py.detach(lag::await_offload);
}

/// Says whether all hosts have this worker's last commit. It gives up at a fault.
#[pyfunction]
fn await_hosts(py: Python<'_>) -> bool {
    py.detach(|| {
        keeper::get().is_none() || gpu_slots::sizes().is_empty() || lag::await_hosts(PATIENCE)
    })
}

#[pyfunction]
fn release_gpu_slots(py: Python<'_>) {
    py.detach(gpu_slots::release);
}

export!(
    functions: [
        connect_gpu_slots, gpu_slot_descriptor, host_lags, gpu_slot_sizes, add_gpu_slot,
        inherit_gpu_slots, tell_lost_gpu_slot, claim_gpu_slot, await_offload, await_hosts,
        release_gpu_slots,
    ],
    classes: [],
);
