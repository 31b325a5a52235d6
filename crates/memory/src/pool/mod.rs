//! A host's pool, which holds each block of its ranks' commits once.
//!
//! A block is known by its key, which says what tensors it is cut from, and by a digest of 128 bits.
//! The first worker to bring a block writes it into a cell, and others only note that cell, in the
//! same commit or a later one. So nothing is assumed to be equal or unchanged: a rank whose replica
//! differs gets a cell of its own. A cell is free once no keeper needs any commit that it is part of.

mod seats;
mod store;
mod table;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

use rankwatch_core::types::commit::{CommitId, Needed};
use serde::{Deserialize, Serialize};

pub use self::seats::MOST_SEATS;
use self::seats::Number;
pub use self::store::Writer;
use self::table::{Cell, Locked};
use crate::room::{self, Need};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Block {
    pub key: u64,
    pub length: u64,
    /// In how many versions it is expected to be needed at once.
    pub versions: usize,
}

/// A block, with its place in a commit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Placed {
    /// In the slot's list.
    pub index: usize,
    pub start: usize,
    pub block: Block,
}

impl Placed {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.block.length as usize
    }

    pub fn is_frozen(&self) -> bool {
        self.block.versions == 1
    }
}

/// Where a slot lists its commit's blocks.
pub struct Listing {
    pub slot: File,
    pub list_at: u64,
}

pub struct Pool {
    pub table: File,
    pub memory: File,
}

/// A worker's use of the pool for one commit.
pub struct Visit<'a> {
    pub pool: &'a Pool,
    pub commit_id: CommitId,
    /// The worker's own. It may offload a commit of an earlier one.
    pub round: u32,
    /// Is asked during each wait for another worker.
    pub go_on: &'a dyn Fn() -> io::Result<()>,
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let table = crate::file("rankwatch-pool-table")?;
        table.set_len(seats::SIZE)?;
        Ok(Self { table, memory: crate::file("rankwatch-pool")? })
    }

    /// A keeper must have done this once before its worker uses the pool.
    pub fn publish(&self, seat: usize, needed: &Needed) -> io::Result<()> {
        seats::publish(&self.table, seat, needed)
    }
}

impl Visit<'_> {
    fn commit(&self) -> Number {
        seats::number(self.commit_id)
    }

    /// Also removes the cells that have been left behind by a State that changed.
    fn lock(&self, blocks: &[Block]) -> io::Result<Locked<'_>> {
        let mut table = Locked::new(&self.pool.table, self.round, self.go_on)?;
        for index in blocks.iter().flat_map(|block| table.of_key(block.key)).collect::<Vec<_>>() {
            if !table.is_being_written(index) {
                table.cells[index].wanted = table.cells[index].wanted.max(self.commit());
            }
        }
        for index in 0..table.cells.len() {
            if table.is_outdated(index) {
                table.remove(index, &self.pool.memory)?;
            }
        }
        Ok(table)
    }

    /// Adds a cell for each, or none at all.
    fn grow(&self, table: &mut Locked, blocks: &[Block], need: Need) -> io::Result<Vec<usize>> {
        let mut end = self.pool.memory.metadata()?.len().next_multiple_of(table::capacity(1));
        self.pool.memory.set_len(end)?;
        let mut cells = Vec::new();
        for block in blocks {
            cells.push(Cell::new(block.key, end, block.length, self.commit()));
            end += table::capacity(block.length);
        }
        room::grow(Path::new(room::PROC), &[self.pool.memory.as_fd()], end, need)?;
        Ok(cells.into_iter().map(|cell| table.add(cell)).collect())
    }

    /// Sees that there is a cell for each version of each block. Returns how many bytes that took.
    pub fn reserve(&self, blocks: &[Block], need: Need) -> io::Result<u64> {
        let mut table = self.lock(blocks)?;
        let missing = blocks.iter().flat_map(|block| {
            std::iter::repeat_n(
                *block,
                block.versions.saturating_sub(table.of_key(block.key).len()),
            )
        });
        let missing: Vec<_> = missing.collect();
        self.grow(&mut table, &missing, need)?;
        table.close()?;
        Ok(missing.iter().map(|block| table::capacity(block.length)).sum())
    }

    /// Gives back the free cells beyond that.
    pub fn trim(&self, blocks: &[Block]) -> io::Result<()> {
        let mut table = self.lock(blocks)?;
        blocks.iter().try_for_each(|block| self.trim_block(&mut table, block, Number::MAX))?;
        table.close()
    }

    /// Only those go that have been in no commit since `since`.
    fn trim_block(&self, table: &mut Locked, block: &Block, since: Number) -> io::Result<()> {
        let cells = table.of_key(block.key);
        let is_idle = |index: &&usize| table.is_free(**index) && table.cells[**index].last < since;
        let idle = cells.iter().filter(is_idle).take(cells.len().saturating_sub(block.versions));
        let idle: Vec<_> = idle.copied().collect();
        idle.into_iter().try_for_each(|index| table.remove(index, &self.pool.memory))
    }
}
