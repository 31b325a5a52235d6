//! The copy of a commit from the GPU to its slot.

use std::os::fd::RawFd;
use std::sync::Arc;

use pyo3::prelude::*;
use rankwatch_memory::pool::Listing;
use rankwatch_worker::commits;
use rankwatch_worker::cuda::copy_thread::{self, Load, allocator, scan, staging};

use crate::pool::{Pool, PyBlock, PySpan, duplicate, error_of, placed, spans};

#[pyclass(frozen)]
pub struct CopyThread(copy_thread::CopyThread);

#[pymethods]
impl CopyThread {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        py.detach(copy_thread::CopyThread::new).map(Self).map_err(error_of)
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
        let Target { descriptor, own, digests_at, seal, pool, blocks, versions, list_at } = target;
        let load = Load {
            staging: staging.map(|staging| Arc::clone(&staging.0)),
            own: own.0..own.1,
            blocks: placed(blocks, versions),
            pool: pool.map(|pool| Arc::clone(&pool.get().0)),
            descriptor,
            listing: Listing { slot: duplicate(descriptor)?, list_at },
            digests_at,
            commit_id: commits::current(),
            seal,
        };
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
    own: (usize, usize),
    digests_at: u64,
    seal: u64,
    pool: Option<Py<Pool>>,
    blocks: Vec<PyBlock>,
    versions: usize,
    list_at: u64,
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
