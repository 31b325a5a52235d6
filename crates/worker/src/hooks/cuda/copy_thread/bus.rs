//! Copies from the GPU into a slot or the pool, and pins each piece of those at its first use.
//!
//! The GPU is given one piece at a time. While it has a next one, it starts no other copy to the host,
//! so the script's `.item()` would wait for all of them. And its launches wait for any pinning.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rankwatch_core::types::commit::CommitId;
use rankwatch_memory::mapping::{HUGE_PAGE, Mapping, want_huge_pages};
use rankwatch_memory::pool::{Listing, Placed, Pool, Visit, Writer};
use rankwatch_memory::tensors::{Span, Tensors};

use super::scan::{Area, Parts};
use crate::state::commits;
use crate::sys::driver::{self, failure};

const PIECE: usize = 16 << 20;

/// A slot by its descriptor, or `None` for the pool.
type Place = Option<RawFd>;

/// Where a commit goes.
pub struct Destination {
    /// The script's own for the slot, which names it.
    pub descriptor: RawFd,
    pub listing: Listing,
    pub pool: Option<Arc<Pool>>,
    pub commit_id: CommitId,
    pub seal: u64,
}

impl Destination {
    pub(super) fn seal(&self) -> io::Result<()> {
        self.listing.slot.write_all_at(&self.seal.to_le_bytes(), 0)
    }
}

struct Pinned {
    mapping: Mapping,
    is_pinned: bool,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.is_pinned {
            driver::unpin(self.mapping.address);
        }
    }
}

pub(super) struct Bus {
    pub stream: usize,
    event: usize,
    /// With the offsets in their files.
    pieces: HashMap<(Place, u64), Pinned>,
    /// Those that longer ones have replaced.
    outgrown: Vec<Pinned>,
    /// The offsets of the pool's cells, as last seen.
    cells: Option<Vec<u64>>,
    /// How many pieces have been pinned.
    pub pins: u64,
    /// Why a piece could not be pinned.
    pub refusal: Option<c_int>,
    /// Is asked after each piece.
    go_on: fn() -> io::Result<()>,
}

impl Bus {
    pub fn new(go_on: fn() -> io::Result<()>) -> Result<Self, c_int> {
        let (stream, event) = (driver::new_stream()?, driver::new_event()?);
        want_huge_pages();
        let (pieces, outgrown, cells, refusal) = Default::default();
        Ok(Self { stream, event, pieces, outgrown, cells, pins: 0, refusal, go_on })
    }

    /// These two may wait for the whole GPU, so they are for the script's thread.
    pub fn forget_slot(&mut self, slot: RawFd) {
        self.pieces.retain(|(place, _), _| *place != Some(slot));
    }

    pub fn forget_unused(&mut self) {
        self.outgrown.clear();
        if let Some(mut cells) = self.cells.take() {
            cells.sort_unstable();
            self.pieces.retain(|(place, at), _| place.is_some() || cells.binary_search(at).is_ok());
        }
    }

    fn address(&mut self, place: Place, file: &File, range: Range<u64>) -> io::Result<usize> {
        let (key, length) = ((place, range.start), (range.end - range.start) as usize);
        if let Some(known) = self.pieces.get(&key).filter(|one| one.mapping.length >= length) {
            return Ok(known.mapping.address);
        }
        let range = range.start..range.end.next_multiple_of(HUGE_PAGE);
        let mapping = Mapping::new(file.as_fd(), range, true)?;
        let address = mapping.address;
        // SAFETY: the piece is unpinned before it is unmapped.
        let refusal = unsafe { driver::pin(address, mapping.length) }.err();
        (self.refusal, self.pins) = (self.refusal.or(refusal), self.pins + 1);
        let piece = Pinned { mapping, is_pinned: refusal.is_none() };
        self.outgrown.extend(self.pieces.insert(key, piece));
        Ok(address)
    }

    /// # Safety
    /// `address` must have room for the range, until the stream has made the copies.
    unsafe fn queue(
        from: &Tensors,
        range: Range<usize>,
        address: usize,
        stream: usize,
    ) -> io::Result<()> {
        from.within(range.clone()).try_for_each(|span| {
            let to = address + span.offset - range.start;
            // SAFETY: the caller's promise, and that of `CopyThread::send` for the tensors.
            unsafe { driver::copy_to_host(to, span.address, span.length, stream) }.map_err(failure)
        })
    }

    fn end_piece(&mut self) -> io::Result<()> {
        self.finish().and_then(|()| (self.go_on)())
    }

    pub fn finish(&mut self) -> io::Result<()> {
        driver::record(self.event, self.stream).map_err(failure)?;
        driver::await_event(self.event).map_err(failure)
    }

    /// Copies what lies before `end` in the commit. On the script's stream, all is queued at once.
    pub fn fill_slot(
        &mut self,
        to: &Destination,
        from: &Tensors,
        end: usize,
        stream: usize,
    ) -> io::Result<()> {
        for start in (0..end).step_by(PIECE) {
            let range = start..end.min(start + PIECE);
            let address = self.address(
                Some(to.descriptor),
                &to.listing.slot,
                start as u64..range.end as u64,
            )?;
            // SAFETY: a piece is forgotten only between two commits.
            unsafe { Self::queue(from, range, address, stream) }?;
            if stream == self.stream {
                self.end_piece()?;
            }
        }
        Ok(())
    }

    /// Puts the chosen blocks into the pool. `digests` has one for each of all blocks.
    pub fn store(
        &mut self,
        to: &Destination,
        (parts, digests): (&Parts, &[u128]),
        from: &Tensors,
        is_chosen: impl Fn(&Placed) -> bool,
    ) -> io::Result<()> {
        let all = parts.blocks.iter().copied().zip(digests.iter().copied());
        let (blocks, digests): (Vec<_>, Vec<_>) = all.filter(|(one, _)| is_chosen(one)).unzip();
        let Some(pool) = to.pool.as_ref().filter(|_| !blocks.is_empty()) else { return Ok(()) };
        let unless_exiting = self.go_on;
        let go_on = || unless_exiting().and_then(|()| commits::unless_cancelled());
        let visit = Visit { pool, commit_id: to.commit_id, round: commits::round(), go_on: &go_on };
        let mut writer = ToPool { bus: self, memory: &pool.memory, blocks: &blocks, from };
        self.cells = Some(visit.store_and_list(&to.listing, &blocks, &digests, &mut writer)?);
        Ok(())
    }

    /// Copies all that is staged in the buffer at this address.
    pub fn unstage(
        &mut self,
        to: &Destination,
        (parts, digests): (&Parts, &[u128]),
        buffer: usize,
    ) -> io::Result<()> {
        let staged =
            parts.areas(Some(buffer)).into_iter().filter_map(|Area { range, staged_at }| {
                Some(Span { address: staged_at?, length: range.len(), offset: range.start })
            });
        let staged = Tensors::new(staged.collect());
        self.store(to, (parts, digests), &staged, |block| !block.is_frozen())?;
        let queued = self.fill_slot(to, &staged, parts.own.end, self.stream);
        queued.and(self.finish())
    }
}

struct ToPool<'a> {
    bus: &'a mut Bus,
    memory: &'a File,
    blocks: &'a [Placed],
    from: &'a Tensors,
}

impl Writer for ToPool<'_> {
    fn write(&mut self, block: usize, offset: u64) -> io::Result<()> {
        let placed = &self.blocks[block];
        let (cell, stream) = (offset..offset + placed.block.length, self.bus.stream);
        if placed.is_frozen() {
            let mapping = Mapping::new(self.memory.as_fd(), cell, true)?;
            // SAFETY: a copy to memory that is not pinned has been made when it returns.
            unsafe { Bus::queue(self.from, placed.range(), mapping.address, stream) }?;
            return self.bus.finish();
        }
        let address = self.bus.address(None, self.memory, cell)?;
        // SAFETY: a piece is forgotten only between two commits.
        unsafe { Bus::queue(self.from, placed.range(), address, stream) }?;
        self.bus.end_piece()
    }

    fn finish(&mut self) -> io::Result<()> {
        self.bus.finish()
    }
}
