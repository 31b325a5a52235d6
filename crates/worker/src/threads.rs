//! Which thread is which. A thread's identity is its `pthread_t`, as in Python.

use std::cell::Cell;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::keeper;

static MAIN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_HELPER: Cell<Option<bool>> = const { Cell::new(None) };
    static HAS_ISSUED: Cell<bool> = const { Cell::new(false) };
}

pub fn current() -> u64 {
    // SAFETY: always succeeds.
    unsafe { libc::pthread_self() }
}

pub(crate) fn adopt_main() {
    MAIN.store(current(), Relaxed);
}

/// Zero unless the main thread has the handler of the interrupt signal.
pub fn main() -> u64 {
    MAIN.load(Relaxed)
}

/// Wakes the main thread from a sleep or a lock. Without a handler, the signal would kill.
pub fn signal_main(signal: i32) {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the action, and the main thread lives as long as the process.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        if action.assume_init().sa_sigaction != libc::SIG_DFL {
            libc::pthread_kill(main(), signal);
        }
    }
}

/// Makes a signal do nothing here, while programs that this one starts get its default.
pub fn disarm(signal: i32) {
    extern "C" fn nothing(_: i32) {}
    // SAFETY: the handler is as safe as can be.
    unsafe { libc::signal(signal, nothing as *const () as usize) };
}

fn name_starts_with(prefix: &[u8]) -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(prefix)
}

/// Whether this is a thread of torch's own, on which an exception aborts the process.
pub(crate) fn is_torchs_watchdog() -> bool {
    name_starts_with(b"pt_nccl") || keeper::get().is_some_and(|it| !it.python.knows_this_thread())
}

/// Marks this thread as one that works for the script. Older torches leave Gloo's unnamed.
pub(crate) fn adopt_helper() {
    IS_HELPER.set(Some(true));
}

/// The script's thread on whose behalf this one works. Autograd runs a GPU's `backward()` on a
/// thread of its own, and Gloo runs callbacks on its threads.
pub fn issuer() -> u64 {
    let helper = IS_HELPER.get().unwrap_or_else(|| {
        let helper = name_starts_with(b"pt_autograd");
        IS_HELPER.set(Some(helper));
        helper
    });
    keeper::get().filter(|_| helper).map_or_else(current, |keeper| keeper.ring.issuer.load(Relaxed))
}

/// Whether this is that thread, or autograd's on its behalf. Gloo's callbacks keep no order.
pub(crate) fn works_for(thread: u64) -> bool {
    current() == thread || (issuer() == thread && name_starts_with(b"pt_autograd"))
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

pub(crate) fn warn_of_failed_spawn(purpose: &str, error: &io::Error) {
    let warning = format!(
        "rankwatch: warning: this rank cannot start a thread to {purpose} ({error}): \
         raise the limit on processes, or free some memory\n"
    );
    let _ = io::stderr().write_all(warning.as_bytes());
}

/// Starts a thread that takes no signals, so that they go where they would without it.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: `before` was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned.map(drop)
}
