//! Lets Gloo's threads come to rest before Python shuts down.
//!
//! A thread wakes the script first and drops the call's tensors afterwards, which takes the GIL.
//! If Python has begun to shut down by then, it ends the thread, and that aborts the process.

use std::time::{Duration, Instant};

use libc::pid_t;
use parking_lot::Mutex;

use crate::sys::thread;

const TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

/// The threads that run collectives. Older torches give them no name to be found by.
static RUNNERS: Mutex<Vec<pid_t>> = Mutex::new(Vec::new());

thread_local! {
    static ENLISTED: Runner = {
        // SAFETY: takes nothing, and cannot fail. glibc has no wrapper before 2.30.
        let id = unsafe { libc::syscall(libc::SYS_gettid) } as pid_t;
        RUNNERS.lock().push(id);
        Runner(id)
    };
}

struct Runner(pid_t);

impl Drop for Runner {
    fn drop(&mut self) {
        RUNNERS.lock().retain(|&id| id != self.0);
    }
}

/// Counts this thread among Gloo's, until it ends.
pub(super) fn enlist() {
    ENLISTED.with(|_| ());
}

/// Called without the GIL. A thread that waits for another rank is at rest too.
pub fn await_rest() {
    let deadline = Instant::now() + TIMEOUT;
    // One look could miss a thread that another wakes just before it sleeps itself.
    let mut quiet_looks = 0;
    while quiet_looks < 2 && Instant::now() < deadline {
        std::thread::sleep(PAUSE);
        quiet_looks = if any_is_busy() { 0 } else { quiet_looks + 1 };
    }
}

fn any_is_busy() -> bool {
    let runners = RUNNERS.lock().clone();
    runners.into_iter().any(thread::is_busy)
}
