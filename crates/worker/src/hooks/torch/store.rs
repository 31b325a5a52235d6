//! Cancels a wait in the `TCPStore`, where a rank sits while a group forms or NCCL connects.
//!
//! The store's client waits in `poll`. An error from that counts as a timeout: the client takes
//! its request back and throws, and the store stays in order for whoever uses it next.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{nfds_t, pollfd};
use parking_lot::Mutex;

use crate::state::{calls, keeper};
use crate::sys::patch::Hook;
use crate::sys::thread;

const SLICE_MS: c_int = 4;

/// The threads that wait in a store for the script itself.
static WAITERS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

pub fn is_waiting(thread: u64) -> bool {
    WAITERS.lock().contains(&thread)
}

fn as_a_waiter(wait: impl FnOnce() -> c_int) -> c_int {
    // In a forked child, the lock may be held by a thread that is not there.
    if keeper::get().is_none() {
        return wait();
    }
    WAITERS.lock().push(thread::current());
    let ready = wait();
    // SAFETY: this thread's `errno`, which waiting for the lock could change.
    let errno = unsafe { &mut *libc::__errno_location() };
    let error = *errno;
    WAITERS.lock().retain(|thread| *thread != thread::current());
    *errno = error;
    ready
}

pub fn hooks() -> Vec<Hook> {
    vec![hook!("poll", |real, sockets: *mut pollfd, count: nfds_t, timeout: c_int| -> c_int {
        // SAFETY: there is one entry.
        let is_a_wait =
            || count == 1 && timeout > 0 && unsafe { (*sockets).events } == libc::POLLIN;
        let Some(active) = calls::current().filter(|_| is_a_wait()) else {
            if !is_a_wait() {
                return real(sockets, count, timeout);
            }
            return as_a_waiter(|| real(sockets, count, timeout));
        };
        let deadline = Instant::now() + Duration::from_millis(timeout as u64);
        loop {
            let ready = real(sockets, count, SLICE_MS);
            if ready > 0 || (ready == 0 && !active.owns_timeout && Instant::now() >= deadline) {
                return ready;
            }
            if active.handle.group.is_cancelled() {
                // SAFETY: this thread's `errno`.
                unsafe { *libc::__errno_location() = libc::ECANCELED };
                return -1;
            }
            if ready < 0
                && std::io::Error::last_os_error().kind() != std::io::ErrorKind::Interrupted
            {
                return ready;
            }
        }
    })]
}
