//! What this process does on a signal. `nix` has no names for real-time signals, and cannot read an
//! action without setting one, so those calls go to the C library.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use tracing::warn;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

pub fn is_default(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the action.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_DFL
    }
}

/// # Safety
/// `handler` must make only calls that are safe in a signal handler.
pub unsafe fn handle_sigterm(handler: Handler) {
    let action =
        SigAction::new(SigHandler::SigAction(handler), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the caller's promise.
    if let Err(error) = unsafe { sigaction(Signal::SIGTERM, &action) } {
        warn!(%error, "cannot handle SIGTERM");
    }
}

/// Makes a signal do nothing here, while programs that this one starts get its default.
pub fn disarm(signal: c_int) {
    extern "C" fn nothing(_: c_int) {}
    // SAFETY: the handler is as safe as can be.
    unsafe { libc::signal(signal, nothing as *const () as usize) };
}
