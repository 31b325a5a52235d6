//! The thread that takes the GIL on the watchdog's behalf.

use std::collections::VecDeque;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::ffi;
use pyo3::prelude::*;
use rankwatch_core::worker_message::INTERRUPT_SIGNAL;
use rankwatch_tap::{Errand, Interpreter, fault, keeper, threads};

const LAST_ERRANDS: Duration = Duration::from_secs(2);
const LAST_CALLBACKS: Duration = Duration::from_secs(30);

struct Queue {
    errands: VecDeque<Errand>,
    busy: bool,
    /// How many threads are running callbacks.
    callbacks: i32,
    /// Python is shutting down, and would hang a thread that asks for the GIL.
    closed: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { errands: VecDeque::new(), busy: false, callbacks: 0, closed: false });
static CHANGED: Condvar = Condvar::new();
/// The module `rankwatch._errands`.
static ERRANDS: OnceLock<Py<PyAny>> = OnceLock::new();

pub struct Courier;

impl Interpreter for Courier {
    fn interrupt_main(&self) {
        // Python takes its signal handlers away once the queue is closed.
        let queue = QUEUE.lock();
        if !queue.closed {
            // SAFETY: made to be called from anywhere, with no GIL.
            unsafe { ffi::PyErr_SetInterruptEx(INTERRUPT_SIGNAL) };
            threads::signal_main(INTERRUPT_SIGNAL);
        }
    }

    fn knows_this_thread(&self) -> bool {
        // SAFETY: reads a thread-local value, with no GIL.
        !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null()
    }

    fn post(&self, errand: Errand) {
        let mut queue = QUEUE.lock();
        if !queue.closed && !queue.errands.contains(&errand) {
            queue.errands.push_back(errand);
            CHANGED.notify_all();
        }
    }
}

pub fn errands(py: Python<'_>) -> Option<&Bound<'_, PyAny>> {
    ERRANDS.get().map(|module| module.bind(py))
}

pub fn start(errands: Py<PyAny>) -> io::Result<()> {
    let _ = ERRANDS.set(errands);
    threads::spawn("rankwatch-py", || {
        loop {
            let mut queue = QUEUE.lock();
            queue.busy = false;
            CHANGED.notify_all();
            CHANGED.wait_while(&mut queue, |queue| queue.errands.is_empty());
            let errand = queue.errands.pop_front();
            queue.busy = true;
            drop(queue);
            match errand {
                Some(Errand::Callbacks) => run_callbacks(),
                Some(errand) => run(errand),
                None => {}
            }
        }
    })
}

/// On a thread of their own, since they may take as long as they like.
fn run_callbacks() {
    let count = |change: i32| {
        QUEUE.lock().callbacks += change;
        CHANGED.notify_all();
    };
    count(1);
    let spawned = threads::spawn("rankwatch-hooks", move || {
        run(Errand::Callbacks);
        count(-1);
    });
    if spawned.is_err() {
        count(-1);
    }
}

fn run(errand: Errand) {
    Python::try_attach(|py| run_attached(py, errand));
}

fn run_attached(py: Python<'_>, errand: Errand) {
    let Some(module) = errands(py) else { return };
    let outcome = match errand {
        Errand::Deliver => module.call_method0("deliver"),
        Errand::Look => module.call_method0("look"),
        Errand::Callbacks => module.call_method0("run_callbacks"),
        Errand::Timeouts => module.call_method0("apply_timeouts"),
    };
    if errand == Errand::Deliver {
        fault::finish_round();
    }
    if let Err(error) = outcome {
        error.write_unraisable(py, Some(module));
    }
}

/// Finishes the errands that are waiting, and takes no more. Called without the GIL.
pub fn close() {
    // Where the keeper is ending the job, its grace is the limit for callbacks.
    let has_grace = keeper::policy().intervenes() && fault::is_open();
    let mut queue = QUEUE.lock();
    queue.closed = true;
    CHANGED.wait_while_for(
        &mut queue,
        |queue| queue.busy || !queue.errands.is_empty(),
        LAST_ERRANDS,
    );
    let limit = if has_grace { Duration::MAX } else { LAST_CALLBACKS };
    CHANGED.wait_while_for(&mut queue, |queue| queue.callbacks > 0, limit);
}
