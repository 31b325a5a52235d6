//! One pass over a commit's tensors on the GPU, in one launch that nobody waits for. It copies them
//! to the staging buffer, digests them, and counts their NaNs and infinities.
//!
//! torch's own operators would read them three times, and cost the host milliseconds.

use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::sys::driver;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("scan.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text has a zero byte"),
    };
/// As the kernel has it.
const THREADS: c_uint = 512;
const WORD: usize = size_of::<u64>();
/// No piece of a stored tensor crosses a multiple of this in the slot.
const BYTES_IN_A_PIECE: usize = 512 << 10;

pub type Digest = [u64; 2];

/// A tensor of the commit, with no gaps.
pub struct Stored {
    pub bytes: Range<usize>,
    /// In the slot. It is a multiple of a word, and the rest of the last word is unused.
    pub offset: usize,
    /// Its place in the staging buffer, if it has one.
    pub staged_at: Option<usize>,
}

/// A trained tensor, with no gaps. Most are among the stored ones, and are not read again.
pub struct Checked {
    pub name: String,
    pub sharded: bool,
    pub bytes: Range<usize>,
    /// The exponent bits of the numbers in a word.
    pub exponents: u64,
    /// How many of its numbers may be other than finite.
    pub limit: u64,
}

/// The work of one block.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
struct Piece {
    start: usize,
    /// Zero for none.
    target: usize,
    exponents: u64,
    /// Its first word's index in its tensor.
    first_word: usize,
    length: usize,
    count: u64,
    digest: Digest,
}

#[derive(Default)]
struct Plan {
    pieces: Vec<Piece>,
    /// The pieces of each stored tensor, and those of each checked one.
    stored: Vec<Range<usize>>,
    checked: Vec<Range<usize>>,
}

impl Plan {
    fn new(stored: &[Stored], checked: &[Checked]) -> Self {
        let mut plan = Self::default();
        let mut unchecked = FxHashMap::default();
        for tensor in stored {
            let pieces = plan.cut(&tensor.bytes, tensor.offset, tensor.staged_at);
            unchecked.insert(&tensor.bytes, pieces.clone());
            plan.stored.push(pieces);
        }
        for tensor in checked {
            let pieces = unchecked.remove(&tensor.bytes);
            let pieces = pieces.unwrap_or_else(|| plan.cut(&tensor.bytes, 0, None));
            plan.pieces[pieces.clone()].iter_mut().for_each(|one| one.exponents = tensor.exponents);
            plan.checked.push(pieces);
        }
        plan
    }

    fn cut(&mut self, bytes: &Range<usize>, offset: usize, target: Option<usize>) -> Range<usize> {
        let (first, mut done) = (self.pieces.len(), 0);
        while done < bytes.len() {
            let room = BYTES_IN_A_PIECE - (offset + done) % BYTES_IN_A_PIECE;
            let length = room.min(bytes.len() - done);
            self.pieces.push(Piece {
                start: bytes.start + done,
                target: target.map_or(0, |target| target + done),
                exponents: 0,
                first_word: done / WORD,
                length,
                count: 0,
                digest: [0; 2],
            });
            done += length;
        }
        first..self.pieces.len()
    }
}

pub struct Scanner {
    kernel: usize,
    /// Pinned memory with room for `capacity` pieces.
    table: usize,
    capacity: usize,
    plan: Plan,
    checked: Vec<Checked>,
}

impl Scanner {
    /// For the context that is current on this thread.
    pub fn new() -> Result<Self, c_int> {
        let kernel = driver::load_kernel(PTX, c"scan")?;
        Ok(Self { kernel, table: 0, capacity: 0, plan: Plan::default(), checked: Vec::new() })
    }

    /// # Safety
    /// The last launch must have ended. The tensors, and their places in the staging buffer, must
    /// stay allocated until this one has.
    pub unsafe fn launch(
        &mut self,
        stored: &[Stored],
        checked: Vec<Checked>,
        stream: usize,
    ) -> Result<(), c_int> {
        let plan = Plan::new(stored, &checked);
        let count = plan.pieces.len();
        if count > self.capacity {
            // Pinning waits for the GPU, so there is room for an optimizer's state to come.
            let capacity = 4 * count;
            let table = driver::allocate_pinned(capacity * size_of::<Piece>())?;
            if self.capacity > 0 {
                // SAFETY: the last launch has ended.
                unsafe { driver::free_pinned(self.table) };
            }
            (self.table, self.capacity) = (table, capacity);
        }
        (self.plan, self.checked) = (plan, checked);
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the table has room, starts at a page, and is not in the GPU's use.
        unsafe { (self.table as *mut Piece).copy_from(self.plan.pieces.as_ptr(), count) };
        // SAFETY: the table has a piece for each block.
        unsafe { driver::launch(self.kernel, (count as c_uint, THREADS), stream, self.table) }
    }

    /// Once the launch has ended.
    fn results(&self, pieces: &Range<usize>) -> impl Iterator<Item = Piece> {
        let table = self.table as *const Piece;
        // SAFETY: `launch` has written the plan's pieces there.
        pieces.clone().map(move |index| unsafe { table.add(index).read_volatile() })
    }

    /// Each checked tensor's count, or the first tensor that is over its limit.
    pub fn counts(&self) -> Result<Vec<u64>, &Checked> {
        let count = |pieces| self.results(pieces).map(|piece| piece.count).sum();
        let counts: Vec<u64> = self.plan.checked.iter().map(count).collect();
        match self.checked.iter().zip(&counts).find(|(tensor, count)| **count > tensor.limit) {
            Some((tensor, _)) => Err(tensor),
            None => Ok(counts),
        }
    }

    /// One word for each stored tensor.
    pub fn digests(&self) -> impl Iterator<Item = u64> {
        let add = |sum: u64, piece: Piece| sum.wrapping_add(piece.digest[0]);
        self.plan.stored.iter().map(move |pieces| self.results(pieces).fold(0, add))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(bytes: Range<usize>) -> Checked {
        Checked { name: String::new(), sharded: false, bytes, exponents: 7, limit: 0 }
    }

    #[test]
    fn pieces_cover_each_byte_of_a_tensor_once_and_keep_its_words_whole() {
        let lengths = (0..20).chain([BYTES_IN_A_PIECE, 2 * BYTES_IN_A_PIECE + 11]);
        for (length, offset) in lengths.flat_map(|one| [(one, 0), (one, BYTES_IN_A_PIECE - 8)]) {
            let bytes = 13..13 + length;
            let tensor = Stored { bytes: bytes.clone(), offset, staged_at: Some(64) };
            let Plan { pieces, .. } = Plan::new(&[tensor], &[]);
            assert!(pieces.iter().flat_map(|one| one.start..one.start + one.length).eq(bytes));
            for piece in pieces {
                let done = piece.first_word * WORD;
                assert_eq!((piece.start, piece.target), (13 + done, 64 + done));
                assert!((offset + done) % BYTES_IN_A_PIECE + piece.length <= BYTES_IN_A_PIECE);
            }
        }
    }

    #[test]
    fn a_checked_tensor_is_read_again_only_if_it_is_not_stored() {
        let stored = [Stored { bytes: 0..32, offset: 0, staged_at: None }];
        let plan = Plan::new(&stored, &[checked(0..32), checked(0..16), checked(0..32)]);
        assert_eq!(plan.checked, [0..1, 1..2, 2..3]);
        assert!(plan.pieces.iter().all(|piece| piece.exponents == 7));
    }
}
