//! Whether this thread is between `ncclGroupStart` and `ncclGroupEnd`.
//!
//! Under `torch.distributed._time_estimator`, NCCL only simulates the calls of a batch. No other
//! rank hears of those, so they are not recorded.

use std::cell::Cell;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static ESTIMATING: Cell<bool> = const { Cell::new(false) };
}

pub fn is_batching() -> bool {
    DEPTH.get() > 0
}

pub fn enter() {
    DEPTH.set(DEPTH.get() + 1);
}

pub fn leave() {
    DEPTH.set(DEPTH.get().saturating_sub(1));
}

pub fn is_estimating() -> bool {
    ESTIMATING.get()
}

/// The backend has opened a batch for an estimate.
pub fn begin_estimate() {
    ESTIMATING.set(is_batching());
}

/// The batch that the estimate opened has ended.
pub fn end_estimate() {
    ESTIMATING.set(false);
}
