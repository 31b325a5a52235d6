//! The latest fault as this worker knows it: which threads are owed `Fault`, and what is tainted.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::{FaultInfo, FaultNumber, FromWorker};
use rankwatch_core::types::cause::Cause;
use tracing::debug;

use super::interpreter::GilTask;
use super::keeper::{self, Connection};
use super::{RUNTIME, preemption, threads};

/// How long a cancel waits for the GIL, to arm a thread other than the main one. The thread may
/// hold the GIL while it waits for the very call that is to be cancelled.
const ARMING: Duration = Duration::from_millis(20);
/// How long this worker waits to hear its own failure back as a fault.
const ECHO: Duration = Duration::from_secs(2);
/// A rank is tainted unless the keepers prove otherwise in this time.
const PROOF: Duration = Duration::from_secs(5);

struct State {
    info: Option<FaultInfo>,
    /// `None` until the keepers have compared notes.
    tainted: Option<bool>,
    /// What they found: whether every finished call of the job is good.
    clean: Option<bool>,
    /// A default group has formed since.
    reformed: bool,
    /// No default group can form any more.
    abandoned: bool,
    /// The fault of which this worker has told its keeper.
    reported: Option<FaultNumber>,
    /// The threads in which `Fault` is still to be raised.
    owed: Vec<u64>,
    /// The threads that have had their exception, each with the fault that it was for.
    served: Vec<(u64, FaultNumber)>,
    /// The fault is known, and the cancel is not through yet.
    arming: bool,
    unsampled: bool,
    /// Counts the rounds of [`GilTask::Deliver`].
    rounds: u64,
}

pub(crate) struct Fault {
    state: Mutex<State>,
    changed: Condvar,
    /// Without callbacks, the end of a worker need not wait for the GIL.
    has_callbacks: AtomicBool,
}

impl Fault {
    pub(super) const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                info: None,
                tainted: None,
                clean: None,
                reformed: false,
                abandoned: false,
                reported: None,
                owed: Vec::new(),
                served: Vec::new(),
                arming: false,
                unsampled: false,
                rounds: 0,
            }),
            changed: Condvar::new(),
            has_callbacks: AtomicBool::new(false),
        }
    }
}

impl State {
    /// The fault that a failure belongs to if it happens now.
    fn number(&self) -> FaultNumber {
        self.info.as_ref().map_or(0, |info| info.number + u32::from(self.reformed))
    }

    fn has_heard_of(&self, number: FaultNumber) -> bool {
        self.info.as_ref().is_some_and(|info| info.number >= number)
    }
}

/// Records a new fault. It counts as being armed until [`finish_arming`].
pub(crate) fn open(info: FaultInfo) {
    let mut state = RUNTIME.fault.state.lock();
    state.served.retain(|(_, served)| *served >= info.number);
    (state.info, state.reformed, state.abandoned) = (Some(info), false, false);
    (state.tainted, state.clean, state.arming, state.unsampled) = (None, None, true, true);
}

pub(crate) fn finish_arming() {
    RUNTIME.fault.state.lock().arming = false;
    RUNTIME.fault.changed.notify_all();
}

/// No default group can form any more. Returns the fault's number.
pub(crate) fn abandon(has_gpu_calls: impl FnOnce() -> bool) -> FaultNumber {
    let mut state = RUNTIME.fault.state.lock();
    (state.abandoned, state.reformed) = (true, false);
    preemption::IS_FUTILE.store(keeper::policy().intervenes(), Relaxed);
    // Whoever waits in a new group needs a way out, though it has had its exception.
    if has_gpu_calls() {
        state.served.clear();
    }
    state.number()
}

pub(crate) fn taint() {
    RUNTIME.fault.state.lock().tainted = Some(true);
}

pub fn want_callbacks() {
    RUNTIME.fault.has_callbacks.store(true, Relaxed);
}

pub(crate) fn has_callbacks() -> bool {
    RUNTIME.fault.has_callbacks.load(Relaxed)
}

/// Waits until the callbacks, if any are due, have been posted. That is the last step of arming.
pub fn await_posting_of_callbacks(limit: Duration) {
    let is_due = |state: &mut State| state.arming && has_callbacks();
    RUNTIME.fault.changed.wait_while_for(&mut RUNTIME.fault.state.lock(), is_due, limit);
}

pub(crate) fn settle(
    keeper: &Connection,
    number: FaultNumber,
    clean: bool,
    context_is_dead: fn() -> bool,
) {
    let mut state = RUNTIME.fault.state.lock();
    if state.info.as_ref().is_none_or(|info| info.number != number) {
        return;
    }
    state.clean = Some(clean);
    if state.tainted.is_some() {
        RUNTIME.fault.changed.notify_all();
        return;
    }
    state.tainted = Some(!clean || context_is_dead());
    let interrupts = !clean && !state.reformed && keeper::policy().raises();
    drop(state);
    RUNTIME.fault.changed.notify_all();
    if interrupts {
        interrupt(keeper, number, vec![keeper.ring.issuer.load(Relaxed)]);
    }
}

pub(crate) fn interrupt(keeper: &Connection, number: FaultNumber, mut threads: Vec<u64>) {
    let mut state = RUNTIME.fault.state.lock();
    threads.retain(|thread| {
        !state.served.contains(&(*thread, number)) && !state.owed.contains(thread)
    });
    state.owed.extend(&threads);
    if threads.contains(&threads::main()) {
        keeper.python.interrupt_main();
    }
    if threads.iter().any(|thread| *thread != threads::main()) {
        let round = state.rounds;
        keeper.python.post(GilTask::Deliver);
        RUNTIME.fault.changed.wait_while_for(&mut state, |state| state.rounds == round, ARMING);
    }
}

/// How many faults this worker has recovered from.
pub(crate) fn number() -> FaultNumber {
    RUNTIME.fault.state.lock().number()
}

pub fn latest() -> Option<FaultInfo> {
    RUNTIME.fault.state.lock().info.clone()
}

/// Whether there is a fault, and this rank has formed no default group since.
pub fn is_open() -> bool {
    let state = RUNTIME.fault.state.lock();
    state.info.is_some() && !state.reformed
}

pub fn is_abandoned() -> bool {
    RUNTIME.fault.state.lock().abandoned
}

pub fn owed() -> Vec<u64> {
    RUNTIME.fault.state.lock().owed.clone()
}

/// Notes that a thread has its exception, be it `Fault` or its own error.
pub fn serve(thread: u64) {
    let mut state = RUNTIME.fault.state.lock();
    let number = state.number();
    state.owed.retain(|owed| *owed != thread);
    if !state.served.contains(&(thread, number)) {
        state.served.push((thread, number));
    }
    let heard = state.has_heard_of(number);
    drop(state);
    debug!(thread, number, "a thread has its exception");
    if heard {
        keeper::tell(&FromWorker::Delivered);
    }
}

/// The interpreter has discarded this thread's `Fault`.
pub fn owe_again(thread: u64) {
    RUNTIME.fault.state.lock().owed.push(thread);
    if let Some(keeper) = keeper::get() {
        keeper.python.post(GilTask::Deliver);
    }
}

pub fn finish_round() {
    RUNTIME.fault.state.lock().rounds += 1;
    RUNTIME.fault.changed.notify_all();
}

/// True once for each fault: the stacks must be taken before the exception unwinds them.
pub fn take_unsampled() -> bool {
    std::mem::take(&mut RUNTIME.fault.state.lock().unsampled)
}

/// Tells the keeper that this worker has failed.
pub fn report(cause: Cause) {
    let mut state = RUNTIME.fault.state.lock();
    let number = state.number();
    state.reported = Some(number);
    drop(state);
    debug!(number, "reporting this worker's own failure");
    keeper::tell(&FromWorker::Failed(number, cause));
}

/// Waits until a failure that this worker has reported has come back as a fault.
pub fn await_echo() {
    let unechoed = |state: &mut State| {
        state.arming || state.reported.is_some_and(|number| !state.has_heard_of(number))
    };
    RUNTIME.fault.changed.wait_while_for(&mut RUNTIME.fault.state.lock(), unechoed, ECHO);
}

pub(crate) fn await_until(timeout: Duration, condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() && Instant::now() < deadline {
        RUNTIME.fault.changed.wait_for(&mut RUNTIME.fault.state.lock(), Duration::from_millis(2));
    }
    condition()
}

/// Waits for the proof, if it is not in yet.
pub fn is_tainted(number: FaultNumber) -> bool {
    let mut state = RUNTIME.fault.state.lock();
    let current = |state: &State| state.info.as_ref().is_some_and(|info| info.number == number);
    RUNTIME.fault.changed.wait_while_for(
        &mut state,
        |state| current(state) && state.tainted.is_none(),
        PROOF,
    );
    !current(&state) || *state.tainted.get_or_insert(true)
}

/// Whether garbage is proven to be only in calls that never finished. Waits for that proof.
pub(crate) fn is_contained() -> bool {
    let mut state = RUNTIME.fault.state.lock();
    RUNTIME.fault.changed.wait_while_for(
        &mut state,
        |state| state.info.is_some() && state.clean.is_none(),
        PROOF,
    );
    *state.clean.get_or_insert(false) && !state.reformed
}

/// Makes [`await_until`] look again.
pub(crate) fn wake() {
    RUNTIME.fault.changed.notify_all();
}

/// A new default group has formed on this rank. True if that closes a fault.
pub(crate) fn close() -> bool {
    let mut state = RUNTIME.fault.state.lock();
    let closes = state.info.is_some() && !std::mem::replace(&mut state.reformed, true);
    if closes {
        state.owed.clear();
        preemption::IS_FUTILE.store(false, Relaxed);
    }
    closes
}
