//! The thread that finds a dead context though the script never waits for its GPU.
//!
//! It is not the watchdog thread, because a CUDA call can block behind another thread's.
//!
//! It can afford to look seldom. A script that waits for the GPU, or gives it more work, meets the
//! error itself, and a failed assertion is announced by the driver.

use std::ffi::c_int;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::FromWorker;

use super::assertion;
use crate::state::gpu::{self, is_dead, is_fatal};
use crate::state::keeper;
use crate::sys::health::Health;
use crate::sys::{driver, thread};

const EVERY: Duration = Duration::from_millis(25);
/// The pace while an error is expected, and for how many rounds it is kept.
const ALERT: (Duration, u64) = (Duration::from_micros(250), 400);
/// New contexts are looked for once in this many rounds.
const DISCOVERY: u64 = 8;
/// How long others wait for the poller to answer, or to finish.
const TIMEOUT: Duration = Duration::from_millis(500);
/// How soon a thread that could not be started is tried again.
const RETRY: Duration = Duration::from_millis(200);

struct Probe {
    device: c_int,
    context: usize,
    stream: usize,
    health: Health,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Polling,
    Stopping,
    Stopped,
}

struct Rounds {
    done: u64,
    /// Somebody is waiting for a round.
    wanted: bool,
    /// An error is expected until this many rounds are done.
    alert_until: u64,
    stage: Stage,
}

struct Poller {
    running: AtomicBool,
    /// When the thread last failed to start.
    tried_at: Mutex<Option<Instant>>,
    rounds: Mutex<Rounds>,
    changed: Condvar,
}

static POLLER: Poller = Poller {
    running: AtomicBool::new(false),
    tried_at: Mutex::new(None),
    rounds: Mutex::new(Rounds { done: 0, wanted: false, alert_until: 0, stage: Stage::Polling }),
    changed: Condvar::new(),
};

/// Called whenever torch uses CUDA, so that a job on CPUs has no poller.
pub fn start() {
    if POLLER.running.load(Relaxed) || keeper::get().is_none() {
        return;
    }
    gpu::note_use();
    let Some(mut tried_at) = POLLER.tried_at.try_lock() else { return };
    if POLLER.running.load(SeqCst) || tried_at.is_some_and(|at| at.elapsed() < RETRY) {
        return;
    }
    match thread::spawn("rankwatch-cuda", run) {
        Ok(()) => POLLER.running.store(true, SeqCst),
        Err(error) if tried_at.replace(Instant::now()).is_none() => {
            thread::warn_of_failed_spawn("look for CUDA errors yet", &error);
        }
        Err(_) => {}
    }
}

/// Looks at the contexts now, and says whether one is dead.
pub fn check() -> bool {
    if POLLER.running.load(SeqCst) && !is_dead() && keeper::get().is_some() {
        let mut rounds = POLLER.rounds.lock();
        // A round that is under way may have looked too early.
        let enough = rounds.done + 2;
        POLLER.changed.wait_while_for(
            &mut rounds,
            |rounds| {
                rounds.wanted = true;
                POLLER.changed.notify_all();
                rounds.done < enough && rounds.stage != Stage::Stopped && !is_dead()
            },
            TIMEOUT,
        );
    }
    is_dead()
}

/// A context is about to die. This does not wait, so the driver's own threads may call it.
fn expect_error() {
    let mut rounds = POLLER.rounds.lock();
    (rounds.wanted, rounds.alert_until) = (true, rounds.done + ALERT.1);
    POLLER.changed.notify_all();
}

pub fn stop() {
    let mut rounds = POLLER.rounds.lock();
    let running = POLLER.running.load(SeqCst);
    rounds.stage = rounds.stage.max(Stage::Stopping);
    POLLER.changed.notify_all();
    POLLER.changed.wait_while_for(
        &mut rounds,
        |rounds| running && rounds.stage != Stage::Stopped,
        TIMEOUT * 2,
    );
}

/// The keeper has the GPU checked after a fault, when this process has gone.
fn announce(device: c_int) {
    if let Some(uuid) = driver::uuid(device) {
        keeper::tell(&FromWorker::UsesGpu(uuid));
    }
}

fn discover(probes: &mut Vec<Probe>) -> Option<c_int> {
    for device in driver::active_devices() {
        if probes.iter().all(|probe| probe.device != device) {
            match driver::open_probe(device) {
                Ok((context, stream)) => {
                    announce(device);
                    probes.push(Probe { device, context, stream, health: Health::watch(device) });
                }
                Err(code) if is_fatal(code) => {
                    announce(device);
                    return Some(device);
                }
                Err(code) => tracing::trace!(device, code, "cannot open a probe on a GPU"),
            }
        }
    }
    None
}

fn run() {
    assertion::listen(expect_error);
    let (mut probes, mut discovers) = (Vec::<Probe>::new(), true);
    loop {
        let dead_at_start = discovers.then(|| discover(&mut probes)).flatten();
        let dead =
            probes.iter().position(|probe| is_fatal(driver::query(probe.context, probe.stream)));
        let health =
            dead.map(|index| probes.swap_remove(index).health).or(dead_at_start.map(Health::watch));
        if let Some(health) = health {
            POLLER.changed.notify_all();
            keeper::tell(&FromWorker::GpuFindings(health.findings()));
            break;
        }
        let mut rounds = POLLER.rounds.lock();
        rounds.done += 1;
        POLLER.changed.notify_all();
        if !rounds.wanted && rounds.stage == Stage::Polling {
            let pause = if rounds.done < rounds.alert_until { ALERT.0 } else { EVERY };
            POLLER.changed.wait_for(&mut rounds, pause);
        }
        // An error that a hook has seen gets one more round, to find its GPU.
        if rounds.stage == Stage::Stopping && (discovers || !is_dead()) {
            break;
        }
        discovers = std::mem::take(&mut rounds.wanted)
            || probes.is_empty()
            || is_dead()
            || rounds.done.is_multiple_of(DISCOVERY);
    }
    POLLER.rounds.lock().stage = Stage::Stopped;
    POLLER.changed.notify_all();
}
