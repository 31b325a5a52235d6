//! Notices a dead CUDA context, and keeps torch from aborting the process over it.

mod assertion;
pub mod conveyor;
pub(crate) mod driver;
mod health;
mod poller;
mod runtime;
mod xids;

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};

use rankwatch_core::cause::Cause;

pub use poller::{check, is_in_use};
pub(crate) use runtime::{forgive, hooks};

use crate::{Errand, fault, keeper};

/// The errors after which every call in the context fails. The runtime and the driver number
/// them alike.
const STICKY: [c_int; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

static DEAD: AtomicBool = AtomicBool::new(false);
static BLIND: AtomicBool = AtomicBool::new(false);

pub fn is_dead() -> bool {
    DEAD.load(SeqCst)
}

/// Whether the GPU cannot write to the ring, so that nothing is known of NCCL's progress.
pub fn is_blind() -> bool {
    BLIND.load(Relaxed)
}

/// Reports a result that means the context has died, and says whether it is one.
fn is_fatal(code: c_int) -> bool {
    let fatal = code != 0 && STICKY.contains(&code) && keeper::get().is_some();
    if fatal && !DEAD.swap(true, SeqCst) {
        fault::report(Cause::CudaError(driver::describe(code)));
    }
    fatal
}

/// Has the GPU write `value` to an address in the ring when the stream gets there. False if that
/// cannot be done although the context lives.
pub(crate) fn mark(stream: usize, address: usize, value: u32) -> bool {
    static OFFSET: OnceLock<Result<usize, c_int>> = OnceLock::new();
    let Some(keeper) = keeper::get() else { return false };
    let (start, length) = keeper.ring.region();
    let offset =
        OFFSET.get_or_init(|| driver::share(start, length).map(|it| it.wrapping_sub(start)));
    let code = match offset {
        Ok(offset) => driver::write_value(stream, address.wrapping_add(*offset), value),
        Err(code) => *code,
    };
    let marked = code == 0 || is_fatal(code);
    if !marked && !BLIND.swap(true, Relaxed) {
        keeper.python.post(Errand::Timeouts);
    }
    marked
}

pub(crate) fn wind_down() {
    conveyor::stop();
    poller::stop();
}
