//! SIGTERM in a job that saves its state.
//!
//! The handlers are native, so they work while a thread holds the GIL, and Python still sees the
//! default action: a handler that the script sets later simply replaces them.

pub mod state_dir;

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use libc::{SIGTERM, c_int, c_void, siginfo_t};
use rankwatch_core::protocol::worker_message::FromWorker;

use crate::keeper;

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

static PREEMPTED: AtomicBool = AtomicBool::new(false);
static REPORTED: AtomicBool = AtomicBool::new(false);
/// No commit can come, as a fault is open or the keeper has gone.
pub(crate) static IS_FUTILE: AtomicBool = AtomicBool::new(false);
/// In a data-loader worker: the process that it serves.
static SERVED: AtomicI32 = AtomicI32::new(0);

fn current_handler() -> usize {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the action.
    unsafe {
        libc::sigaction(SIGTERM, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    }
}

fn set_handler(handler: Handler) {
    // SAFETY: all zeros are a valid action, and the handlers make only calls that are safe there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigaction(SIGTERM, &action, std::ptr::null_mut());
    }
}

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
    // SAFETY: the kernel passes valid details. As in torch's handler, the rank's signal is an order.
    unsafe {
        if (*info).si_pid() == SERVED.load(Relaxed) {
            libc::_exit(0);
        }
    }
}

/// Takes SIGTERM over, unless the script handles or ignores it.
pub fn watch() {
    if current_handler() == libc::SIG_DFL {
        set_handler(in_worker);
    }
}

/// Lets this data-loader worker outlive a SIGTERM that is meant for the whole job.
pub fn spare_loader(served: i32) {
    SERVED.store(served, Relaxed);
    set_handler(in_loader);
}

pub fn request() {
    PREEMPTED.store(true, Relaxed);
}

/// Whether the job is to stop. The first true answer is also passed on to the keeper.
pub fn poll() -> bool {
    let preempted = PREEMPTED.load(Relaxed);
    if preempted && !REPORTED.swap(true, Relaxed) {
        keeper::tell(&FromWorker::Preempted);
    }
    preempted
}
