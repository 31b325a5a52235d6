//! What is known of the script's CUDA context: whether it is in use, dead, or cannot be followed.

use std::ffi::c_int;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Cause;
use tracing::warn;

use super::interpreter::GilTask;
use super::{RUNTIME, fault, keeper};
use crate::sys::driver;

/// The errors after which every call in the context fails. The runtime and the driver number
/// them alike.
const STICKY: [c_int; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
/// How long a report waits for the kernel's name, which takes the GIL.
const NAMING: Duration = Duration::from_millis(500);

pub(crate) struct Gpu {
    dead: AtomicBool,
    blind: AtomicBool,
    in_use: AtomicBool,
    /// For each [`Holder`].
    holds_memory: Mutex<[bool; 2]>,
    /// Is read by each launch that waits for its kernel.
    launches: RwLock<()>,
}

impl Gpu {
    pub(super) const fn new() -> Self {
        Self {
            dead: AtomicBool::new(false),
            blind: AtomicBool::new(false),
            in_use: AtomicBool::new(false),
            holds_memory: Mutex::new([false; 2]),
            launches: RwLock::new(()),
        }
    }
}

pub fn is_dead() -> bool {
    RUNTIME.gpu.dead.load(SeqCst)
}

pub(crate) fn is_sticky(code: c_int) -> bool {
    code != 0 && STICKY.contains(&code)
}

/// Another thread that finds the context dead lets this one name the kernel first.
pub(crate) fn hold_reports() -> RwLockReadGuard<'static, ()> {
    RUNTIME.gpu.launches.read()
}

/// Reports a result that means the context has died, and says whether it is one.
pub(crate) fn is_fatal(code: c_int) -> bool {
    let fatal = is_sticky(code) && keeper::get().is_some();
    if fatal && !is_dead() {
        drop(RUNTIME.gpu.launches.try_write_for(NAMING));
    }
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

/// What takes GPU memory that the script could use.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Staging,
    GpuSlots,
}

pub(crate) fn note_holding(holder: Holder, holds: bool) {
    let mut all = RUNTIME.gpu.holds_memory.lock();
    all[holder as usize] = holds;
    keeper::tell(&FromWorker::HoldsGpuMemory(all.contains(&true)));
}
