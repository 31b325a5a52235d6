//! Keeps the text of a kernel's failed assertion, which the driver only prints.
//!
//! The driver's own reference to `stderr` is pointed at a stream that copies what passes.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};

use parking_lot::Mutex;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::text::clip;

use crate::state::keeper;
use crate::sys::elf;

const LONGEST: usize = 2000;

#[repr(C)]
struct Functions {
    read: usize,
    write: extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    static mut stderr: *mut libc::FILE;
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        functions: Functions,
    ) -> *mut libc::FILE;
}

struct Listener {
    copying: AtomicPtr<libc::FILE>,
    on_failure: OnceLock<fn()>,
    line: Mutex<Vec<u8>>,
    /// Each thread of the kernel fails the assertion, and one line is enough.
    found: AtomicBool,
}

static LISTENER: Listener = Listener {
    copying: AtomicPtr::new(std::ptr::null_mut()),
    on_failure: OnceLock::new(),
    line: Mutex::new(Vec::new()),
    found: AtomicBool::new(false),
};

extern "C" fn write(_: *mut c_void, bytes: *const c_char, length: usize) -> isize {
    // SAFETY: the C library passes `length` bytes, and its `stderr` is always open.
    let (written, bytes) = unsafe {
        (
            libc::fwrite(bytes.cast(), 1, length, stderr),
            std::slice::from_raw_parts(bytes.cast::<u8>(), length),
        )
    };
    if !LISTENER.found.load(SeqCst) && keeper::get().is_some() {
        let mut line = LISTENER.line.lock();
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if line.ends_with(b"\n") || line.len() > LONGEST {
                let text = String::from_utf8_lossy(&std::mem::take(&mut *line)).into_owned();
                if text.contains("Assertion `") && !LISTENER.found.swap(true, SeqCst) {
                    keeper::tell(&FromWorker::Assertion(clip(text.trim(), LONGEST)));
                    LISTENER.on_failure.get().inspect(|on_failure| on_failure());
                }
            }
        }
    }
    written as isize
}

/// `on_failure` runs on a thread of the driver's, so it must not wait.
pub fn listen(on_failure: fn()) {
    LISTENER.on_failure.get_or_init(|| on_failure);
    let functions = Functions { read: 0, write, seek: 0, close: 0 };
    // SAFETY: a stream that only writes needs no other function.
    let stream = unsafe { fopencookie(std::ptr::null_mut(), c"w".as_ptr(), functions) };
    if stream.is_null() {
        return;
    }
    // SAFETY: nothing has used the stream yet.
    unsafe { libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0) };
    LISTENER.copying.store(stream, SeqCst);
    let drivers = elf::loaded().into_iter().filter(|object| object.is_named("libcuda.so"));
    for import in drivers.flat_map(elf::Object::imports).filter(|import| import.name == b"stderr") {
        // SAFETY: like `stderr`, that is a static which holds an open stream.
        unsafe { import.redirect(LISTENER.copying.as_ptr() as usize) };
    }
}
