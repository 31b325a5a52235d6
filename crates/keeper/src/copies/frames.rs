//! What a sender and its holder say for one commit.
//!
//! 1. The sender makes an [`Offer`].
//! 2. The holder wants the groups that it does not know, and gets a frame of pieces for each.
//! 3. The holder wants the pieces that it lacks, and gets a frame of bytes for each.
//! 4. The holder says [`Answer::Held`].
//!
//! The holder may put the sender off in place of any answer.

use std::io;

use rankwatch_core::types::commit::CommitId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::pieces::{Digest, LARGEST_GROUP, MOST_PIECES, SMALLEST_GROUP, invalid};
use crate::secure::Stream;

pub const LARGEST_OFFER: usize = 64 + size_of::<Digest>() * (MOST_PIECES / SMALLEST_GROUP + 1);
pub const LARGEST_LIST: usize = 8 + 24 * LARGEST_GROUP;

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub commit_id: CommitId,
    pub groups: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The numbers of groups or of pieces, in rising order.
    Wants(Vec<u32>),
    Held,
    /// The holder has not pinned that commit, or not released an earlier one.
    NotYet,
    NoMemory,
}

pub trait Frames {
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;
    /// Fails for a frame of more than `most` bytes.
    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>>;
    fn receive_into(&mut self, room: &mut [u8]) -> io::Result<usize>;
}

impl Frames for Stream {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        Stream::send(self, frame)
    }

    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>> {
        Stream::receive(self, most)
    }

    fn receive_into(&mut self, room: &mut [u8]) -> io::Result<usize> {
        Stream::receive_into(self, room)
    }
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(frame) {
        Ok((value, [])) => Ok(value),
        _ => Err(invalid("a frame is malformed")),
    }
}
