//! Gives up the memory of commits where torch's allocator would run out of memory, and tries again.
//!
//! The allocator never sees that first failure, so it behaves as in a job with no State.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Once, OnceLock};

use super::{gpu_slots, staging};
use crate::sys::abi::torch::{DRIVER_TABLE, ENTRIES_SEARCHED};
use crate::sys::{driver, elf, patch};

/// The runtime and the driver number it alike.
const OUT_OF_MEMORY: c_int = 2;

/// `cudaGetLastError` of the runtime that torch uses.
static CLEAR_ERROR: OnceLock<usize> = OnceLock::new();

/// Until this is called, torch's allocator has no hooks.
pub fn watch() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let libraries = elf::loaded().into_iter().filter(|object| object.is_named("libc10_cuda"));
        let imports: Vec<_> = libraries.flat_map(elf::Object::imports).collect();
        let clear_error = imports.iter().find(|import| import.name == b"cudaGetLastError");
        if let Some(function) = clear_error.and_then(elf::Import::target) {
            CLEAR_ERROR.get_or_init(|| function);
            patch::rebind(&imports, &hooks());
        }
    });
}

fn hooks() -> [patch::Hook; 3] {
    [
        hook!("cudaMalloc", |real, pointer: usize, size: usize| -> c_int {
            through_runtime(|| real(pointer, size))
        }),
        hook!("cudaMallocAsync", |real, pointer: usize, size: usize, stream: usize| -> c_int {
            through_runtime(|| real(pointer, size, stream))
        }),
        hook!(DRIVER_TABLE, |real| -> *mut usize {
            static ONCE: Once = Once::new();
            let table = real();
            // SAFETY: the real function has just given that table.
            ONCE.call_once(|| unsafe { hook_table(table) });
            table
        }),
    ]
}

fn make_room() -> bool {
    staging::make_room() || gpu_slots::make_room()
}

fn through_runtime(allocate: impl Fn() -> c_int) -> c_int {
    let code = allocate();
    if code != OUT_OF_MEMORY || !make_room() {
        return code;
    }
    if let Some(&function) = CLEAR_ERROR.get() {
        // Or torch would find the error after its next launch.
        // SAFETY: that is the signature of `cudaGetLastError`.
        unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(function)() };
    }
    allocate()
}

/// # Safety
/// `table` must be torch's table of driver functions.
unsafe fn hook_table(table: *mut usize) {
    let hook = hook!("cuMemCreate", |real,
                                     handle: usize,
                                     size: usize,
                                     kind: usize,
                                     flags: u64|
     -> c_int {
        match real(handle, size, kind, flags) {
            OUT_OF_MEMORY if make_room() => real(handle, size, kind, flags),
            code => code,
        }
    });
    // Older versions of torch ask the loader for it, and newer ones the driver.
    let known = [elf::symbol(c"libcuda.so.1", c"cuMemCreate"), driver::entry_point(c"cuMemCreate")];
    for index in 0..ENTRIES_SEARCHED {
        // SAFETY: the table is a static struct of function pointers, which torch only reads.
        let entry = unsafe { AtomicUsize::from_ptr(table.add(index)) };
        let function = entry.load(Ordering::Acquire);
        if known.contains(&Some(function)) {
            hook.real.store(function, Ordering::Release);
            entry.store(hook.replacement, Ordering::Release);
            return;
        }
    }
}
