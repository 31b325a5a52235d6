//! The copy of a commit from the GPU to its slot.

use std::os::fd::RawFd;
use std::sync::Arc;

use pyo3::prelude::*;
use rankwatch_core::types::commit::Slot;
use rankwatch_memory::pool::Listing;
use rankwatch_worker::commits;
use rankwatch_worker::cuda::copy_thread::{
    self, Destination, Load, Stage, allocator, gpu_slots, scan, staging,
};

use crate::pool::{Pool, PyBlock, PySpan, duplicate, error_of, image, placed, spans};

#[pyclass(frozen)]
pub struct CopyThread(copy_thread::CopyThread);

#[pymethods]
impl CopyThread {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        py.detach(copy_thread::CopyThread::new).map(Self).map_err(error_of)
    }

    fn serve_offloads(&self, slots: Vec<RawFd>, pool: Option<PyRef<'_, Pool>>) -> PyResult<()> {
        self.0.serve_offloads(slots, pool.map(|pool| Arc::clone(&pool.0))).map_err(error_of)
    }

    /// In seconds. Zero if the last commit does not show it.
    fn copy_time(&self, py: Python<'_>) -> f64 {
        py.detach(|| self.0.copy_time()).unwrap_or_default().as_secs_f64()
    }

    fn load(
        &self,
        py: Python<'_>,
        slot: Slot,
        descriptor: RawFd,
        pool: Option<RawFd>,
        tensors: Vec<PySpan>,
    ) -> PyResult<()> {
        let image = image(descriptor, pool)?;
        // SAFETY: the caller holds the tensors, and nothing else knows of them yet.
        py.detach(|| unsafe { self.0.load(slot, &image, spans(tensors)) }).map_err(error_of)
    }

    fn can_scan(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.can_scan())
    }

    fn refusal(&self, py: Python<'_>) -> Option<i32> {
        py.detach(|| self.0.refusal())
    }

    fn unpin(&self, py: Python<'_>, slot: RawFd) {
        py.detach(|| self.0.unpin(slot));
    }

    /// `staging` is being filled.
    fn send(
        &self,
        py: Python<'_>,
        stream: usize,
        staging: Option<PyRef<'_, Staging>>,
        target: Target,
        stored: Vec<PySpan>,
        checked: Vec<Span>,
    ) -> PyResult<Vec<u128>> {
        let Target { descriptor, gpu_slot, own, digests_at, seal, pool, blocks, versions, list } =
            target;
        let stage = match (gpu_slot, staging) {
            (Some(slot), _) => Stage::Buffer(gpu_slots::buffer(slot)?),
            (None, Some(staging)) => Stage::Staging(Arc::clone(&staging.0)),
            (None, None) => Stage::None,
        };
        let to = Destination {
            descriptor,
            listing: Listing { slot: duplicate(descriptor)?, list_at: list.0 },
            pool: pool.map(|pool| Arc::clone(&pool.get().0)),
            commit_id: commits::current(),
            seal,
        };
        let parts = scan::Parts { own: own.0..own.1, blocks: placed(blocks, versions) };
        let load = Load { stage, parts, to, digests_at, end: list.1 };
        let (stored, checked) = (spans(stored), checked.into_iter().map(checked_of).collect());
        // SAFETY: the caller holds the tensors, and torch frees them in the stream's order.
        py.detach(|| unsafe { self.0.send(stream, load, stored, checked) }).map_err(error_of)
    }

    fn wait(&self, py: Python<'_>) {
        py.detach(|| self.0.wait());
    }

    fn take_counts(&self, py: Python<'_>) -> Option<Vec<u64>> {
        py.detach(|| self.0.take_counts())
    }
}

/// As in `_state/memory/gpu.py`.
#[derive(FromPyObject)]
struct Target {
    descriptor: RawFd,
    gpu_slot: Option<Slot>,
    own: (usize, usize),
    digests_at: u64,
    seal: u64,
    pool: Option<Py<Pool>>,
    blocks: Vec<PyBlock>,
    versions: usize,
    list: (u64, u64),
}

/// As in `_state/memory/finite.py`.
type Span = (String, bool, usize, usize, u64, u64);

fn checked_of((name, sharded, start, size, exponents, limit): Span) -> scan::Checked {
    scan::Checked { name, sharded, bytes: start..start + size, exponents, limit }
}

#[pyclass(frozen)]
pub struct Staging(Arc<staging::Staging>);

#[pymethods]
impl Staging {
    #[staticmethod]
    fn allocate(py: Python<'_>, size: usize) -> Option<Self> {
        allocator::watch();
        py.detach(|| staging::Staging::allocate(size)).map(Self)
    }

    fn begin_filling(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.begin_filling())
    }

    fn end_filling(&self, py: Python<'_>) {
        py.detach(|| self.0.end_filling());
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.release());
    }
}

export!(functions: [], classes: [CopyThread, Staging]);
