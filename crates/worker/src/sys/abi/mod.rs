//! Every mangled name and C++ layout that rankwatch relies on. Look here first for a new torch.

pub mod gloo;
pub mod methods;
pub mod nccl2;
pub mod returned;
pub mod symmetric;
pub mod torch;

use std::ffi::{CStr, c_char};

/// Also that of an `at::Tensor`.
pub const POINTER_SIZE: usize = 8;
/// A `std::vector` is three pointers.
pub const VECTOR_SIZE: usize = 3 * POINTER_SIZE;

/// The addresses of the elements of a `std::vector`.
///
/// # Safety
/// `vector` must be the address of one, with elements of `size` bytes.
pub unsafe fn elements(vector: usize, size: usize) -> impl Iterator<Item = usize> {
    // SAFETY: the caller's promise.
    let [begin, end] = unsafe { *(vector as *const [usize; 2]) };
    (begin..end).step_by(size)
}

/// The address of the object behind a `c10::intrusive_ptr`, which is its one field.
///
/// # Safety
/// `pointer` must be the address of one.
pub unsafe fn pointee(pointer: *const usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { *pointer }
}

/// # Safety
/// `object` must be the address of a live object with virtual methods.
pub unsafe fn virtual_table(object: usize) -> usize {
    // SAFETY: such an object begins with the address of its table.
    unsafe { *(object as *const usize) }
}

/// # Safety
/// `string` must be the address of a `std::string` that outlives the result.
pub unsafe fn string_text<'a>(string: *const *const c_char) -> &'a CStr {
    // SAFETY: it begins with the address of its text, which ends in a zero.
    unsafe { CStr::from_ptr(*string) }
}

/// The address of the C++ object in a pybind11 instance of one class.
///
/// # Safety
/// `body` must be the address right after the instance's Python header.
pub unsafe fn pybind_object(body: *const usize) -> usize {
    // SAFETY: that is where such an instance keeps it.
    unsafe { *body }
}
