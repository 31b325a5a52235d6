//! The copy of a commit from the GPU to its slot.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rankwatch_tap::cuda::conveyor::{self, Load};

/// As torch's CUDA errors are.
fn runtime_error(error: io::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

#[pyclass(frozen)]
pub struct Conveyor(conveyor::Conveyor);

#[pymethods]
impl Conveyor {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        py.detach(conveyor::Conveyor::new).map(Self).map_err(runtime_error)
    }

    fn send(
        &self,
        py: Python<'_>,
        stream: usize,
        span: (usize, usize, usize),
        slot: RawFd,
        seal: u64,
    ) -> PyResult<()> {
        // SAFETY: a worker's slots are open for as long as it lives.
        let slot = unsafe { BorrowedFd::borrow_raw(slot) }.try_clone_to_owned()?.into();
        let (source, target, length) = span;
        let load = Load { source, target, length, slot, seal };
        py.detach(|| self.0.send(stream, load)).map_err(runtime_error)
    }

    fn wait(&self, py: Python<'_>) {
        py.detach(|| self.0.wait());
    }
}

export!(functions: [], classes: [Conveyor]);
