//! Lets Gloo's threads come to rest before Python shuts down.
//!
//! A thread wakes the script first and drops the call's tensors afterwards, which takes the GIL.
//! If Python has begun to shut down by then, it ends the thread, and that aborts the process.

use std::fs;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(1);

/// Called without the GIL. A thread that waits for another rank is at rest too.
pub fn await_rest() {
    let deadline = Instant::now() + PATIENCE;
    // One look could miss a thread that another wakes just before it sleeps itself.
    let mut quiet_looks = 0;
    while quiet_looks < 2 && Instant::now() < deadline {
        std::thread::sleep(PAUSE);
        quiet_looks = if any_is_busy() { 0 } else { quiet_looks + 1 };
    }
}

fn any_is_busy() -> bool {
    fs::read_dir("/proc/self/task").into_iter().flatten().flatten().any(|thread| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(id_and_name, fields)| {
            id_and_name.contains("(pt_gloo") && fields.starts_with(['R', 'D'])
        })
    })
}
