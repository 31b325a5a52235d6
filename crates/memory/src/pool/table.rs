//! The list of the pool's cells, which one worker at a time may change.
//!
//! A worker can be killed at any moment. So each cell is written in one call, and none relies on
//! another having been written.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::seats::{self, Needs, Number};
use crate::mapping::HUGE_PAGE;

pub(super) const POLL: Duration = Duration::from_micros(500);

/// A cell's state. Only its writer takes it from `WRITING`, and needs no lock for that.
const REMOVED: u8 = 0;
pub(super) const EMPTY: u8 = 1;
pub(super) const WRITING: u8 = 2;
pub(super) const WHOLE: u8 = 3;

/// Room for one block. Its size is such that none crosses a page of the table.
#[derive(Clone, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Cell {
    pub state: u8,
    _unused: [u8; 35],
    /// That of the worker that has written it last.
    pub round: u32,
    pub key: u64,
    pub offset: u64,
    pub length: u64,
    pub digest: u128,
    /// The commits that it is part of lie between these.
    pub first: Number,
    pub last: Number,
    /// The last commit that had a block of its key.
    pub wanted: Number,
}

impl Cell {
    pub fn new(key: u64, offset: u64, length: u64, wanted: Number) -> Self {
        Self { state: EMPTY, key, offset, length, wanted, ..Self::new_zeroed() }
    }
}

pub(super) fn capacity(length: u64) -> u64 {
    length.next_multiple_of(HUGE_PAGE)
}

fn place(index: usize) -> u64 {
    seats::SIZE + (index * size_of::<Cell>()) as u64
}

pub(super) fn set_state(table: &File, index: usize, state: u8) -> io::Result<()> {
    table.write_all_at(&[state], place(index))
}

/// Holds the lock. That belongs to the process, which must not close any descriptor of the table.
pub(super) struct Locked<'a> {
    file: &'a File,
    _own_turn: MutexGuard<'static, ()>,
    round: u32,
    needs: Needs,
    pub cells: Vec<Cell>,
    as_read: Vec<Cell>,
    by_key: HashMap<u64, Vec<usize>>,
    removed: Vec<usize>,
}

fn set_lock(file: &File, kind: i32) -> nix::Result<i32> {
    let whole = libc::flock { l_type: kind as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_SETLK(&whole))
}

impl<'a> Locked<'a> {
    pub fn new(file: &'a File, round: u32, go_on: &dyn Fn() -> io::Result<()>) -> io::Result<Self> {
        static THREADS: Mutex<()> = Mutex::new(());
        let _own_turn = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        let needs = loop {
            match set_lock(file, libc::F_WRLCK) {
                Err(Errno::EAGAIN | Errno::EACCES | Errno::EINTR) => go_on()?,
                Err(error) => return Err(error.into()),
                Ok(_) => break Needs::read(file),
            }
            std::thread::sleep(POLL);
        };
        let needs = needs.inspect_err(|_| unlock(file))?;
        let (cells, as_read, by_key, removed) = Default::default();
        let mut table = Self { file, _own_turn, round, needs, cells, as_read, by_key, removed };
        let count = (file.metadata()?.len() - seats::SIZE) as usize / size_of::<Cell>();
        table.cells = vec![Cell::new_zeroed(); count];
        file.read_exact_at(table.cells.as_mut_bytes(), seats::SIZE)?;
        table.as_read.clone_from(&table.cells);
        for (index, cell) in table.cells.iter().enumerate() {
            match cell.state {
                REMOVED => table.removed.push(index),
                _ => table.by_key.entry(cell.key).or_default().push(index),
            }
        }
        Ok(table)
    }

    pub fn of_key(&self, key: u64) -> Vec<usize> {
        self.by_key.get(&key).cloned().unwrap_or_default()
    }

    /// A restart comes only after all workers have gone, and ends any writing.
    pub fn is_being_written(&self, index: usize) -> bool {
        let cell = &self.cells[index];
        cell.state == WRITING && cell.round >= self.round
    }

    pub fn is_free(&self, index: usize) -> bool {
        let cell = &self.cells[index];
        let is_needed = cell.state == WHOLE && self.needs.any_of(cell.first..=cell.last);
        cell.state != REMOVED && !is_needed && !self.is_being_written(index)
    }

    /// Whether no commit that is needed had its key.
    pub fn is_outdated(&self, index: usize) -> bool {
        self.is_free(index) && !self.needs.any_of(0..=self.cells[index].wanted)
    }

    pub fn offsets(&self) -> Vec<u64> {
        self.cells.iter().filter(|cell| cell.state != REMOVED).map(|cell| cell.offset).collect()
    }

    pub fn add(&mut self, cell: Cell) -> usize {
        let index = self.removed.pop().unwrap_or(self.cells.len());
        self.by_key.entry(cell.key).or_default().push(index);
        match self.cells.get_mut(index) {
            Some(removed) => *removed = cell,
            None => self.cells.push(cell),
        }
        index
    }

    /// Its range is never used again, since a GPU may have the old pages pinned.
    pub fn remove(&mut self, index: usize, memory: &File) -> io::Result<()> {
        set_state(self.file, index, REMOVED)?;
        let cell = &mut self.cells[index];
        cell.state = REMOVED;
        self.by_key.entry(cell.key).or_default().retain(|other| *other != index);
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(memory, flags, cell.offset as i64, capacity(cell.length) as i64)?)
    }

    /// Writes what has changed.
    pub fn close(self) -> io::Result<()> {
        let is_changed = |(index, cell): &(usize, &Cell)| self.as_read.get(*index) != Some(cell);
        let mut changed = self.cells.iter().enumerate().filter(is_changed);
        changed.try_for_each(|(index, cell)| self.file.write_all_at(cell.as_bytes(), place(index)))
    }
}

fn unlock(file: &File) {
    if let Err(error) = set_lock(file, libc::F_UNLCK) {
        tracing::warn!(%error, "cannot unlock the pool");
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        unlock(self.file);
    }
}
