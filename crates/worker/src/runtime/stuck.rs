//! Notices that a script will never hear of a fault, because it waits for a GPU that no abort
//! frees.
//!
//! NCCL's abort flag does not reach all of its work, nor does anything reach a kernel of the
//! script's. If every rank is in such work, no worker exits, and the job would stay as it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::protocol::worker_message::FromWorker;

use crate::state::fault;
use crate::state::gpu::{is_dead, is_in_use};
use crate::state::keeper::{self, Connection};
use crate::sys::{driver, thread};

/// How long the script is held before the GPU is looked at.
const SUSPICION: Duration = Duration::from_secs(1);
/// How long it is held, with the GPU never idle, before this rank gives up.
const TIMEOUT: Duration = Duration::from_secs(10);

struct Watch {
    since: Instant,
    /// Raised by a thread that waits for the GPU.
    idle: Option<Arc<AtomicBool>>,
    told: bool,
}

static WATCH: Mutex<Option<Watch>> = Mutex::new(None);

/// Called by the watchdog at each of its rounds.
pub(crate) fn poll(keeper: &Connection) {
    let mut watch = WATCH.lock();
    let held = is_in_use()
        && fault::is_open()
        && keeper::policy().raises()
        && !is_dead()
        && (keeper.ring.gpu_wait().is_some() || !fault::owed().is_empty());
    watch.take_if(|watch| !held || watch.idle.as_ref().is_some_and(|idle| idle.load(SeqCst)));
    if !held {
        return;
    }
    let watch = watch.get_or_insert(Watch { since: Instant::now(), idle: None, told: false });
    if watch.since.elapsed() >= SUSPICION && watch.idle.is_none() {
        watch.idle = probe();
    }
    if watch.since.elapsed() >= TIMEOUT && !std::mem::replace(&mut watch.told, true) {
        keeper::tell(&FromWorker::GpuStuck);
    }
}

fn probe() -> Option<Arc<AtomicBool>> {
    let idle = Arc::new(AtomicBool::new(false));
    let seen_idle = idle.clone();
    let await_idle = move || {
        for context in driver::active_devices().into_iter().flat_map(driver::primary_context) {
            driver::adopt_context(context);
            driver::synchronize();
        }
        seen_idle.store(true, SeqCst);
    };
    thread::spawn("rankwatch-idle", await_idle).ok().map(|()| idle)
}
