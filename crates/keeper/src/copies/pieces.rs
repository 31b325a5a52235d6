//! Cuts a slot into pieces that other slots are likely to have too, and names them by digest.
//!
//! A slot is a header, tensors, a JSON table of their places, and pickles. Each tensor begins a
//! piece, so equal tensors give equal pieces wherever they lie. Runs of pieces make groups, so that
//! a state of many tensors can be offered in few bytes.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rankwatch_memory::image::Image;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub const LARGEST_PIECE: usize = 1 << 20;
/// Enough for a state of a terabyte in a million tensors.
pub const MOST_PIECES: usize = 1 << 21;
pub const SMALLEST_GROUP: usize = 16;
pub const LARGEST_GROUP: usize = 256;

pub type Digest = [u8; 16];

pub fn digest(bytes: &[u8]) -> Digest {
    xxhash_rust::xxh3::xxh3_128(bytes).to_le_bytes()
}

pub fn invalid(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub digest: Digest,
    pub length: u32,
}

impl Content {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: digest(bytes), length: bytes.len() as u32 }
    }

    /// Reads the bytes that should be this content.
    pub fn read<'a>(
        &self,
        file: &dyn FileExt,
        offset: u64,
        room: &'a mut [u8],
    ) -> io::Result<&'a [u8]> {
        let bytes = &mut room[..self.length as usize];
        file.read_exact_at(bytes, offset)?;
        Ok(bytes)
    }

    pub fn check<'a>(&self, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        if Self::of(bytes) != *self {
            return Err(invalid("a piece of the commit does not match its digest"));
        }
        Ok(bytes)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Piece {
    pub content: Content,
    /// The unused bytes that follow. They hold whatever was there before, so they are left out.
    pub padding: u16,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Header {
    pub seal: u64,
    table_start: u64,
    table_size: u64,
    pickles_size: u64,
}

impl Header {
    pub const SIZE: usize = 32;

    pub fn read(file: &dyn FileExt, offset: u64) -> io::Result<Self> {
        let mut words = [[0; 8]; 4];
        file.read_exact_at(words.as_flattened_mut(), offset)?;
        let [seal, table_start, table_size, pickles_size] = words.map(u64::from_le_bytes);
        Ok(Self { seal, table_start, table_size, pickles_size })
    }

    pub fn end(&self) -> u64 {
        self.table_start.saturating_add(self.table_size).saturating_add(self.pickles_size)
    }
}

/// The pieces of one slot, in order.
pub struct Index {
    pub pieces: Vec<Piece>,
    /// Where each piece lies in the slot.
    pub offsets: Vec<u64>,
    pub size: u64,
    pub groups: Vec<(Digest, Range<usize>)>,
}

impl Index {
    pub fn new(pieces: Vec<Piece>) -> io::Result<Self> {
        let (mut offsets, mut size) = (Vec::with_capacity(pieces.len()), 0);
        let (mut groups, mut first) = (Vec::new(), 0);
        for (number, piece) in pieces.iter().enumerate() {
            offsets.push(size);
            size += u64::from(piece.content.length) + u64::from(piece.padding);
            // The digests say where a group ends, so one more tensor changes only its own group.
            let count = number + 1 - first;
            let may_end = count >= SMALLEST_GROUP && piece.content.digest[0] < 8;
            if may_end || count == LARGEST_GROUP || number + 1 == pieces.len() {
                groups.push((digest(&encode(&pieces[first..=number])?), first..number + 1));
                first = number + 1;
            }
        }
        Ok(Self { pieces, offsets, size, groups })
    }

    /// Reads a whole slot, unless `go_on` fails between two pieces.
    pub fn of_slot(
        slot: &Image,
        seal: u64,
        go_on: impl Fn() -> io::Result<()>,
    ) -> io::Result<Self> {
        let header = Header::read(slot, 0)?;
        if header.seal != seal || header.end() > slot.size()? {
            return Err(invalid("the slot does not hold that commit"));
        }
        let (mut pieces, mut room) = (Vec::new(), vec![0; LARGEST_PIECE]);
        for (span, padding) in tensor_spans(slot, &header)? {
            for start in span.clone().step_by(LARGEST_PIECE) {
                go_on()?;
                let end = span.end.min(start + LARGEST_PIECE as u64);
                let bytes = &mut room[..(end - start) as usize];
                slot.read_exact_at(bytes, start)?;
                let padding = if end == span.end { padding } else { 0 };
                pieces.push(Piece { content: Content::of(bytes), padding });
            }
        }
        let pickles = header.table_start + header.table_size;
        for span in [header.table_start..pickles, pickles..header.end()] {
            let bits = usual_bits(span.end - span.start);
            let mut start = span.start;
            while start < span.end {
                go_on()?;
                let bytes = &mut room[..(span.end - start).min(4 << bits) as usize];
                slot.read_exact_at(bytes, start)?;
                let content = Content::of(&bytes[..first_cut(bytes, bits)]);
                start += u64::from(content.length);
                pieces.push(Piece { content, padding: 0 });
            }
        }
        if pieces.len() > MOST_PIECES {
            return Err(invalid("the State has too many tensors"));
        }
        Self::new(pieces)
    }

    pub fn by_content(&self) -> HashMap<Content, u64> {
        self.pieces.iter().map(|piece| piece.content).zip(self.offsets.iter().copied()).collect()
    }

    pub fn by_group(&self) -> impl Iterator<Item = (Digest, &[Piece])> {
        self.groups.iter().map(|(digest, numbers)| (*digest, &self.pieces[numbers.clone()]))
    }
}

pub fn encode(value: &(impl Serialize + ?Sized)) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

/// A dtype, a shape, strides, a device and an offset.
#[derive(Deserialize)]
struct Place<'a>(&'a str, Vec<u64>, IgnoredAny, IgnoredAny, u64);

#[derive(Deserialize)]
struct Table<'a> {
    #[serde(borrow)]
    places: Vec<Place<'a>>,
}

impl Place<'_> {
    /// `None` for a dtype that is not listed here, which then loses nothing but its padding is sent.
    fn size(&self) -> Option<u64> {
        let item = match self.0 {
            "bool" | "int8" | "uint8" => 1,
            name if name.starts_with("float8_") => 1,
            "float16" | "bfloat16" | "int16" | "uint16" => 2,
            "float32" | "int32" | "uint32" | "complex32" => 4,
            "float64" | "int64" | "uint64" | "complex64" => 8,
            "complex128" => 16,
            _ => return None,
        };
        self.1.iter().try_fold(item, |size: u64, length| size.checked_mul(*length))
    }
}

/// All that lies before the table: the header and each tensor, with the padding after it.
fn tensor_spans(slot: &Image, header: &Header) -> io::Result<Vec<(Range<u64>, u16)>> {
    let mut text = vec![0; header.table_size as usize];
    slot.read_exact_at(&mut text, header.table_start)?;
    let table: Table = serde_json::from_slice(&text)?;
    let filled = table.places.iter().filter(|place| !place.1.contains(&0));
    let mut starts: Vec<_> = filled.map(|place| (place.4, place.size())).collect();
    starts.extend([(0, None), (header.table_start, None)]);
    starts.sort_unstable();
    if starts.last() != Some(&(header.table_start, None)) {
        return Err(invalid("a tensor lies beyond the slot's table"));
    }
    let span = |((start, size), (next, _)): (&(u64, Option<u64>), &(u64, _))| {
        let padding = size.and_then(|size| (next - start).checked_sub(size));
        let padding = padding.and_then(|padding| u16::try_from(padding).ok()).unwrap_or(0);
        (*start..next - u64::from(padding), padding)
    };
    Ok(starts.iter().zip(&starts[1..]).map(span).collect())
}

/// Text and pickles of this size are cut into pieces of about 2^bits bytes.
fn usual_bits(size: u64) -> u32 {
    (size >> 12).checked_ilog2().unwrap_or(0).clamp(12, LARGEST_PIECE.ilog2() - 2)
}

/// The last 64 bytes decide on a cut, so a longer number in a pickle does not move the later cuts.
fn first_cut(bytes: &[u8], bits: u32) -> usize {
    let mut rolling = 0u64;
    for (index, byte) in bytes.iter().enumerate() {
        let spread = (u64::from(*byte) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        rolling = (rolling << 1).wrapping_add(spread ^ spread >> 29);
        if rolling >> (64 - bits) == 0 && index >> (bits - 3) > 0 {
            return index + 1;
        }
    }
    bytes.len()
}
