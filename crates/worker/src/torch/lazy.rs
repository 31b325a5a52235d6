//! torch's `nccl-lazy` backend, which passes each call to an inner NCCL backend: one for the
//! collectives, and one for each peer that is made at the first transfer.
//!
//! Only the outer backend knows a peer's true rank, so that one is tapped. Its methods have no
//! symbols, but they have the same places in the virtual table as those of the inner ones.

use std::ffi::CStr;
use std::ops::Range;

use parking_lot::RwLock;

use crate::calls::Active;
use crate::cuda;
use crate::elf::{self, Import};
use crate::groups::{self, Group};

const LIBRARY: &CStr = c"libtorch_cuda.so";
const OUTER_TABLE: &CStr = c"_ZTVN4c10d5nccl220ProcessGroupNCCLLazyE";
const INNER_TABLE: &CStr = c"_ZTVN4c10d5nccl216ProcessGroupNCCLE";
/// Ten years, as for every other NCCL backend.
const NEVER_MS: i64 = 3650 * 24 * 3600 * 1000;

late_bound! { LIBRARY;
    _ZN4c10d5nccl216ProcessGroupNCCL10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE(backend: usize, ms: i64) -> ();
}

static NEWEST: RwLock<Option<&'static Group>> = RwLock::new(None);

pub struct Tables {
    outer: Range<usize>,
    inner: Range<usize>,
}

impl Tables {
    /// `None` if this torch has no such backend, or the two tables are not alike.
    pub fn find() -> Option<Self> {
        let (outer, inner) =
            (elf::extent(LIBRARY, OUTER_TABLE)?, elf::extent(LIBRARY, INNER_TABLE)?);
        (outer.len() == inner.len()).then_some(Self { outer, inner })
    }

    /// The outer backend's slot for a method, if `import` is the inner one's.
    pub fn outer_slot(&self, import: &Import) -> Option<Import> {
        import.counterpart(&self.inner, self.outer.start)
    }
}

/// # Safety
/// `backend` must be the address of a live `c10d::Backend`.
pub unsafe fn note_watched(backend: usize, group: &'static Group) {
    // SAFETY: the object begins with its virtual table.
    let table = unsafe { *(backend as *const usize) };
    if Tables::find().is_some_and(|tables| tables.outer.contains(&table)) {
        *NEWEST.write() = Some(group);
    }
}

/// The group that answers for inner backends. Any will do, since a fault cancels them all.
pub fn group() -> Option<&'static Group> {
    *NEWEST.read()
}

/// Takes the timeout of an inner backend from torch. Python cannot reach these objects.
///
/// # Safety
/// `backend` must be the address of a live `c10d::nccl2::ProcessGroupNCCL`.
pub unsafe fn lift_timeout(backend: usize, outer_call: Active) {
    let is_inner = outer_call.handle.group.on_gpu && groups::at(backend).is_none();
    if is_inner && outer_call.patient && !cuda::is_blind() {
        // SAFETY: the caller's promise.
        unsafe {
            _ZN4c10d5nccl216ProcessGroupNCCL10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE(backend, NEVER_MS)
        };
    }
}
