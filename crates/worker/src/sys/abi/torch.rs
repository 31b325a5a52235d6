//! torch's tensors, errors and option structs.
//!
//! Tensors are read through torch's stable C interface. The first fields of the option structs are
//! the same in every version that the tests have run on.

use std::ffi::c_char;
use std::ops::Range;

use rankwatch_core::types::call::Signature;

use crate::sys::elf;

/// In a `ReduceOp`, after the virtual table and the reference counts.
pub const REDUCTION_OFFSET: usize = 16;
/// In `ReduceOptions`, after its `ReduceOp`.
pub const REDUCE_ROOT_OFFSET: usize = 32;

late_bound! { c"libtorch_cpu.so";
    aoti_torch_get_numel(tensor: usize, count: *mut i64) -> i32;
    aoti_torch_get_dtype(tensor: usize, dtype: *mut i32) -> i32;
    aoti_torch_get_layout(tensor: usize, layout: *mut i32) -> i32;
    aoti_torch_get_data_ptr(tensor: usize, data: *mut usize) -> i32;
    aoti_torch_get_storage_offset(tensor: usize, offset: *mut i64) -> i32;
    aoti_torch_get_storage_size(tensor: usize, bytes: *mut i64) -> i32;
    check_fail(function: *const c_char, file: *const c_char, line: u32, text: *const c_char) -> ()
        = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_";
}

/// Whether torch has the functions that this module calls.
pub fn is_present() -> bool {
    let needed = [
        c"aoti_torch_get_numel",
        c"aoti_torch_get_dtype",
        c"_ZN3c106detail14torchCheckFailEPKcS2_jS2_",
    ];
    needed.iter().all(|name| elf::symbol(c"libtorch_cpu.so", name).is_some())
}

/// Throws a `c10::Error`.
pub fn throw(text: &std::ffi::CStr) {
    let (here, text) = (c"rankwatch".as_ptr(), text.as_ptr());
    // SAFETY: all are C strings, and every frame up to torch's allows unwinding.
    unsafe { check_fail(here, here, 0, text) };
}

/// # Safety
/// `tensor` must be the address of an `at::Tensor`.
pub unsafe fn dtype_and_count(tensor: usize) -> (u8, u64) {
    let (mut count, mut dtype) = (0, 0);
    // SAFETY: the caller's promise.
    unsafe { (aoti_torch_get_numel(tensor, &mut count), aoti_torch_get_dtype(tensor, &mut dtype)) };
    (dtype as u8, count as u64)
}

/// The addresses of a tensor's whole storage, if it has one.
///
/// # Safety
/// `tensor` must be the address of an `at::Tensor`.
pub unsafe fn storage(tensor: usize) -> Option<Range<usize>> {
    const STRIDED: i32 = 0;
    let (mut layout, mut data, mut offset, mut size) = (-1, 0, 0, 0);
    // SAFETY: the caller's promise. For another layout, torch would print an error.
    let (codes, dtype) = unsafe {
        aoti_torch_get_layout(tensor, &mut layout);
        if layout != STRIDED {
            return None;
        }
        let codes = [
            aoti_torch_get_data_ptr(tensor, &mut data),
            aoti_torch_get_storage_offset(tensor, &mut offset),
            aoti_torch_get_storage_size(tensor, &mut size),
        ];
        (codes, dtype_and_count(tensor).0)
    };
    if data == 0 && codes == [Some(0); 3] {
        return Some(0..0);
    }
    let start = data.checked_sub(offset as usize * Signature::item_size(dtype)? as usize)?;
    (codes == [Some(0); 3]).then(|| start..start + size as usize)
}

/// `c10::cuda::DriverAPI::get()`, through whose table expandable segments get their memory.
pub const DRIVER_TABLE: &str = "_ZN3c104cuda9DriverAPI3getEv";
/// torch's table of driver functions is longer than this, and has `cuMemCreate` near its start.
pub const ENTRIES_SEARCHED: usize = 14;
