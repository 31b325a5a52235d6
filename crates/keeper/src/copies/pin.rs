//! A slot that the keeper will not have overwritten, until it says so.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rankwatch_core::types::commit::CommitId;
use rankwatch_memory::image::Image;

use super::pieces::{Header, Index, invalid};

pub struct Pin {
    pub commit_id: CommitId,
    pub slot: Image,
    released: AtomicBool,
    /// The sender and the holders share one pass over the slot.
    index: OnceLock<Result<Index, String>>,
}

impl Pin {
    pub fn new(commit_id: CommitId, slot: Image) -> Self {
        Self { commit_id, slot, released: AtomicBool::new(false), index: OnceLock::new() }
    }

    /// Must come before the worker is given the slot.
    pub fn release(&self) {
        self.released.store(true, SeqCst);
    }

    pub fn is_released(&self) -> bool {
        self.released.load(SeqCst)
    }

    /// Success proves that all that was read from the slot before is of this commit.
    pub fn check(&self) -> io::Result<()> {
        if self.is_released() { Err(io::Error::other("the commit was released")) } else { Ok(()) }
    }

    pub fn index(&self) -> io::Result<&Index> {
        let read = || {
            let seal = self.commit_id.seal();
            let index = Index::of_slot(&self.slot, seal, || self.check())?;
            // A worker breaks the seal before it writes anything else.
            if Header::read(&self.slot, 0)?.seal != seal {
                return Err(invalid("the slot was overwritten"));
            }
            self.check().map(|()| index)
        };
        let index = self.index.get_or_init(|| read().map_err(|error| error.to_string()));
        index.as_ref().map_err(|why| invalid(why))
    }
}
