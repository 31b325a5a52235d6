//! torch's `nccl-lazy` backend, which passes each call to an inner NCCL backend: one for the
//! collectives, and one for each peer that is made at the first transfer.
//!
//! Only the outer backend knows a peer's true rank, so that one is hooked. Its methods have no
//! symbols, but they have the same places in the virtual table as those of the inner ones.

use parking_lot::RwLock;

use crate::state::calls::Active;
use crate::state::gpu;
use crate::state::groups::{self, Group};
use crate::sys::abi;
use crate::sys::abi::nccl2::{self, Tables};

/// Ten years, as for every other NCCL backend.
const NEVER_MS: i64 = 3650 * 24 * 3600 * 1000;

static NEWEST: RwLock<Option<&'static Group>> = RwLock::new(None);

/// # Safety
/// `backend` must be the address of a live `c10d::Backend`.
pub unsafe fn note_watched(backend: usize, group: &'static Group) {
    // SAFETY: the object begins with its virtual table.
    let table = unsafe { abi::virtual_table(backend) };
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
    if is_inner && outer_call.owns_timeout && !gpu::is_blind() {
        // SAFETY: the caller's promise.
        unsafe { nccl2::set_timeout(backend, NEVER_MS) };
    }
}
