//! Reads a commit as one run of bytes, wherever its parts lie.
//!
//! Its blocks in the pool come after its other tensors and before its table. The slot leaves them
//! out, and lists them after the pickles. `_state/memory/layout.py` writes all but that list.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::mapping;
use crate::room::{self, Need};

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    _seal: u64,
    table_start: u64,
    table_size: u64,
    pickles_size: u64,
    /// These two are zero in a slot that has all of its commit, and so in any image.
    blocks_start: u64,
    blocks: u64,
}

const ABOUT_BLOCKS: Range<u64> = 32..48;

/// An entry of the list.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Listed {
    length: u64,
    in_pool_at: u64,
}

/// Notes where a commit's block lies in the pool. The list starts at `list_at` in the slot.
pub fn list(slot: &File, list_at: u64, index: usize, in_pool: Range<u64>) -> io::Result<()> {
    let entry = Listed { length: in_pool.end - in_pool.start, in_pool_at: in_pool.start };
    slot.write_all_at(entry.as_bytes(), list_at + (index * size_of::<Listed>()) as u64)
}

/// For a block that is only in GPU memory. Reading it fails.
pub fn list_as_absent(slot: &File, list_at: u64, index: usize, length: u64) -> io::Result<()> {
    const BEYOND_ANY_POOL: u64 = 1 << 50;
    list(slot, list_at, index, BEYOND_ANY_POOL..BEYOND_ANY_POOL + length)
}

struct Extent {
    range: Range<u64>,
    is_in_pool: bool,
    /// In its file.
    offset: u64,
}

pub struct Image {
    pub slot: File,
    /// The pool's memory, if the commit has blocks there.
    pool: Option<File>,
    extents: Vec<Extent>,
}

impl From<File> for Image {
    /// For a slot that has all of its commit.
    fn from(slot: File) -> Self {
        let extents = vec![Extent { range: 0..u64::MAX, is_in_pool: false, offset: 0 }];
        Self { slot, pool: None, extents }
    }
}

impl Image {
    /// The slot must be sealed.
    pub fn open(slot: File, pool: Option<&File>) -> io::Result<Self> {
        let mut header = Header::new_zeroed();
        slot.read_exact_at(header.as_mut_bytes(), 0)?;
        if header.blocks == 0 {
            return Ok(slot.into());
        }
        let invalid = || io::Error::new(ErrorKind::InvalidData, "a commit's blocks are not there");
        let (pool, size) = (pool.ok_or_else(invalid)?.try_clone()?, slot.metadata()?.len());
        let rest = header.table_size.saturating_add(header.pickles_size);
        if header.blocks.max(header.blocks_start).max(rest) > size {
            return Err(invalid());
        }
        let mut listed = vec![Listed::new_zeroed(); header.blocks as usize];
        slot.read_exact_at(listed.as_mut_bytes(), header.blocks_start + rest)?;
        let (mut extents, mut end) = (Vec::new(), 0u64);
        let mut add = |length, is_in_pool, offset| {
            let start = end;
            end = end.saturating_add(length);
            extents.push(Extent { range: start..end, is_in_pool, offset });
        };
        add(header.blocks_start, false, 0);
        listed.iter().for_each(|block| add(block.length, true, block.in_pool_at));
        add(rest, false, header.blocks_start);
        let image = Self { slot, pool: Some(pool), extents };
        let fits = image.size()? == header.table_start.saturating_add(rest);
        if fits { Ok(image) } else { Err(invalid()) }
    }

    /// The commit may be shorter.
    pub fn size(&self) -> io::Result<u64> {
        match (&self.pool, self.extents.last()) {
            (Some(_), Some(last)) => Ok(last.range.end),
            _ => Ok(self.slot.metadata()?.len()),
        }
    }

    fn file_of(&self, extent: &Extent) -> &File {
        self.pool.as_ref().filter(|_| extent.is_in_pool).unwrap_or(&self.slot)
    }

    /// A slot that has all of the commit. That takes new memory if some is in the pool.
    pub fn into_whole(self) -> io::Result<File> {
        if self.pool.is_none() {
            return Ok(self.slot);
        }
        let (whole, size) = (crate::file("rankwatch-whole")?, self.size()?);
        room::grow(Path::new(room::PROC), &[whole.as_fd()], size, Need::Required)?;
        let mut room = vec![0; 1 << 20];
        for offset in (0..size).step_by(room.len()) {
            let length = room.len().min((size - offset) as usize);
            self.read_exact_at(&mut room[..length], offset)?;
            whole.write_all_at(&room[..length], offset)?;
        }
        Ok(whole)
    }

    /// Maps a commit that has blocks in the pool. What is written there stays in this process.
    ///
    /// # Safety
    /// The caller must own a mapping at `address` of the commit's size, whose contents this replaces.
    pub unsafe fn map_over(&self, address: usize) -> io::Result<()> {
        self.extents.iter().try_for_each(|extent| {
            let Range { start, end } = extent.range;
            let source = Some((self.file_of(extent).as_fd(), extent.offset));
            let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: the caller's promise.
            unsafe { mapping::map(address + start as usize, (end - start) as usize, flags, source) }
                .map(drop)
        })
    }
}

impl FileExt for Image {
    fn read_at(&self, room: &mut [u8], at: u64) -> io::Result<usize> {
        let index = self.extents.partition_point(|extent| extent.range.end <= at);
        let Some(extent) = self.extents.get(index) else { return Ok(0) };
        let length = (room.len() as u64).min(extent.range.end - at) as usize;
        let from = extent.offset + (at - extent.range.start);
        let read = self.file_of(extent).read_at(&mut room[..length], from)?;
        if self.pool.is_some() {
            let [start, end] =
                [ABOUT_BLOCKS.start, ABOUT_BLOCKS.end].map(|edge| edge.saturating_sub(at) as usize);
            room[start.min(read)..end.min(read)].fill(0);
        }
        Ok(read)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_with_blocks_reads_as_one_without() {
        let (slot, pool) = (crate::file("slot").unwrap(), crate::file("pool").unwrap());
        let header = |blocks_start, blocks| [7u64, 59, 2, 3, blocks_start, blocks];
        slot.write_all_at(&[header(52, 2).as_bytes(), b"own.[]pkl"].concat(), 0).unwrap();
        pool.write_all_at(b"two.....one.", 0).unwrap();
        list(&slot, 57, 0, 8..12).unwrap();
        list(&slot, 57, 1, 0..3).unwrap();
        assert!(Image::open(slot.try_clone().unwrap(), None).is_err());
        let whole = Image::open(slot, Some(&pool)).unwrap().into_whole().unwrap();
        let (image, mut found) = (Image::open(whole, None).unwrap(), [0; 64]);
        image.read_exact_at(&mut found, 0).unwrap();
        assert_eq!(found[..], [header(0, 0).as_bytes(), b"own.one.two[]pkl"].concat());
    }
}
