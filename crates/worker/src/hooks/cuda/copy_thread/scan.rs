//! One pass over a commit's tensors on the GPU, in one launch that nobody waits for. It copies them
//! to the staging buffer, digests them, and counts their NaNs and infinities.
//!
//! torch's own operators would read them three times, and cost the host milliseconds.

use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;

use rankwatch_memory::pool::Placed;
use rankwatch_memory::tensors::Span;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::sys::driver;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("scan.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text has a zero byte"),
    };
/// As the kernel has it.
const THREADS: c_uint = 512;
const WORD: usize = size_of::<u64>();
const BYTES_IN_A_PIECE: usize = 512 << 10;

/// A part of the commit. Its tensors start at multiples of a word, and have their last to themselves.
pub struct Area {
    pub range: Range<usize>,
    /// Its place in the staging buffer, if it has one.
    pub staged_at: Option<usize>,
}

/// Where a commit's tensors on one GPU lie.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parts {
    /// The part of the commit that goes into a slot on the host.
    pub own: Range<usize>,
    pub blocks: Vec<Placed>,
}

impl Parts {
    /// `own`, and then each block. Those that are not frozen follow each other in the buffer.
    pub(super) fn areas(&self, buffer: Option<usize>) -> Vec<Area> {
        let mut next = buffer;
        let blocks = self.blocks.iter().map(|block| (block.range(), block.is_frozen()));
        let areas =
            [(self.own.clone(), false)].into_iter().chain(blocks).map(|(range, is_frozen)| {
                let staged_at = next.filter(|_| !is_frozen);
                next = staged_at.map(|address| address + range.len()).or(next);
                Area { range, staged_at }
            });
        areas.collect()
    }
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
    digest: [u64; 2],
}

#[derive(Default)]
struct Plan {
    pieces: Vec<Piece>,
    /// For each piece of a stored tensor: its area, and its offset there.
    places: Vec<(usize, usize)>,
    areas: usize,
    /// The pieces of each stored tensor, and those of each checked one.
    stored: Vec<Range<usize>>,
    checked: Vec<Range<usize>>,
}

impl Plan {
    /// The areas are in order, and have all stored tensors.
    fn new(stored: &[Span], areas: &[Area], checked: &[Checked]) -> Self {
        let mut plan = Self { areas: areas.len(), ..Self::default() };
        let mut unchecked = FxHashMap::default();
        for tensor in stored {
            let (first, mut done) = (plan.pieces.len(), 0);
            while done < tensor.length {
                let index = areas.partition_point(|area| area.range.end <= tensor.offset + done);
                let Area { range, staged_at } = &areas[index];
                let offset = tensor.offset + done - range.start;
                let length = BYTES_IN_A_PIECE.min(range.len() - offset).min(tensor.length - done);
                plan.add(tensor.address, done..done + length, staged_at.map(|at| at + offset));
                plan.places.push((index, offset));
                done += length;
            }
            plan.stored.push(first..plan.pieces.len());
            unchecked
                .insert(tensor.address..tensor.address + tensor.length, first..plan.pieces.len());
        }
        for Checked { bytes, exponents, .. } in checked {
            let pieces = unchecked.remove(bytes).unwrap_or_else(|| {
                let first = plan.pieces.len();
                for done in (0..bytes.len()).step_by(BYTES_IN_A_PIECE) {
                    plan.add(bytes.start, done..bytes.len().min(done + BYTES_IN_A_PIECE), None);
                }
                first..plan.pieces.len()
            });
            plan.pieces[pieces.clone()].iter_mut().for_each(|piece| piece.exponents = *exponents);
            plan.checked.push(pieces);
        }
        plan
    }

    /// `part` is of the tensor at `address`.
    fn add(&mut self, address: usize, part: Range<usize>, target: Option<usize>) {
        self.pieces.push(Piece {
            start: address + part.start,
            target: target.unwrap_or(0),
            exponents: 0,
            first_word: part.start / WORD,
            length: part.len(),
            count: 0,
            digest: [0; 2],
        });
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
        stored: &[Span],
        areas: &[Area],
        checked: Vec<Checked>,
        stream: usize,
    ) -> Result<(), c_int> {
        let plan = Plan::new(stored, areas, &checked);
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
    fn results(&self, pieces: &Range<usize>) -> impl Iterator<Item = Piece> + use<> {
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

    pub fn area_digests(&self) -> Vec<u128> {
        let mut described = vec![Vec::new(); self.plan.areas];
        let pieces = self.results(&(0..self.plan.places.len()));
        for (Piece { first_word, length, digest, .. }, (area, offset)) in
            pieces.zip(&self.plan.places)
        {
            let words =
                [*offset, length, first_word].map(|word| word as u64).into_iter().chain(digest);
            described[*area].extend(words.flat_map(u64::to_le_bytes));
        }
        described.iter().map(|bytes| xxh3_128(bytes)).collect()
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
        let areas = [(0..72, 1000), (72..1 << 30, 2000)];
        let areas = areas.map(|(range, at)| Area { range, staged_at: Some(at) });
        for length in lengths {
            let Plan { pieces, .. } =
                Plan::new(&[Span { address: 13, length, offset: 64 }], &areas, &[]);
            assert!(
                pieces.iter().flat_map(|one| one.start..one.start + one.length).eq(13..13 + length)
            );
            for piece in pieces {
                let done = piece.first_word * WORD;
                let target = if done == 0 { 1064 } else { 2000 + done - 8 };
                assert_eq!((piece.start, piece.target), (13 + done, target));
            }
        }
    }

    #[test]
    fn a_checked_tensor_is_read_again_only_if_it_is_not_stored() {
        let stored = [Span { address: 0, length: 32, offset: 0 }];
        let areas = [Area { range: 0..64, staged_at: None }];
        let plan = Plan::new(&stored, &areas, &[checked(0..32), checked(0..16), checked(0..32)]);
        assert_eq!(plan.checked, [0..1, 1..2, 2..3]);
        assert!(plan.pieces.iter().all(|piece| piece.exponents == 7));
    }
}
