//! The copy of a commit from the GPU to its slot.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rankwatch_worker::cuda::copy_thread::{self, Load, allocator, scan, staging};

/// As torch's CUDA errors are.
fn runtime_error(error: io::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

#[pyclass(frozen)]
pub struct CopyThread(copy_thread::CopyThread);

#[pymethods]
impl CopyThread {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        py.detach(copy_thread::CopyThread::new).map(Self).map_err(runtime_error)
    }

    fn can_scan(&self) -> bool {
        self.0.can_scan()
    }

    /// `stored` has each tensor's address, size and offset. `staging` is being filled.
    fn send(
        &self,
        py: Python<'_>,
        stream: usize,
        staging: Option<PyRef<'_, Staging>>,
        target: Target,
        stored: Vec<(usize, usize, usize)>,
        checked: Vec<Span>,
    ) -> PyResult<()> {
        let Target { descriptor, mapped_at, start, end, digests_at, seal } = target;
        // SAFETY: a worker's slots are open for as long as it lives.
        let slot = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into();
        let staging = staging.map(|staging| Arc::clone(&staging.0));
        let load = Load { staging, mapped_at, part: start..end, digests_at, slot, seal };
        let stored = stored.into_iter().map(|(at, size, offset)| (at..at + size, offset)).collect();
        let checked = checked.into_iter().map(checked_of).collect();
        // SAFETY: the State keeps its tensors and its mapped slot until it has waited.
        py.detach(|| unsafe { self.0.send(stream, load, stored, checked) }).map_err(runtime_error)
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
    mapped_at: usize,
    start: usize,
    end: usize,
    digests_at: u64,
    seal: u64,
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
