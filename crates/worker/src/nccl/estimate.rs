//! `torch.distributed._time_estimator`, under which NCCL only simulates the calls that it gets.
//!
//! No other rank hears of those, so they are not recorded.

use std::cell::Cell;

thread_local! {
    static ESTIMATING: Cell<bool> = const { Cell::new(false) };
}

pub fn is_estimating() -> bool {
    ESTIMATING.get()
}

/// The backend has opened a batch for an estimate.
pub fn begin_estimate() {
    ESTIMATING.set(super::is_batching());
}

/// The batch that the estimate opened has ended.
pub fn end() {
    ESTIMATING.set(false);
}
