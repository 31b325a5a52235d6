//! SIGTERM in a job that saves its state.
//!
//! The handlers are native, so they work while a thread holds the GIL, and Python still sees the
//! default action: a handler that the script sets later simply replaces them.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::Relaxed};

use libc::{SIGTERM, c_int, c_void, siginfo_t};
use rankwatch_core::protocol::worker_message::FromWorker;

use super::keeper;
use crate::sys::signals;

static PREEMPTED: AtomicBool = AtomicBool::new(false);
static GROWING: AtomicBool = AtomicBool::new(false);
/// The number of a request to restart that the script has not seen yet, or zero.
static RESTART_WANTED: AtomicU32 = AtomicU32::new(0);
static RESTARTING: AtomicBool = AtomicBool::new(false);
static REPORTED: AtomicBool = AtomicBool::new(false);
/// No commit can come, as a fault is open or the keeper has gone.
pub(crate) static IS_FUTILE: AtomicBool = AtomicBool::new(false);
/// In a data-loader worker: the process that it serves.
static SERVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn in_worker(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    if keeper::get().is_none() || IS_FUTILE.load(Relaxed) {
        // SAFETY: both are safe in a handler. The signal strikes when this one returns.
        unsafe {
            libc::signal(SIGTERM, libc::SIG_DFL);
            libc::raise(SIGTERM);
        }
    }
    request();
}

extern "C" fn in_loader(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes valid details. As in torch's handler, the rank's signal is an
    // order.
    unsafe {
        if (*info).si_pid() == SERVED.load(Relaxed) {
            libc::_exit(0);
        }
    }
}

/// Takes SIGTERM over, unless the script handles or ignores it.
pub fn watch() {
    if signals::is_default(SIGTERM) {
        // SAFETY: the handler makes only calls that are safe there.
        unsafe { signals::handle_sigterm(in_worker) };
    }
}

/// Lets this data-loader worker outlive a SIGTERM that is meant for the whole job.
pub fn spare_loader(served: i32) {
    SERVED.store(served, Relaxed);
    // SAFETY: the handler makes only calls that are safe there.
    unsafe { signals::handle_sigterm(in_loader) };
}

pub fn request() {
    PREEMPTED.store(true, Relaxed);
}

/// The script stops at a commit as if it were preempted, but no time limit runs.
pub fn stop_to_grow() {
    GROWING.store(true, Relaxed);
}

/// `None` takes the request back.
pub fn want_restart(number: Option<u32>) {
    RESTART_WANTED.store(number.unwrap_or_default(), Relaxed);
    RESTARTING.fetch_and(number.is_some(), Relaxed);
}

pub fn take_restart_request() -> Option<u32> {
    Some(RESTART_WANTED.swap(0, Relaxed)).filter(|number| *number > 0)
}

/// Unless there is a `refusal`, the script stops at a commit, with no time limit.
pub fn answer_restart_request(number: u32, refusal: Option<String>) {
    RESTARTING.store(refusal.is_none(), Relaxed);
    if let Some(why) = refusal {
        keeper::tell(&FromWorker::RefusesRestart(number, why));
    }
}

/// Whether the script is to stop at a commit. A preemption is also passed on to the keeper, once.
pub fn poll() -> bool {
    let preempted = PREEMPTED.load(Relaxed);
    if preempted && !REPORTED.swap(true, Relaxed) {
        tracing::info!("preempted");
        keeper::tell(&FromWorker::Preempted);
    }
    preempted || GROWING.load(Relaxed) || RESTARTING.load(Relaxed)
}
