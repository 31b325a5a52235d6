//! Another rank's commit, as its holder has it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rankwatch_memory::room::{self, Need};

use super::pieces::{Header, Index, LARGEST_PIECE, invalid};
use super::pin::Pin;
use crate::sys::memory;

/// Where the holder has a piece.
#[derive(Clone, Copy)]
pub enum Source {
    OwnSlot(u64),
    Buffer(u64),
}

pub struct Held {
    pub(super) own: Arc<Pin>,
    pub(super) buffer: Arc<File>,
    pub(super) index: Index,
    pub(super) sources: Vec<Source>,
}

impl Held {
    fn locate(&self, number: usize) -> (&dyn FileExt, u64) {
        match self.sources[number] {
            Source::OwnSlot(offset) => (&self.own.slot, offset),
            Source::Buffer(offset) => (&*self.buffer, offset),
        }
    }

    /// Whether the pieces are a slot of the right commit, and all of it.
    pub(super) fn check_header(&self) -> io::Result<()> {
        let first = self.index.pieces.first();
        if first.is_some_and(|piece| piece.content.length as usize >= Header::SIZE) {
            let (file, offset) = self.locate(0);
            let header = Header::read(file, offset)?;
            if (header.seal, header.end()) == (self.own.commit_id.seal(), self.index.size) {
                return Ok(());
            }
        }
        Err(invalid("the pieces are not a slot of that commit"))
    }

    /// That rank's sealed slot, in new memory, with every piece checked.
    ///
    /// It takes as long as copying the state does. It fails if the commit is released meanwhile.
    pub fn rebuild(&self) -> io::Result<File> {
        let slot = memory::file("rankwatch-rebuilt")?;
        room::grow(Path::new(room::PROC), &[slot.as_fd()], self.index.size, Need::Required)?;
        let mut room = vec![0; LARGEST_PIECE];
        for (number, piece) in self.index.pieces.iter().enumerate() {
            let (file, offset) = self.locate(number);
            let bytes = piece.content.read(file, offset, &mut room)?;
            self.own.check()?;
            slot.write_all_at(piece.content.check(bytes)?, self.index.offsets[number])?;
        }
        Ok(slot)
    }
}
