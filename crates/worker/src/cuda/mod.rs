//! Notices a dead CUDA context, and keeps torch from aborting the process over it.

mod assertion;
mod busy;
pub mod copy_thread;
pub(crate) mod driver;
pub(crate) mod events;
mod health;
mod marks;
mod poller;
mod runtime;
pub(crate) mod stuck;
mod xids;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rankwatch_core::types::cause::Cause;

pub use busy::is_busy;
pub use marks::is_blind;
pub(crate) use marks::{mark_end, mark_start};
pub use poller::{check, is_in_use};
pub(crate) use runtime::{forgive, hooks};

use crate::{fault, keeper};

/// The errors after which every call in the context fails. The runtime and the driver number
/// them alike.
const STICKY: [c_int; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

static DEAD: AtomicBool = AtomicBool::new(false);

pub fn is_dead() -> bool {
    DEAD.load(SeqCst)
}

/// Reports a result that means the context has died, and says whether it is one.
fn is_fatal(code: c_int) -> bool {
    let fatal = code != 0 && STICKY.contains(&code) && keeper::get().is_some();
    if fatal && !DEAD.swap(true, SeqCst) {
        fault::report(Cause::CudaError(driver::describe(code)));
    }
    fatal
}

pub(crate) fn wind_down() {
    copy_thread::stop();
    events::stop();
    poller::stop();
}
