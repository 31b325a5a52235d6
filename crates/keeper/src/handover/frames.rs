//! What a reader and a server say to each other.
//!
//! A request gets one reply. After [`Reply::Data`] come the bytes in chunks, and then a digest of
//! the request and the bytes. The digest is against mistakes: the stream proves who has sent it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::items::{Item, Items};
use crate::secure::Stream;
use crate::sys::memory;

const CHUNK: u64 = 256 << 10;
const LONGEST_MESSAGE: usize = 1024;
/// After this, a reader of what is only promised is told to ask again.
const PROMISE_WAIT: Duration = Duration::from_secs(1);

pub(super) trait Frames {
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;
    /// The next frame, which may have `most` bytes.
    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>>;
}

impl Frames for Stream {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        Stream::send(self, frame)
    }

    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>> {
        Stream::receive(self, most)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Span {
    /// All of an item, which may have so many bytes.
    Whole {
        most: u64,
    },
    Part {
        offset: u64,
        length: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Read { name: String, span: Span },
    Dismiss,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Data { length: u64 },
    Later,
    Absent,
    Dismissed,
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(message).map_err(io::Error::other)
}

fn decode<Message: DeserializeOwned>(frame: &[u8]) -> io::Result<Message> {
    match postcard::take_from_bytes(frame) {
        Ok((message, [])) => Ok(message),
        _ => Err(invalid("the other end sent something that rankwatch would not")),
    }
}

fn hasher_for(request: &[u8]) -> Xxh3Default {
    let mut hasher = Xxh3Default::new();
    hasher.update(request);
    hasher
}

/// Where each chunk begins, and its length.
fn chunks(length: u64) -> impl Iterator<Item = (u64, usize)> {
    (0..length).step_by(CHUNK as usize).map(move |at| (at, CHUNK.min(length - at) as usize))
}

/// Answers one request. A reader may have lost its place in the job while it was silent.
pub(super) fn answer(
    frames: &mut impl Frames,
    items: &Items,
    is_admitted: impl Fn() -> bool,
) -> io::Result<()> {
    let request = frames.receive(LONGEST_MESSAGE)?;
    if !is_admitted() {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "it is no member any more"));
    }
    let Request::Read { name, span } = decode(&request)? else {
        items.dismiss();
        return frames.send(&encode(&Reply::Dismissed)?);
    };
    let (file, size) = match items.get(&name, PROMISE_WAIT) {
        Some(Item::Ready { file, size }) => (file, size),
        Some(Item::Promised) => return frames.send(&encode(&Reply::Later)?),
        None => return frames.send(&encode(&Reply::Absent)?),
    };
    let (offset, length) = match span {
        Span::Whole { .. } => (0, size),
        Span::Part { offset, length } => (offset, length),
    };
    if offset.checked_add(length).is_none_or(|end| end > size) {
        return frames.send(&encode(&Reply::Absent)?);
    }
    frames.send(&encode(&Reply::Data { length })?)?;
    let (mut hasher, mut room) = (hasher_for(&request), Vec::new());
    for (at, chunk_length) in chunks(length) {
        room.resize(chunk_length, 0);
        file.read_exact_at(&mut room, offset + at)?;
        hasher.update(&room);
        frames.send(&room)?;
    }
    frames.send(&hasher.digest128().to_le_bytes())
}

/// Returns new memory with the bytes, once they are checked, or `None` if they are only promised.
pub(super) fn read(frames: &mut impl Frames, name: &str, span: Span) -> io::Result<Option<File>> {
    let request = encode(&Request::Read { name: name.to_owned(), span })?;
    frames.send(&request)?;
    let length = match (decode(&frames.receive(LONGEST_MESSAGE)?)?, span) {
        (Reply::Data { length }, Span::Whole { most }) if length <= most => length,
        (Reply::Data { length }, Span::Part { length: asked, .. }) if length == asked => length,
        (Reply::Later, _) => return Ok(None),
        (Reply::Absent, _) => {
            return Err(io::Error::new(ErrorKind::NotFound, "it does not hold that any more"));
        }
        _ => return Err(invalid("it offers something other than what was asked for")),
    };
    let (file, mut hasher) = (memory::file("rankwatch-handover")?, hasher_for(&request));
    for (at, chunk_length) in chunks(length) {
        let chunk = frames.receive(chunk_length)?;
        if chunk.len() != chunk_length {
            return Err(invalid("what it sent is cut short"));
        }
        hasher.update(&chunk);
        file.write_all_at(&chunk, at)?;
    }
    if frames.receive(size_of::<u128>())? != hasher.digest128().to_le_bytes() {
        return Err(invalid("what it sent fails its digest"));
    }
    Ok(Some(file))
}

pub(super) fn dismiss(frames: &mut impl Frames) -> io::Result<()> {
    frames.send(&encode(&Request::Dismiss)?)?;
    frames.receive(LONGEST_MESSAGE).map(drop)
}
