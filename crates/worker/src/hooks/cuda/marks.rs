//! Gets the start and the end of a call on a stream into the ring.
//!
//! The GPU writes a mark itself where it can, since that needs no CUDA call to read and stays true
//! when the context dies. But a write behind a running kernel holds one of the GPU's hardware
//! queues until the kernel ends, and with it every stream that shares the queue. There are only
//! `CUDA_DEVICE_MAX_CONNECTIONS` of those, so most are left free, and the other ends are learnt
//! from [`events`]. A start costs nothing: it waits only for what NCCL's kernel waits for anyway.

use std::ffi::c_int;
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;
use rankwatch_core::types::call::Progress;

use super::events::{self, Awaited};
use crate::state::calls::Handle;
use crate::state::gpu::{go_blind, is_fatal};
use crate::state::keeper;
use crate::sys::driver;

const DEFAULT_QUEUES: usize = 8;

/// How many hardware queues the marks may hold.
static ALLOWANCE: LazyLock<usize> = LazyLock::new(|| {
    let given = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
    given.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_QUEUES) / 4
});
/// The streams that may hold a queue, each with the last call whose end it writes.
static HOLDERS: Mutex<Vec<(usize, Handle)>> = Mutex::new(Vec::new());

pub(crate) fn mark_start(handle: Handle, stream: usize) {
    handle.slot().set_stream(handle.call_id, stream as u64);
    let [start, _] = handle.slot().marks();
    // SAFETY: that is a mark of the call.
    unsafe { write(handle, start, stream) };
}

pub(crate) fn mark_end(handle: Handle, stream: usize) {
    if may_hold_a_queue(handle, stream) || events::follow(stream, Awaited::Call(handle)).is_err() {
        let [_, end] = handle.slot().marks();
        // SAFETY: that is a mark of the call.
        unsafe { write(handle, end, stream) };
    }
}

fn may_hold_a_queue(handle: Handle, stream: usize) -> bool {
    let mut holders = HOLDERS.lock();
    holders.retain(|(holder, last)| *holder != stream && last.is_open());
    let allowed = holders.len() < *ALLOWANCE;
    if allowed {
        holders.push((stream, handle));
    }
    allowed
}

/// Has the GPU write the call's id to an address in the ring when the stream gets there.
///
/// # Safety
/// `address` must be that of a mark in the ring.
unsafe fn write(handle: Handle, address: usize, stream: usize) {
    static OFFSET: OnceLock<Result<usize, c_int>> = OnceLock::new();
    let Some(keeper) = keeper::get() else { return };
    let (start, length) = keeper.ring.region();
    // SAFETY: the ring is never unmapped.
    let share = || unsafe { driver::share(start, length) };
    let offset = OFFSET.get_or_init(|| share().map(|seen| seen.wrapping_sub(start)));
    let code = match offset {
        Ok(offset) => {
            // SAFETY: the caller's promise.
            unsafe {
                driver::write_value(stream, address.wrapping_add(*offset), handle.call_id as u32)
            }
        }
        Err(code) => *code,
    };
    if code != 0 && !is_fatal(code) {
        go_blind();
        handle.advance(Progress::Done);
    }
}
