//! Follows the launches that are part of no watched call, from this thread to their end on the GPU.

use std::cell::{Cell, RefCell};

use rankwatch_core::types::call::Op;

use super::captures;
use crate::hooks::cuda::events::{self, Awaited};
use crate::state::unwatched::{self, Work};
use crate::sys::driver;

thread_local! {
    /// Work that NCCL may not have put on its stream yet.
    static UNLAUNCHED: RefCell<Vec<(usize, Work)>> = const { RefCell::new(Vec::new()) };
    /// Unlike the list, this can still be read while the thread ends.
    static ANY: Cell<bool> = const { Cell::new(false) };
}

pub fn begin(op: Op, stream: usize) {
    if driver::is_capturing(stream) {
        return captures::note_captured(unwatched::group(), 0);
    }
    ANY.set(true);
    UNLAUNCHED.with_borrow_mut(|all| {
        if all.iter().all(|(known, _)| *known != stream) {
            all.push((stream, unwatched::begin(op)));
        }
    });
}

/// NCCL has launched all that this thread gave it.
pub fn follow() {
    if ANY.take() {
        for (stream, work) in UNLAUNCHED.take() {
            // Work that cannot be followed stays open, which errs on the safe side.
            if events::follow(stream, Awaited::Unwatched(work)).is_err() {
                tracing::debug!(stream, "cannot follow unwatched work on a stream");
            }
        }
    }
}
