//! Copies from the GPU into a slot or the pool, and pins each piece of those at its first use.
//!
//! The GPU has at most two pieces to copy at a time. The script's `.item()` and `synchronize()` wait
//! for every copy to the host that it has been given, and its launches wait for any pinning.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, RawFd};

use rankwatch_memory::mapping::{HUGE_PAGE, Mapping, want_huge_pages};
use rankwatch_memory::pool::{Placed, Writer};
use rankwatch_memory::tensors::Tensors;

use crate::sys::driver::{self, failure};

const PIECE: usize = 16 << 20;

/// A slot by its descriptor, or `None` for the pool.
type Place = Option<RawFd>;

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
    events: [usize; 2],
    turn: usize,
    /// With the offsets in their files.
    pieces: HashMap<(Place, u64), Pinned>,
    /// Why a piece could not be pinned.
    pub refusal: Option<c_int>,
    /// Is asked after each piece.
    go_on: fn() -> io::Result<()>,
}

impl Bus {
    pub fn new(go_on: fn() -> io::Result<()>) -> Result<Self, c_int> {
        let (stream, events) =
            (driver::new_stream()?, [driver::new_event()?, driver::new_event()?]);
        want_huge_pages();
        Ok(Self { stream, events, turn: 0, pieces: HashMap::new(), refusal: None, go_on })
    }

    /// These two may wait for the whole GPU, so they are for the script's thread.
    pub fn forget_slot(&mut self, slot: RawFd) {
        self.pieces.retain(|(place, _), _| *place != Some(slot));
    }

    pub fn forget_cells_but(&mut self, mut cells: Vec<u64>) {
        cells.sort_unstable();
        self.pieces.retain(|(place, at), _| place.is_some() || cells.binary_search(at).is_ok());
    }

    /// Before a slot's part grows, since that makes its last piece longer.
    pub fn prepare_slot(&mut self, slot: RawFd, end: usize) {
        self.pieces.retain(|(place, offset), piece| {
            let wanted = PIECE.min(end.saturating_sub(*offset as usize));
            *place != Some(slot) || piece.mapping.length >= wanted
        });
    }

    fn address(&mut self, place: Place, file: &File, range: Range<u64>) -> io::Result<usize> {
        let vacant = match self.pieces.entry((place, range.start)) {
            Entry::Occupied(known) => return Ok(known.get().mapping.address),
            Entry::Vacant(vacant) => vacant,
        };
        let range = range.start..range.end.next_multiple_of(HUGE_PAGE);
        let mapping = Mapping::new(file.as_fd(), range, true)?;
        // SAFETY: the piece is unpinned before it is unmapped.
        let refusal = unsafe { driver::pin(mapping.address, mapping.length) }.err();
        self.refusal = self.refusal.or(refusal);
        let piece = Pinned { mapping, is_pinned: refusal.is_none() };
        Ok(vacant.insert(piece).mapping.address)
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

    /// Waits for the piece before the one that has just been queued.
    fn take_turn(&mut self) -> io::Result<()> {
        driver::record(self.events[self.turn], self.stream).map_err(failure)?;
        self.turn = 1 - self.turn;
        driver::await_event(self.events[self.turn]).map_err(failure)?;
        (self.go_on)()
    }

    pub fn finish(&mut self) -> io::Result<()> {
        driver::record(self.events[self.turn], self.stream).map_err(failure)?;
        driver::await_event(self.events[self.turn]).map_err(failure)
    }

    /// Copies what lies before `end` in the commit. On the script's stream, all is queued at once.
    pub fn fill_slot(
        &mut self,
        (descriptor, slot): (RawFd, &File),
        from: &Tensors,
        end: usize,
        stream: usize,
    ) -> io::Result<()> {
        for start in (0..end).step_by(PIECE) {
            let range = start..end.min(start + PIECE);
            let address = self.address(Some(descriptor), slot, start as u64..range.end as u64)?;
            // SAFETY: a piece is forgotten only between two commits.
            unsafe { Self::queue(from, range, address, stream) }?;
            if stream == self.stream {
                self.take_turn()?;
            }
        }
        Ok(())
    }
}

pub(super) struct ToPool<'a> {
    pub bus: &'a mut Bus,
    pub memory: &'a File,
    pub blocks: &'a [Placed],
    pub from: &'a Tensors,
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
        self.bus.take_turn()
    }

    fn finish(&mut self) -> io::Result<()> {
        self.bus.finish()
    }
}
