//! The host's pool, and reading a commit that has blocks there.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, FromRawFd, RawFd};
use std::sync::Arc;

use pyo3::exceptions::{PyInterruptedError, PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use rankwatch_memory::host;
use rankwatch_memory::image::Image;
use rankwatch_memory::pool::{self, Block, Listing, Placed, Visit};
use rankwatch_memory::tensors::{Span, Tensors};
use rankwatch_worker::{commits, cuda};

use crate::memory::need;

/// As `Block` in `_state/memory/layout.py`.
pub type PyBlock = (usize, usize, u64, u64, bool);
/// A tensor's address, size and offset.
pub type PySpan = (usize, usize, usize);

/// One that is not frozen has so many `versions`.
pub fn placed(blocks: Vec<PyBlock>, versions: usize) -> Vec<Placed> {
    let place = |(index, start, length, key, is_frozen)| {
        let versions = if is_frozen { 1 } else { versions };
        Placed { index, start, block: Block { key, length, versions } }
    };
    blocks.into_iter().map(place).collect()
}

pub fn spans(spans: Vec<PySpan>) -> Vec<Span> {
    spans.into_iter().map(|(address, length, offset)| Span { address, length, offset }).collect()
}

pub fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: Python keeps it open for this call.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into())
}

/// Any other is a `RuntimeError`, as torch's CUDA errors are.
pub fn error_of(error: io::Error) -> PyErr {
    match error.kind() {
        ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
        ErrorKind::Interrupted => PyInterruptedError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

#[pyclass(frozen)]
pub struct Pool(pub Arc<pool::Pool>);

impl Pool {
    fn visit<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Visit) -> io::Result<T> + Send,
    ) -> PyResult<T> {
        let (pool, commit_id, round) = (&*self.0, commits::current(), commits::round());
        py.detach(|| work(&Visit { pool, commit_id, round, go_on: &commits::unless_cancelled }))
            .map_err(error_of)
    }
}

fn blocks_of(blocks: Vec<PyBlock>, versions: usize) -> Vec<Block> {
    placed(blocks, versions).iter().map(|placed| placed.block).collect()
}

#[pymethods]
impl Pool {
    /// Takes the table's descriptor over.
    #[new]
    fn new(table: RawFd, memory: RawFd) -> io::Result<Self> {
        // SAFETY: the keeper has passed it to this process for this one purpose.
        let table = unsafe { File::from_raw_fd(table) };
        Ok(Self(Arc::new(pool::Pool { table, memory: duplicate(memory)? })))
    }

    fn reserve(
        &self,
        py: Python<'_>,
        blocks: Vec<PyBlock>,
        versions: usize,
        spare_per_rank: Option<u64>,
    ) -> PyResult<u64> {
        self.visit(py, |visit| visit.reserve(&blocks_of(blocks, versions), need(spare_per_rank)))
    }

    fn trim(&self, py: Python<'_>, blocks: Vec<PyBlock>, versions: usize) -> PyResult<()> {
        self.visit(py, |visit| visit.trim(&blocks_of(blocks, versions)))
    }

    /// For tensors on the CPU. Returns the blocks' digests.
    fn store(
        &self,
        py: Python<'_>,
        listing: (RawFd, u64),
        blocks: Vec<PyBlock>,
        versions: usize,
        tensors: Vec<PySpan>,
    ) -> PyResult<Vec<u128>> {
        let listing = Listing { slot: duplicate(listing.0)?, list_at: listing.1 };
        let (blocks, tensors) = (placed(blocks, versions), Tensors::new(spans(tensors)));
        // SAFETY: the caller holds the tensors.
        self.visit(py, |visit| unsafe { host::store(visit, &listing, &blocks, &tensors) })
    }
}

pub fn image(slot: RawFd, pool: Option<RawFd>) -> io::Result<Image> {
    Image::open(duplicate(slot)?, pool.map(duplicate).transpose()?.as_ref())
}

/// `address` is that of a mapping of the commit's size, which is the caller's own.
#[pyfunction]
fn map_commit(slot: RawFd, pool: Option<RawFd>, address: usize) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { image(slot, pool)?.map_over(address) }
}

/// Fills new tensors on the CPU, or on the current GPU.
#[pyfunction]
fn load_tensors(
    py: Python<'_>,
    slot: RawFd,
    pool: Option<RawFd>,
    tensors: Vec<PySpan>,
    are_on_gpu: bool,
) -> PyResult<()> {
    let (image, tensors) = (image(slot, pool)?, Tensors::new(spans(tensors)));
    let load = if are_on_gpu { cuda::load } else { host::load };
    // SAFETY: the caller holds the tensors, and nothing else knows of them yet.
    py.detach(|| unsafe { load(&image, &tensors) }).map_err(error_of)
}

export!(functions: [map_commit, load_tensors], classes: [Pool]);
