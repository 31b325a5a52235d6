//! Puts a commit's blocks into the pool. The workers of a host share the writing as they come.

use std::io;
use std::time::{Duration, Instant};

use super::table::{self, EMPTY, Locked, POLL, WHOLE, WRITING};
use super::{Block, Listing, Placed, Visit};
use crate::image;
use crate::room::{self, Need};

/// How long a worker waits for a cell to come free, as one does when the last of the host's keepers
/// has heard that a commit counts. It then takes more memory.
const FREEING: Duration = Duration::from_millis(300);
/// How long it waits for the next block from another worker, before it writes that itself.
const WRITING_BY_OTHERS: Duration = Duration::from_secs(3);
/// A cell that was added for want of a free one goes after so many commits without it.
const IDLE_COMMITS: u128 = 32;

pub trait Writer {
    /// Begins to write that block at this offset of the pool's memory, and finishes any before it.
    fn write(&mut self, block: usize, offset: u64) -> io::Result<()>;
    /// Whatever it returns, nothing is written afterwards.
    fn finish(&mut self) -> io::Result<()>;
}

pub(super) struct Stored {
    /// Of each block, in the pool's memory.
    pub offsets: Vec<u64>,
    /// Those of all cells that there are.
    pub cells: Vec<u64>,
}

enum Choice {
    Found(usize),
    Free(usize),
    Grow,
    Wait,
}

#[derive(Default)]
struct Waits {
    is_done_with_freeing: bool,
    is_done_with_others: bool,
}

impl Visit<'_> {
    /// Returns once each block is whole in the pool, with the offsets of all cells that there are.
    /// `digests` has one for each block.
    pub fn store_and_list(
        &self,
        Listing { slot, list_at }: &Listing,
        placed: &[Placed],
        digests: &[u128],
        writer: &mut dyn Writer,
    ) -> io::Result<Vec<u64>> {
        let blocks: Vec<_> = placed.iter().map(|placed| placed.block).collect();
        let Stored { offsets, cells } = self.store(&blocks, digests, writer)?;
        for (placed, offset) in placed.iter().zip(offsets) {
            image::list(slot, *list_at, placed.index, offset..offset + placed.block.length)?;
        }
        Ok(cells)
    }

    pub(super) fn store(
        &self,
        blocks: &[Block],
        digests: &[u128],
        writer: &mut dyn Writer,
    ) -> io::Result<Stored> {
        let mut offsets = vec![None; blocks.len()];
        let (mut waits, mut progress_at) = (Waits::default(), Instant::now());
        // Small shares let the ranks that come later take some.
        let share = blocks.len().div_ceil(2 * room::local_ranks().clamp(1, 16) as usize);
        loop {
            let mut table = self.lock(blocks)?;
            let open: Vec<_> = (0..blocks.len()).filter(|at| offsets[*at].is_none()).collect();
            let (mut claims, mut to_add) = (Vec::new(), Vec::new());
            for &at in &open {
                let has_room = claims.len() + to_add.len() < share;
                match self.choose(&table, &blocks[at], digests[at], &waits) {
                    Choice::Found(index) => offsets[at] = Some(self.join(&mut table, index)),
                    Choice::Free(index) if has_room => {
                        self.claim(&mut table, index, digests[at]);
                        claims.push((at, index));
                    }
                    Choice::Grow if has_room => to_add.push(at),
                    _ => {}
                }
            }
            let added: Vec<_> = to_add.iter().map(|at| blocks[*at]).collect();
            for (at, index) in
                to_add.into_iter().zip(self.grow(&mut table, &added, Need::Required)?)
            {
                self.claim(&mut table, index, digests[at]);
                claims.push((at, index));
            }
            claims.iter().for_each(|(at, index)| offsets[*at] = Some(table.cells[*index].offset));
            let whole: Option<Vec<_>> = offsets.iter().copied().collect();
            if whole.is_some() {
                let since = self.commit().saturating_sub(IDLE_COMMITS);
                blocks.iter().try_for_each(|block| self.trim_block(&mut table, block, since))?;
            }
            let cells = table.offsets();
            table.close()?;
            self.write(&claims, &offsets, writer)?;
            if let Some(offsets) = whole {
                return Ok(Stored { offsets, cells });
            }
            if open.iter().any(|at| offsets[*at].is_some()) {
                progress_at = Instant::now();
            } else {
                (self.go_on)()?;
                std::thread::sleep(POLL);
                waits.is_done_with_freeing |= progress_at.elapsed() > FREEING;
                waits.is_done_with_others |= progress_at.elapsed() > WRITING_BY_OTHERS;
            }
        }
    }

    fn choose(&self, table: &Locked, block: &Block, digest: u128, waits: &Waits) -> Choice {
        let cells = table.of_key(block.key);
        let alike = || cells.iter().copied().filter(|index| table.cells[*index].digest == digest);
        let is_coming = |index| table.is_being_written(index) && !waits.is_done_with_others;
        // The one that was used last is the likeliest to be pinned already.
        let free = cells.iter().filter(|index| table.is_free(**index));
        let free = free.max_by_key(|index| table.cells[**index].last);
        match (alike().find(|index| table.cells[*index].state == WHOLE), free) {
            (Some(index), _) => Choice::Found(index),
            _ if alike().any(is_coming) => Choice::Wait,
            (_, Some(index)) => Choice::Free(*index),
            _ if block.versions > 1 && !waits.is_done_with_freeing => Choice::Wait,
            _ => Choice::Grow,
        }
    }

    fn join(&self, table: &mut Locked, index: usize) -> u64 {
        let (commit, is_free) = (self.commit(), table.is_free(index));
        let cell = &mut table.cells[index];
        cell.first = if is_free { commit } else { cell.first.min(commit) };
        cell.last = if is_free { commit } else { cell.last.max(commit) };
        cell.offset
    }

    fn claim(&self, table: &mut Locked, index: usize, digest: u128) {
        let (cell, commit) = (&mut table.cells[index], self.commit());
        (cell.state, cell.digest, cell.first, cell.last) = (WRITING, digest, commit, commit);
        cell.round = self.round;
    }

    fn write(
        &self,
        claims: &[(usize, usize)],
        offsets: &[Option<u64>],
        writer: &mut dyn Writer,
    ) -> io::Result<()> {
        let set = |claims: &[(usize, usize)], state| {
            claims.iter().try_for_each(|(_, cell)| table::set_state(&self.pool.table, *cell, state))
        };
        let mut done = 0;
        let begun = claims.iter().enumerate().try_for_each(|(count, (at, _))| {
            writer.write(*at, offsets[*at].unwrap_or_default())?;
            set(&claims[std::mem::replace(&mut done, count)..count], WHOLE)
        });
        let outcome = begun.and(writer.finish());
        set(&claims[done..], if outcome.is_ok() { WHOLE } else { EMPTY }).and(outcome)
    }
}
