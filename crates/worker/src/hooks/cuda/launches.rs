//! Waits for each kernel at its launch, so that the one which kills the context is known.
//!
//! That proves something only if nothing else ran beside it, so a launch also waits for earlier
//! ones first. A kernel may be waiting for one that this rank has yet to launch, as a posted receive
//! does. So each wait has a limit, and each that runs out halves the limit.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::types::cause::DEVICE_ASSERT;
use tracing::debug;

use crate::state::gpu::{self, is_fatal};
use crate::state::{fault, keeper};
use crate::sys::cupti::{Launch, Listener, Subscription};
use crate::sys::driver;

const FIRST_LIMIT: Duration = Duration::from_secs(10);
/// A wait sleeps between its looks once it has lasted this long.
const SPINNING: Duration = Duration::from_millis(1);

/// Is called on the thread that launched the kernel, with its mangled name unless it is a graph's.
pub type OnFailure = fn(Option<&CStr>);

struct Search {
    /// The calls, counted from the start of training, among which the bad kernel was launched.
    calls: Range<u64>,
    on_failure: OnFailure,
    limit: Duration,
    /// An event after each launch that has not been seen to end, and whether that is NCCL's.
    running: Vec<(usize, bool)>,
    /// The launches that have begun, and those that have returned.
    counts: (u64, u64),
    _subscription: Subscription,
}

static SEARCH: Mutex<Option<Search>> = Mutex::new(None);
static FIRST_CALL: AtomicU64 = AtomicU64::new(0);

/// In a launch's note, above which is its number.
const FOLLOWED: u64 = 1;
const ALONE_BUT_FOR_NCCL: u64 = 2;
const ALONE: u64 = 4;
const FLAGS: u32 = 3;

/// Says whether launches are waited for from now on.
pub fn begin(calls: Range<u64>, on_failure: OnFailure) -> bool {
    let subscribed = Subscription::new(&Listener(on_launch));
    let Ok(_subscription) =
        subscribed.inspect_err(|code| debug!(code, "cannot subscribe to CUPTI"))
    else {
        return false;
    };
    let (limit, running, counts) = (FIRST_LIMIT, Vec::new(), (0, 0));
    *SEARCH.lock() = Some(Search { calls, on_failure, limit, running, counts, _subscription });
    true
}

pub fn count_calls_from(call_id: u64) {
    FIRST_CALL.store(call_id, SeqCst);
}

pub fn end() {
    // CUPTI may wait for a callback, which may wait for the lock.
    let search = SEARCH.lock().take();
    search.iter().flat_map(|search| &search.running).for_each(|one| driver::destroy_event(one.0));
}

fn on_launch(launch: Launch) {
    if !launch.is_queued {
        *launch.note = driver::beside_captures(|| before(&launch)).unwrap_or(0);
    } else if *launch.note & FOLLOWED != 0 {
        driver::beside_captures(|| after(&launch));
    }
}

/// NCCL starts a call's network traffic only after the launch has returned.
fn is_nccls(launch: &Launch) -> bool {
    launch.kernel.is_some_and(|name| name.to_string_lossy().contains("nccl"))
}

fn before(launch: &Launch) -> Option<u64> {
    let calls = keeper::get()?.ring.head().saturating_sub(FIRST_CALL.load(SeqCst));
    let is_due = SEARCH.lock().as_ref()?.calls.contains(&calls);
    if !is_due || gpu::is_dead() || driver::is_capturing(launch.stream) {
        return None;
    }
    if !is_nccls(launch) {
        // The stream may have a copy to make, or another stream to wait for.
        follow(launch.stream, false).and_then(|()| await_running()).map_err(is_fatal).ok()?;
    }
    let mut search = SEARCH.lock();
    let Search { running, counts: (begun, returned), .. } = search.as_mut()?;
    let is_only = *begun == *returned && running.iter().all(|(_, is_nccls)| *is_nccls);
    *begun += 1;
    let company = match (is_only, running.is_empty()) {
        (true, true) => ALONE | ALONE_BUT_FOR_NCCL,
        (true, false) => ALONE_BUT_FOR_NCCL,
        (false, _) => 0,
    };
    Some(*begun << FLAGS | company | FOLLOWED)
}

fn after(launch: &Launch) {
    let held = gpu::hold_reports();
    let is_nccls = is_nccls(launch);
    let followed = follow(launch.stream, is_nccls);
    let outcome = if is_nccls { followed } else { followed.and_then(|()| await_running()) };
    let last = SEARCH.lock().as_mut().map(|search| {
        search.counts.1 += 1;
        (search.counts.0, search.on_failure)
    });
    let (Err(code), Some((begun, on_failure))) = (outcome, last) else { return };
    // NCCL's kernels have no assertions.
    let needed = if code == DEVICE_ASSERT { ALONE_BUT_FOR_NCCL } else { ALONE };
    let is_proven = *launch.note & needed != 0 && *launch.note >> FLAGS == begun;
    if is_proven && !is_nccls && gpu::is_sticky(code) {
        on_failure(launch.kernel);
    }
    drop(held);
    is_fatal(code);
}

fn follow(stream: usize, is_nccls: bool) -> Result<(), c_int> {
    let event = driver::new_plain_event()?;
    driver::record(event, stream)?;
    match SEARCH.lock().as_mut() {
        Some(search) => search.running.push((event, is_nccls)),
        None => driver::destroy_event(event),
    }
    Ok(())
}

/// Succeeds also if the wait has run out.
fn await_running() -> Result<(), c_int> {
    let since = Instant::now();
    loop {
        let mut guard = SEARCH.lock();
        let Some(search) = guard.as_mut() else { return Ok(()) };
        while let Some(&(event, _)) = search.running.last() {
            match driver::query_event(event) {
                0 => driver::destroy_event(event),
                driver::NOT_READY => break,
                code => return Err(code),
            }
            search.running.pop();
        }
        if search.running.is_empty() || fault::is_open() {
            return Ok(());
        }
        if since.elapsed() >= search.limit {
            search.limit /= 2;
            return Ok(());
        }
        drop(guard);
        if since.elapsed() > SPINNING {
            std::thread::sleep(SPINNING / 10);
        }
    }
}
