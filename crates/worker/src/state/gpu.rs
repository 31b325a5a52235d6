//! What is known of the script's CUDA context: whether it is in use, dead, or cannot be followed.

use std::ffi::c_int;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};

use rankwatch_core::types::cause::Cause;
use tracing::warn;

use super::interpreter::GilTask;
use super::{RUNTIME, fault, keeper};
use crate::sys::driver;

/// The errors after which every call in the context fails. The runtime and the driver number
/// them alike.
const STICKY: [c_int; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

pub(crate) struct Gpu {
    dead: AtomicBool,
    blind: AtomicBool,
    in_use: AtomicBool,
}

impl Gpu {
    pub(super) const fn new() -> Self {
        Self {
            dead: AtomicBool::new(false),
            blind: AtomicBool::new(false),
            in_use: AtomicBool::new(false),
        }
    }
}

pub fn is_dead() -> bool {
    RUNTIME.gpu.dead.load(SeqCst)
}

/// Reports a result that means the context has died, and says whether it is one.
pub(crate) fn is_fatal(code: c_int) -> bool {
    let fatal = code != 0 && STICKY.contains(&code) && keeper::get().is_some();
    if fatal && !RUNTIME.gpu.dead.swap(true, SeqCst) {
        warn!(code, "the CUDA context has died");
        fault::report(Cause::CudaError(driver::describe(code)));
    }
    fatal
}

/// Whether the GPU cannot write to the ring, so that nothing is known of NCCL's progress.
pub fn is_blind() -> bool {
    RUNTIME.gpu.blind.load(Relaxed)
}

pub(crate) fn go_blind() {
    if let Some(keeper) = keeper::get().filter(|_| !RUNTIME.gpu.blind.swap(true, Relaxed)) {
        warn!("the progress of calls on the GPU cannot be followed");
        keeper.python.post(GilTask::Timeouts);
    }
}

pub fn is_in_use() -> bool {
    RUNTIME.gpu.in_use.load(Relaxed)
}

pub(crate) fn note_use() {
    RUNTIME.gpu.in_use.store(true, Relaxed);
}
