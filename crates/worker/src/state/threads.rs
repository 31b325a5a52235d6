//! Which thread is which. A thread's identity is its `pthread_t`, as in Python.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{RUNTIME, keeper};
use crate::sys::{signals, thread};

pub(crate) struct Threads {
    main: AtomicU64,
}

impl Threads {
    pub(super) const fn new() -> Self {
        Self { main: AtomicU64::new(0) }
    }
}

thread_local! {
    static IS_HELPER: Cell<Option<bool>> = const { Cell::new(None) };
    static HAS_ISSUED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn adopt_main() {
    RUNTIME.threads.main.store(thread::current(), Relaxed);
}

/// Zero unless the main thread has the handler of the interrupt signal.
pub fn main() -> u64 {
    RUNTIME.threads.main.load(Relaxed)
}

/// Whether this is a thread of torch's own, on which an exception aborts the process.
pub(crate) fn is_torchs_watchdog() -> bool {
    thread::name_starts_with(b"pt_nccl")
        || keeper::get().is_some_and(|keeper| !keeper.python.knows_this_thread())
}

/// Marks this thread as one that works for the script. Older torches leave Gloo's unnamed.
pub(crate) fn adopt_helper() {
    IS_HELPER.set(Some(true));
}

/// The script's thread on whose behalf this one works. Autograd runs a GPU's `backward()` on a
/// thread of its own, and Gloo runs callbacks on its threads.
pub fn issuer() -> u64 {
    let helper = IS_HELPER.get().unwrap_or_else(|| {
        let helper = thread::name_starts_with(b"pt_autograd");
        IS_HELPER.set(Some(helper));
        helper
    });
    keeper::get()
        .filter(|_| helper)
        .map_or_else(thread::current, |keeper| keeper.ring.issuer.load(Relaxed))
}

/// Whether this is that thread, or autograd's on its behalf. Gloo's callbacks keep no order.
pub(crate) fn works_for(thread: u64) -> bool {
    thread::current() == thread || (issuer() == thread && thread::name_starts_with(b"pt_autograd"))
}

/// Notes that this thread is making a call, and returns the issuer behind it.
pub fn note_issue() -> u64 {
    let issuer = issuer();
    HAS_ISSUED.set(true);
    if let Some(keeper) = keeper::get() {
        keeper.ring.issuer.store(issuer, Relaxed);
    }
    issuer
}

pub fn has_issued() -> bool {
    HAS_ISSUED.get()
}

/// Wakes the main thread from a sleep or a lock. Without a handler, the signal would kill.
pub fn signal_main(signal: i32) {
    if !signals::is_default(signal) {
        // SAFETY: the main thread lives as long as the process.
        unsafe { libc::pthread_kill(main(), signal) };
    }
}
