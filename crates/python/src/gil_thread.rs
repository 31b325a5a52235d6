//! The thread that takes the GIL on the watchdog's behalf.

use std::collections::VecDeque;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::ffi;
use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::INTERRUPT_SIGNAL;
use rankwatch_worker::{GilTask, Interpreter, fault, keeper, spawn, threads};

const LAST_GIL_TASKS: Duration = Duration::from_secs(2);
const LAST_CALLBACKS: Duration = Duration::from_secs(30);

struct Queue {
    gil_tasks: VecDeque<GilTask>,
    busy: bool,
    /// How many rounds of callbacks are waiting or running.
    callbacks: i32,
    /// Python is shutting down, and would hang a thread that asks for the GIL.
    closed: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The module `rankwatch._runtime.gil_tasks`.
    module: OnceLock<Py<PyAny>>,
}

static SHARED: Shared = Shared {
    queue: Mutex::new(Queue {
        gil_tasks: VecDeque::new(),
        busy: false,
        callbacks: 0,
        closed: false,
    }),
    changed: Condvar::new(),
    module: OnceLock::new(),
};

pub struct GilThread;

impl Interpreter for GilThread {
    fn interrupt_main(&self) {
        // Python takes its signal handlers away once the queue is closed.
        let queue = SHARED.queue.lock();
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

    fn post(&self, gil_task: GilTask) {
        let mut queue = SHARED.queue.lock();
        if !queue.closed && !queue.gil_tasks.contains(&gil_task) {
            queue.callbacks += i32::from(gil_task == GilTask::Callbacks);
            queue.gil_tasks.push_back(gil_task);
            SHARED.changed.notify_all();
        }
    }
}

pub fn gil_tasks(py: Python<'_>) -> Option<&Bound<'_, PyAny>> {
    SHARED.module.get().map(|module| module.bind(py))
}

pub fn start(gil_tasks: Py<PyAny>) -> io::Result<()> {
    SHARED.module.get_or_init(|| gil_tasks);
    spawn("rankwatch-py", || {
        loop {
            let mut queue = SHARED.queue.lock();
            queue.busy = false;
            SHARED.changed.notify_all();
            SHARED.changed.wait_while(&mut queue, |queue| queue.gil_tasks.is_empty());
            let gil_task = queue.gil_tasks.pop_front();
            queue.busy = true;
            drop(queue);
            match gil_task {
                Some(GilTask::Callbacks) => run_callbacks(),
                Some(gil_task) => run(gil_task),
                None => {}
            }
        }
    })
}

/// On a thread of their own, since they may take as long as they like.
fn run_callbacks() {
    let finish = || {
        SHARED.queue.lock().callbacks -= 1;
        SHARED.changed.notify_all();
    };
    let spawned = spawn("rankwatch-hooks", move || {
        run(GilTask::Callbacks);
        finish();
    });
    if spawned.is_err() {
        finish();
    }
}

fn run(gil_task: GilTask) {
    Python::try_attach(|py| run_attached(py, gil_task));
}

fn run_attached(py: Python<'_>, gil_task: GilTask) {
    let Some(module) = gil_tasks(py) else { return };
    let outcome = match gil_task {
        GilTask::Deliver => module.call_method0("deliver"),
        GilTask::Look => module.call_method0("look"),
        GilTask::Profile => module.call_method0("profile"),
        GilTask::Callbacks => module.call_method0("run_callbacks"),
        GilTask::Timeouts => module.call_method0("apply_timeouts"),
        GilTask::Endpoints => module.call_method0("read_endpoints"),
    };
    if gil_task == GilTask::Deliver {
        fault::finish_round();
    }
    if let Err(error) = outcome {
        error.write_unraisable(py, Some(module));
    }
}

/// Finishes the GIL tasks that are waiting, and takes no more. Called without the GIL.
pub fn close() {
    // Where the keeper is ending the job, its grace is the limit for callbacks.
    let has_grace = keeper::policy().intervenes() && fault::is_open();
    fault::await_posting_of_callbacks(LAST_CALLBACKS);
    let mut queue = SHARED.queue.lock();
    queue.closed = true;
    SHARED.changed.wait_while_for(
        &mut queue,
        |queue| queue.busy || !queue.gil_tasks.is_empty(),
        LAST_GIL_TASKS,
    );
    let limit = if has_grace { Duration::MAX } else { LAST_CALLBACKS };
    SHARED.changed.wait_while_for(&mut queue, |queue| queue.callbacks > 0, limit);
}
