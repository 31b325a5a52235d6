//! The open fault, and this worker's own failures.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rankwatch_core::types::cause::{Cause, Raised};
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::stack::{Frame, Stack};
use rankwatch_core::types::text::clip;
use rankwatch_worker::{GilTask, Interpreter, cuda, fault, gpu, keeper};

use crate::gil_thread::GilThread;

/// The most characters of an exception's text that travel to every rank.
const LONGEST_TEXT: usize = 8000;

static HAS_RAISED: AtomicBool = AtomicBool::new(false);

/// File, line and function, innermost last.
pub type PyStack = Vec<(String, u32, String)>;
/// Class, text and traceback.
pub type PyRaised = (String, String, PyStack);

pub fn stack(frames: PyStack) -> Stack {
    frames.into_iter().map(|(file, line, function)| Frame::new(file, line, function)).collect()
}

pub fn raised((class, text, frames): PyRaised) -> Raised {
    Raised { class, text: clip(&text, LONGEST_TEXT), stack: stack(frames) }
}

/// The latest fault's number, kind, culprits, message and report.
#[pyfunction]
fn fault_info() -> Option<(u32, String, Vec<Rank>, String, PathBuf)> {
    let folder = Path::new(OsStr::from_bytes(&keeper::get()?.worker_config.report_dir));
    let info = fault::latest()?;
    Some((
        info.number,
        info.kind,
        info.culprits.iter().collect(),
        info.headline,
        folder.join(info.report),
    ))
}

#[pyfunction]
fn fault_is_open() -> bool {
    fault::is_open()
}

/// Whether a restart waits for this worker to end.
#[pyfunction]
fn awaits_restart() -> bool {
    fault::is_open() && fault::latest().is_some_and(|info| info.awaits_restart)
}

#[pyfunction]
fn fault_is_abandoned() -> bool {
    fault::is_abandoned()
}

#[pyfunction]
fn is_tainted(py: Python<'_>, number: u32) -> bool {
    keeper::get().is_none() || py.detach(|| fault::is_tainted(number))
}

#[pyfunction]
fn owed() -> Vec<u64> {
    keeper::get().map(|_| fault::owed()).unwrap_or_default()
}

#[pyfunction]
fn serve(thread: u64) {
    fault::serve(thread);
}

#[pyfunction]
fn owe_again(thread: u64) {
    fault::owe_again(thread);
}

/// Raises an instance of `class` in another thread, before its next bytecode.
#[pyfunction]
fn raise_in(thread: u64, class: &Bound<'_, PyType>) {
    HAS_RAISED.store(true, Relaxed);
    // SAFETY: the GIL is held.
    unsafe { ffi::PyThreadState_SetAsyncExc(thread as _, class.as_ptr()) };
}

/// Undoes [`raise_in`], if the thread has not met the exception yet.
pub fn take_back(_: Python<'_>, thread: u64) {
    if HAS_RAISED.load(Relaxed) {
        // SAFETY: the GIL is held, and null stands for no exception.
        unsafe { ffi::PyThreadState_SetAsyncExc(thread as _, std::ptr::null_mut()) };
        // That raises a flag in the interpreter, which each round of delivery lowers.
        GilThread.post(GilTask::Deliver);
    }
}

#[pyfunction]
fn take_unsampled() -> bool {
    fault::take_unsampled()
}

/// With `look`, the contexts are checked now, and else as they were last seen.
#[pyfunction]
fn context_is_dead(py: Python<'_>, look: bool) -> bool {
    if look { py.detach(cuda::check) } else { gpu::is_dead() }
}

#[pyfunction]
fn fail(error: PyRaised) {
    fault::report(Cause::Exception(raised(error)));
}

#[pyfunction]
fn declare(error: PyRaised) {
    fault::report(Cause::Declared(raised(error)));
}

#[pyfunction]
fn await_echo(py: Python<'_>) {
    py.detach(fault::await_echo);
}

#[pyfunction]
fn reform() {
    rankwatch_worker::reform();
}

export!(
    functions: [
        fault_info, fault_is_open, awaits_restart, fault_is_abandoned, is_tainted, owed, serve,
        owe_again, raise_in, take_unsampled, context_is_dead, fail, declare, await_echo, reform,
    ],
    classes: [],
);
