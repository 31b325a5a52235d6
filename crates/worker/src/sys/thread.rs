//! Threads as the system knows them. A thread's identity is its `pthread_t`, as in Python.

use std::io::{self, Write};

use nix::sys::signal::{SigSet, SigmaskHow};
use procfs::FromRead;
use procfs::process::Stat;
use tracing::debug;

pub fn current() -> u64 {
    nix::sys::pthread::pthread_self()
}

pub fn name_starts_with(prefix: &[u8]) -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(prefix)
}

/// # Safety
/// The thread must not end before this returns.
pub unsafe fn is_autograds(thread: u64) -> bool {
    let mut name = [0u8; 16];
    // SAFETY: the caller's promise, and the length is the buffer's.
    unsafe { libc::pthread_getname_np(thread, name.as_mut_ptr().cast(), name.len()) };
    name.starts_with(b"pt_autograd")
}

/// Whether the thread of this process with that kernel id runs, or waits for a disk.
pub fn is_busy(id: libc::pid_t) -> bool {
    let stat = Stat::from_file(format!("/proc/self/task/{id}/stat"));
    stat.is_ok_and(|stat| matches!(stat.state, 'R' | 'D'))
}

/// Unlike `eprint!`, this does not panic if the script has closed stderr.
pub fn print_warning(text: &str) {
    if let Err(error) = io::stderr().write_all(text.as_bytes()) {
        debug!(%error, "cannot print a warning");
    }
}

pub fn warn_of_failed_spawn(purpose: &str, error: &io::Error) {
    let warning = format!(
        "rankwatch: warning: this rank cannot start a thread to {purpose} ({error}): \
         raise the limit on processes, or free some memory\n"
    );
    print_warning(&warning);
}

/// Starts a thread that takes no signals, so that they go where they would without it.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    before.thread_set_mask()?;
    spawned.map(drop).inspect_err(|error| debug!(name, %error, "cannot start a thread"))
}
