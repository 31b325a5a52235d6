//! Finds the Python line that makes a call. The backend runs without the GIL, so the line is
//! noted a moment earlier, when the script looks the method up on its process group.

use std::ffi::{c_int, c_void};
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::SiteId;
use rankwatch_core::types::stack::{Frame, is_library};
use rankwatch_worker::{calls, keeper, threads};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use crate::gil_thread;

/// How far up the stack the user's own code is looked for.
const DEEPEST: usize = 32;
/// A site has this many of the user's frames, if they are within `CALLERS` frames of the first.
const OWN_FRAMES: usize = 5;
const CALLERS: usize = 12;
/// Scripts that generate code without end get no more sites after this many.
const MOST: usize = 1 << 14;

struct Known {
    /// Each code object is kept, so that its address stays its own, with whether it is a library's.
    code: FxHashMap<usize, (Py<PyAny>, bool)>,
    sites: FxHashMap<u64, SiteId>,
}

static KNOWN: Mutex<Known> = Mutex::new(Known {
    code: FxHashMap::with_hasher(FxBuildHasher),
    sites: FxHashMap::with_hasher(FxBuildHasher),
});
static HANDLED: AtomicUsize = AtomicUsize::new(0);

/// The `id` of the exception that was being handled at the last call, or of `None`.
#[pyfunction]
fn handled_at_last_call() -> usize {
    HANDLED.load(Relaxed)
}

/// Stands in a class for a method that communicates.
#[pyclass(frozen, module = "rankwatch._native")]
pub struct Located {
    method: Py<PyAny>,
    /// False where the calls come later, from C++.
    is_site: bool,
}

#[pymethods]
impl Located {
    #[new]
    fn new(method: Py<PyAny>, is_site: bool) -> Self {
        Self { method, is_site }
    }

    fn __get__<'py>(
        &self,
        object: &Bound<'py, PyAny>,
        class: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = object.py();
        if object.is_none() {
            return Ok(self.method.bind(py).clone());
        }
        if keeper::get().is_some() {
            note_handled(py)?;
            if self.is_site {
                calls::set_site(site(py).unwrap_or_default());
            } else {
                threads::note_issue();
            }
        }
        bind(self.method.bind(py), object, class)
    }
}

/// `method.__get__(object, class)`, without the cost of looking that up and calling it.
fn bind<'py>(
    method: &Bound<'py, PyAny>,
    object: &Bound<'py, PyAny>,
    class: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, this slot is null or has that type, and it gives a new reference.
    unsafe {
        let slot = ffi::PyType_GetSlot(method.get_type_ptr(), ffi::Py_tp_descr_get);
        let Some(get) = std::mem::transmute::<*mut c_void, Option<ffi::descrgetfunc>>(slot) else {
            return Ok(method.clone());
        };
        let bound = get(method.as_ptr(), object.as_ptr(), class.as_ptr());
        Bound::from_owned_ptr_or_err(method.py(), bound)
    }
}

fn note_handled(py: Python<'_>) -> PyResult<()> {
    let mut parts = [std::ptr::null_mut(); 3];
    let [class, value, traceback] = &mut parts;
    // SAFETY: the GIL is held, and the three new references are released.
    let handled = unsafe {
        ffi::PyErr_GetExcInfo(class, value, traceback);
        let handled = *value as usize;
        parts.into_iter().for_each(|part| drop(Bound::from_owned_ptr_or_opt(py, part)));
        handled
    };
    if HANDLED.swap(handled, Relaxed) != handled
        && let Some(gil_tasks) = gil_thread::gil_tasks(py)
        && let Err(error) = gil_tasks.call_method0("tell_in_flight")
    {
        // A signal handler may have raised it, and the call must not go on as if it had not.
        return Err(error);
    }
    Ok(())
}

/// CPython's own functions, which are faster than a frame's attributes. They are outside the
/// stable ABI, and Python 3.10 lacks the second.
#[repr(C)]
struct FrameFunctions {
    caller: unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject,
    offset: unsafe extern "C" fn(*mut ffi::PyObject) -> c_int,
}

static FRAME_FUNCTIONS: LazyLock<Option<FrameFunctions>> = LazyLock::new(|| {
    let [caller, offset] = [c"PyFrame_GetBack", c"PyFrame_GetLasti"].map(rankwatch_worker::symbol);
    // SAFETY: these are their signatures in every Python that has them.
    Some(unsafe { std::mem::transmute::<[usize; 2], FrameFunctions>([caller?, offset?]) })
});

fn caller_of<'py>(frame: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let py = frame.py();
    match &*FRAME_FUNCTIONS {
        // SAFETY: the GIL is held, and the result is null or a new reference.
        Some(fast) => unsafe { Bound::from_owned_ptr_or_opt(py, (fast.caller)(frame.as_ptr())) },
        None => frame.getattr(intern!(py, "f_back")).ok().filter(|caller| !caller.is_none()),
    }
}

fn offset_in(frame: &Bound<'_, PyAny>) -> Option<c_int> {
    match &*FRAME_FUNCTIONS {
        // SAFETY: the GIL is held, and this is a frame.
        Some(fast) => Some(unsafe { (fast.offset)(frame.as_ptr()) }),
        None => frame.getattr(intern!(frame.py(), "f_lasti")).ok()?.extract().ok(),
    }
}

/// Visits the frames and their code, from the innermost through the first few of the user's own.
fn walk<'py>(
    py: Python<'py>,
    known: &mut Known,
    mut visit: impl FnMut(&Bound<'py, PyAny>, &Bound<'py, PyAny>) -> Option<()>,
) -> Option<()> {
    // SAFETY: the GIL is held, and the frame is borrowed.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }?;
    let (mut own, mut left) = (0, DEEPEST);
    loop {
        // SAFETY: it is a frame, and its code is a new reference.
        let code = unsafe {
            Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast())
        };
        visit(&frame, &code)?;
        let (_, library) = known.code.entry(code.as_ptr() as usize).or_insert_with(|| {
            let file = code.getattr(intern!(py, "co_filename")).map(|file| file.to_string());
            (code.clone().unbind(), file.is_ok_and(|file| is_library(&file)))
        });
        own += usize::from(!*library);
        left = if own == 1 && !*library { CALLERS } else { left - 1 };
        match (own < OWN_FRAMES && left > 0).then(|| caller_of(&frame)).flatten() {
            Some(caller) => frame = caller,
            None => return Some(()),
        }
    }
}

fn site(py: Python<'_>) -> Option<SiteId> {
    // A collection of garbage in here could run a finalizer that communicates.
    let mut known = KNOWN.try_lock().filter(|known| known.code.len() < MOST)?;
    let mut hasher = FxHasher::default();
    walk(py, &mut known, |frame, code| {
        (code.as_ptr() as usize, offset_in(frame)?).hash(&mut hasher);
        Some(())
    })?;
    let key = hasher.finish();
    if known.sites.contains_key(&key) || known.sites.len() >= MOST {
        return known.sites.get(&key).copied();
    }
    let mut stack = Vec::new();
    walk(py, &mut known, |frame, code| {
        let text = |name| code.getattr(name).ok().map(|value| value.to_string());
        let line = frame.getattr("f_lineno").ok()?.extract().unwrap_or(0);
        stack.insert(0, Frame::new(text("co_filename")?, line, text("co_name")?));
        Some(())
    })?;
    let id = known.sites.len() as SiteId + 1;
    known.sites.insert(key, id);
    keeper::tell(&FromWorker::Site(id, stack));
    Some(id)
}

export!(functions: [handled_at_last_call], classes: [Located]);
