//! torch's `CUDASymmetricMemory`.

use std::ffi::{CStr, c_int, c_void};
use std::sync::LazyLock;

use super::returned;
use crate::sys::elf;

const LIBRARY: &CStr = c"libtorch_cuda.so";

/// Returns a `std::vector`.
static GET_PADS: LazyLock<Option<usize>> = LazyLock::new(|| {
    elf::symbol(LIBRARY, c"_ZN4c10d16symmetric_memory19CUDASymmetricMemory19get_signal_pad_ptrsEv")
});

late_bound! { LIBRARY;
    get_rank(memory: usize) -> c_int
        = "_ZN4c10d16symmetric_memory19CUDASymmetricMemory8get_rankEv";
    get_own_pad_size(memory: usize) -> usize
        = "_ZN4c10d16symmetric_memory19CUDASymmetricMemory19get_signal_pad_sizeEv";
    get_pad_size() -> usize
        = "_ZN4c10d16symmetric_memory19get_signal_pad_sizeEv";
    delete(block: *mut c_void) -> ()
        = "_ZdlPv";
}

/// Each of torch's operators on symmetric memory begins with this.
pub const RENDEZVOUS: &str = "_ZN4c10d16symmetric_memory28CUDASymmetricMemoryAllocator10rendezvous\
    EPvRKSt8optionalINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE";
pub const BARRIER: &str = "_ZN4c10d16symmetric_memory19CUDASymmetricMemory7barrierEim";
pub const PUT_SIGNAL: &str = "_ZN4c10d16symmetric_memory19CUDASymmetricMemory10put_signalEiim";
pub const WAIT_SIGNAL: &str = "_ZN4c10d16symmetric_memory19CUDASymmetricMemory11wait_signalEiim";

pub struct SignalPads {
    /// By rank.
    pub addresses: Vec<usize>,
    pub length: usize,
    pub rank: c_int,
}

impl SignalPads {
    /// # Safety
    /// `memory` must be the address of a live `CUDASymmetricMemory`.
    pub unsafe fn of(memory: usize) -> Option<Self> {
        let mut vector = [std::ptr::null_mut::<usize>(); 3];
        // SAFETY: the caller's promise. A `std::vector` is three pointers, and this one is ours.
        unsafe {
            let rank = get_rank(memory)?;
            // Up to torch 2.9 the size is a method's to give.
            let length = get_pad_size().or_else(|| get_own_pad_size(memory))?;
            returned::call((*GET_PADS)?, &raw mut vector as usize, [memory, 0, 0, 0, 0, 0]);
            let [start, end, _] = vector;
            let addresses = (0..end.offset_from(start)).map(|peer| *start.offset(peer)).collect();
            delete(start.cast());
            Some(Self { addresses, length, rank })
        }
    }
}
