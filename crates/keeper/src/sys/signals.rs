//! Sends a signal, takes a pending one, or ends this process by one.

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, raise};
use nix::unistd::Pid;
use rankwatch_core::types::cause::{Exit, is_stop_signal};

use crate::sys::or_log::OrLog;

/// Real-time signals too, which `nix` has no names for.
pub fn send(pid: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.as_raw(), signal) };
}

/// Consumes a blocked signal, and says whether it was pending. `nix` lacks `sigtimedwait`.
pub fn take_pending(signal: i32) -> bool {
    let mut set = *SigSet::empty().as_ref();
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the set and the time are valid, and no details are asked for.
    let mut take = || unsafe {
        libc::sigaddset(&mut set, signal);
        libc::sigtimedwait(&set, std::ptr::null_mut(), &at_once) == signal
    };
    // Real-time signals queue up.
    std::iter::from_fn(|| take().then_some(())).count() > 0
}

/// For a wait before there is a worker to pass the signal on to.
pub fn exit_if_told_to_stop() {
    if let Some(signal) = (1..32).find(|signal| is_stop_signal(*signal) && take_pending(*signal)) {
        exit_like(Exit::Signal(signal));
    }
}

pub fn take_default_action(signal: Signal) {
    let only = SigSet::from(signal);
    raise(signal).or_log("raise a signal");
    only.thread_unblock().or_log("unblock a signal");
    only.thread_block().or_log("block a signal again");
}

/// Ends this process in the way that the worker ended.
pub fn exit_like(exit: Exit) -> ! {
    let status = match exit {
        Exit::Status(status) => status,
        Exit::Signal(number) => {
            if let Ok(signal) = Signal::try_from(number) {
                // The worker's core file is the one that is wanted.
                setrlimit(Resource::RLIMIT_CORE, 0, 0).or_log("turn off core files");
                nix::sys::prctl::set_dumpable(false).or_log("turn off core dumps");
                // SAFETY: the default action runs no handler.
                unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }
                    .or_log("restore a signal's default action");
                take_default_action(signal);
            }
            128 + number
        }
    };
    std::process::exit(status)
}
