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
const PATIENCE: Duration = Duration::from_millis(500);
/// How soon a thread that could not be started is tried again.
const RETRY: Duration = Duration::from_millis(200);

struct Probe {
    device: c_int,
    context: usize,
    stream: usize,
    health: Health,
}

struct Rounds {
    done: u64,
    /// Somebody is waiting for a round.
    wanted: bool,
    /// An error is expected until this many rounds are done.
    alert_until: u64,
    stopping: bool,
    stopped: bool,
}

static RUNNING: AtomicBool = AtomicBool::new(false);
/// When the thread last failed to start.
static TRIED_AT: Mutex<Option<Instant>> = Mutex::new(None);
static ROUNDS: Mutex<Rounds> =
    Mutex::new(Rounds { done: 0, wanted: false, alert_until: 0, stopping: false, stopped: false });
static CHANGED: Condvar = Condvar::new();

/// Called whenever torch uses CUDA, so that a job on CPUs has no poller.
pub fn start() {
    if RUNNING.load(Relaxed) || keeper::get().is_none() {
        return;
    }
    gpu::note_use();
    let Some(mut tried_at) = TRIED_AT.try_lock() else { return };
    if RUNNING.load(SeqCst) || tried_at.is_some_and(|at| at.elapsed() < RETRY) {
        return;
    }
    match thread::spawn("rankwatch-cuda", run) {
        Ok(()) => RUNNING.store(true, SeqCst),
        Err(error) if tried_at.replace(Instant::now()).is_none() => {
            thread::warn_of_failed_spawn("look for CUDA errors yet", &error);
        }
        Err(_) => {}
    }
}

/// Looks at the contexts now, and says whether one is dead.
pub fn check() -> bool {
    if RUNNING.load(SeqCst) && !is_dead() && keeper::get().is_some() {
        let mut rounds = ROUNDS.lock();
        // A round that is under way may have looked too early.
        let enough = rounds.done + 2;
        CHANGED.wait_while_for(
            &mut rounds,
            |rounds| {
                rounds.wanted = true;
                CHANGED.notify_all();
                rounds.done < enough && !rounds.stopped && !is_dead()
            },
            PATIENCE,
        );
    }
    is_dead()
}

/// A context is about to die. This does not wait, so the driver's own threads may call it.
fn expect_error() {
    let mut rounds = ROUNDS.lock();
    (rounds.wanted, rounds.alert_until) = (true, rounds.done + ALERT.1);
    CHANGED.notify_all();
}

pub fn stop() {
    let mut rounds = ROUNDS.lock();
    let running = RUNNING.load(SeqCst);
    rounds.stopping = true;
    CHANGED.notify_all();
    CHANGED.wait_while_for(&mut rounds, |rounds| running && !rounds.stopped, PATIENCE * 2);
}

fn discover(probes: &mut Vec<Probe>) -> Option<c_int> {
    for device in driver::active_devices() {
        if probes.iter().all(|probe| probe.device != device) {
            match driver::open_probe(device) {
                Ok((context, stream)) => {
                    probes.push(Probe { device, context, stream, health: Health::watch(device) });
                }
                Err(code) if is_fatal(code) => return Some(device),
                Err(_) => {}
            }
        }
    }
    None
}

fn run() {
    assertion::listen(expect_error);
    let (mut probes, mut hurry) = (Vec::<Probe>::new(), true);
    loop {
        let stillborn = hurry.then(|| discover(&mut probes)).flatten();
        let dead = probes.iter().position(|it| is_fatal(driver::query(it.context, it.stream)));
        let health =
            dead.map(|index| probes.swap_remove(index).health).or(stillborn.map(Health::watch));
        if let Some(health) = health {
            CHANGED.notify_all();
            keeper::tell(&FromWorker::GpuFindings(health.findings()));
            break;
        }
        let mut rounds = ROUNDS.lock();
        rounds.done += 1;
        CHANGED.notify_all();
        if !rounds.wanted && !rounds.stopping {
            let pause = if rounds.done < rounds.alert_until { ALERT.0 } else { EVERY };
            CHANGED.wait_for(&mut rounds, pause);
        }
        // An error that a tap has seen gets one more round, to find its GPU.
        if rounds.stopping && (hurry || !is_dead()) {
            break;
        }
        hurry = std::mem::take(&mut rounds.wanted)
            || probes.is_empty()
            || is_dead()
            || rounds.done.is_multiple_of(DISCOVERY);
    }
    ROUNDS.lock().stopped = true;
    CHANGED.notify_all();
}
