//! Counts the NaNs and infinities of tensors on the GPU, in one launch that nobody waits for.
//!
//! torch's own operators would cost the host a millisecond or more, and take GPU memory.

use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;

use crate::sys::driver;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("count.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text has a zero byte"),
    };
/// As the kernel has it.
const THREADS: c_uint = 512;
const WORD: usize = size_of::<u64>();
const BYTES_IN_A_PIECE: usize = 512 << 10;

/// A tensor with no gaps.
pub struct Tensor {
    pub name: String,
    pub sharded: bool,
    pub bytes: Range<usize>,
    /// The exponent bits of the numbers in a word.
    pub exponents: u64,
    /// How many of its numbers may be other than finite.
    pub limit: u64,
}

/// The work of one block.
#[repr(C, align(32))]
#[derive(Clone, Copy)]
struct Piece {
    start: usize,
    exponents: u64,
    words: u32,
    count: u32,
    tensor: usize,
}

/// The kernel reads aligned words, so one that a tensor only partly fills is a piece of its own.
fn cut(number: usize, tensor: &Tensor, pieces: &mut Vec<Piece>) {
    let Range { mut start, end } = tensor.bytes;
    while start < end {
        let (skipped, left) = (start % WORD, end - start);
        let (length, mask) = if skipped == 0 && left >= WORD {
            (BYTES_IN_A_PIECE.min(left - left % WORD), u64::MAX)
        } else {
            let length = left.min(WORD - skipped);
            (length, ((1 << (8 * length)) - 1) << (8 * skipped))
        };
        pieces.push(Piece {
            start: start - skipped,
            exponents: tensor.exponents & mask,
            words: length.div_ceil(WORD) as u32,
            count: 0,
            tensor: number,
        });
        start += length;
    }
}

pub struct Counter {
    kernel: usize,
    /// Pinned memory with room for `capacity` pieces.
    table: usize,
    capacity: usize,
    pieces: usize,
    tensors: Vec<Tensor>,
}

impl Counter {
    /// For the context that is current on this thread.
    pub fn new() -> Result<Self, c_int> {
        let kernel = driver::load_kernel(PTX, c"count_non_finite")?;
        Ok(Self { kernel, table: 0, capacity: 0, pieces: 0, tensors: Vec::new() })
    }

    /// # Safety
    /// The last launch must have ended, and the tensors must stay allocated until this one has.
    pub unsafe fn launch(&mut self, tensors: Vec<Tensor>, stream: usize) -> Result<(), c_int> {
        let mut pieces = Vec::with_capacity(self.pieces);
        for (number, tensor) in tensors.iter().enumerate() {
            cut(number, tensor, &mut pieces);
        }
        (self.tensors, self.pieces) = (tensors, 0);
        if pieces.is_empty() {
            return Ok(());
        }
        if pieces.len() > self.capacity {
            // Pinning waits for the GPU, so there is room for an optimizer's state to come.
            let capacity = 4 * pieces.len();
            let table = driver::allocate_pinned(capacity * size_of::<Piece>())?;
            if self.capacity > 0 {
                // SAFETY: the last launch has ended.
                unsafe { driver::free_pinned(self.table) };
            }
            (self.table, self.capacity) = (table, capacity);
        }
        self.pieces = pieces.len();
        // SAFETY: the table has room, starts at a page, and is not in the GPU's use.
        unsafe { (self.table as *mut Piece).copy_from(pieces.as_ptr(), pieces.len()) };
        // SAFETY: the table has a piece for each block.
        unsafe {
            driver::launch(self.kernel, (pieces.len() as c_uint, THREADS), stream, self.table)
        }
    }

    /// Once the launch has ended: each tensor's count, or the first tensor that is over its limit.
    pub fn counts(&self) -> Result<Vec<u64>, &Tensor> {
        let mut counts = vec![0; self.tensors.len()];
        for index in 0..self.pieces {
            // SAFETY: `launch` has written this many pieces.
            let piece = unsafe { (self.table as *const Piece).add(index).read_volatile() };
            counts[piece.tensor] += u64::from(piece.count);
        }
        match self.tensors.iter().zip(&counts).find(|(tensor, count)| **count > tensor.limit) {
            Some((tensor, _)) => Err(tensor),
            None => Ok(counts),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_each_byte_of_a_tensor_once() {
        let lengths = (0..20).chain([BYTES_IN_A_PIECE, 2 * BYTES_IN_A_PIECE + 11]);
        for (start, length) in lengths.flat_map(|length| (8..16).map(move |start| (start, length)))
        {
            let bytes = start..start + length;
            let name = String::new();
            let tensor = Tensor { name, sharded: false, bytes, exponents: u64::MAX, limit: 0 };
            let mut pieces = Vec::new();
            cut(0, &tensor, &mut pieces);
            assert!(pieces.iter().all(|piece| piece.start % WORD == 0));
            let covered = pieces.iter().flat_map(|piece| {
                let read = piece.start..piece.start + piece.words as usize * WORD;
                read.filter(|byte| piece.exponents.to_le_bytes()[byte % WORD] != 0)
            });
            assert!(covered.eq(tensor.bytes), "{length} bytes from {start}");
        }
    }
}
