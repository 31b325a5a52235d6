//! The copy of a commit from the GPU to its slot.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rankwatch_worker::cuda::copy_thread::{self, Load, Staged, allocator, finite, staging};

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

    fn can_check(&self) -> bool {
        self.0.can_check()
    }

    /// `staged` is a buffer that is being filled, where it goes, and how many bytes of it.
    fn send(
        &self,
        py: Python<'_>,
        stream: usize,
        staged: Option<(PyRef<'_, Staging>, usize, usize)>,
        slot: RawFd,
        seal: u64,
        checked: Vec<Span>,
    ) -> PyResult<()> {
        // SAFETY: a worker's slots are open for as long as it lives.
        let slot = unsafe { BorrowedFd::borrow_raw(slot) }.try_clone_to_owned()?.into();
        let staged = staged.map(|(source, target, length)| Staged {
            source: Arc::clone(&source.0),
            target,
            length,
        });
        let checked = checked.into_iter().map(tensor_of).collect();
        // SAFETY: the State keeps its tensors and its pinned slot until it has waited.
        py.detach(|| unsafe { self.0.send(stream, Load { staged, slot, seal }, checked) })
            .map_err(runtime_error)
    }

    fn wait(&self, py: Python<'_>) {
        py.detach(|| self.0.wait());
    }

    fn take_counts(&self, py: Python<'_>) -> Option<Vec<u64>> {
        py.detach(|| self.0.take_counts())
    }
}

/// As `Span` in `_state/finite.py`.
type Span = (String, bool, usize, usize, u64, u64);

fn tensor_of((name, sharded, start, size, exponents, limit): Span) -> finite::Tensor {
    finite::Tensor { name, sharded, bytes: start..start + size, exponents, limit }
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

    #[getter]
    fn address(&self) -> usize {
        self.0.address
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
