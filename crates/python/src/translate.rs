//! Raises `Fault` in place of a backend's error, at the moment that C++ hands it to Python.
//!
//! Later would be too late: `except Fault` would already have been passed over.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use rankwatch_worker::errors::{self, Outcome};
use rankwatch_worker::{fault, hook, keeper, threads};

use crate::{faults, gil_thread};

thread_local! {
    static TRANSLATING: Cell<bool> = const { Cell::new(false) };
}

pub fn attach() {
    rankwatch_worker::rebind_in_cpp_modules(&[
        hook!("PyErr_SetString", |real, class: *mut PyObject, text: *const c_char| -> () {
            // SAFETY: the caller passes a C string.
            let read = |_| Some(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned());
            // SAFETY: whoever sets an error holds the GIL, and passes a class.
            if !unsafe { replace(class, read) } {
                real(class, text);
            }
        }),
        hook!("PyErr_SetObject", |real, class: *mut PyObject, value: *mut PyObject| -> () {
            let text = |py| {
                // SAFETY: the caller passes an object or null.
                Some(unsafe { Bound::from_borrowed_ptr_or_opt(py, value) }?.str().ok()?.to_string())
            };
            // SAFETY: whoever sets an error holds the GIL, and passes a class.
            if !unsafe { replace(class, text) } {
                real(class, value);
            }
        }),
    ]);
}

/// Says whether another exception has been set instead.
///
/// # Safety
/// The GIL must be held, and `class` must be an exception class.
unsafe fn replace<'py>(
    class: *mut PyObject,
    text: impl FnOnce(Python<'py>) -> Option<String>,
) -> bool {
    if !errors::may_concern_us() || keeper::get().is_none() || TRANSLATING.get() {
        return false;
    }
    // SAFETY: the caller's promise.
    let (py, is_runtime_error) = unsafe {
        let py = Python::assume_attached();
        let runtime_error = py.get_type::<PyRuntimeError>();
        (
            py,
            ffi::PyErr_Occurred().is_null()
                && ffi::PyErr_GivenExceptionMatches(class, runtime_error.as_ptr()) != 0,
        )
    };
    let Some(text) = is_runtime_error.then(|| text(py)).flatten() else { return false };
    TRANSLATING.set(true);
    let replacement =
        Python::try_attach(|py| replacement(py, &text).map(|error| error.restore(py)));
    TRANSLATING.set(false);
    replacement.flatten().is_some()
}

fn replacement(py: Python<'_>, text: &str) -> Option<PyErr> {
    let outcome = py.detach(|| match errors::classify(text) {
        Outcome::Hold if errors::hold(text) => Outcome::Fault,
        Outcome::Hold => Outcome::Unchanged,
        outcome => outcome,
    });
    if outcome == Outcome::Unchanged {
        return None;
    }
    tracing::debug!(?outcome, %text, "a backend's error belongs to a fault");
    // This is the thread's one exception, so no other may follow it into the handler.
    fault::serve(threads::issuer());
    faults::take_back(py, threads::issuer());
    if outcome == Outcome::OwnError {
        // The report shows the line at which the error surfaced.
        if let Err(error) = gil_thread::gil_tasks(py)?.call_method0("look") {
            tracing::debug!(%error, "cannot sample the stack of a CUDA error");
        }
        return None;
    }
    // Ctrl-C came first, if it is pending.
    let fault = py.check_signals().and_then(|()| {
        gil_thread::gil_tasks(py).map(|module| module.call_method0("new_fault")).transpose()
    });
    fault.map_or_else(Some, |fault| fault.map(PyErr::from_value))
}
