//! Moves tensors that are on the CPU into the pool, and out of a commit.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::Xxh3Default;

use crate::image::Image;
use crate::pool::{Listing, Placed, Visit, Writer};
use crate::tensors::{Span, Tensors};

/// # Safety
/// The span must be readable, and stay so for as long as the result is used.
unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(span.address as *const u8, span.length) }
}

struct FromHost<'a> {
    memory: &'a File,
    blocks: &'a [Placed],
    tensors: &'a Tensors,
}

impl Writer for FromHost<'_> {
    fn write(&mut self, block: usize, offset: u64) -> io::Result<()> {
        let range = self.blocks[block].range();
        self.tensors.within(range.clone()).try_for_each(|span| {
            // SAFETY: the caller of `store` answers for the tensors.
            let bytes = unsafe { bytes(span) };
            self.memory.write_all_at(bytes, offset + (span.offset - range.start) as u64)
        })
    }

    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the blocks' digests.
///
/// # Safety
/// The tensors must be readable until it returns.
pub unsafe fn store(
    visit: &Visit,
    listing: &Listing,
    blocks: &[Placed],
    tensors: &Tensors,
) -> io::Result<Vec<u128>> {
    let digest = |block: &Placed| {
        let mut hasher = Xxh3Default::new();
        for span in tensors.within(block.range()) {
            hasher.update(
                [span.offset - block.start, span.length].map(usize::to_le_bytes).as_flattened(),
            );
            // SAFETY: the caller's promise.
            hasher.update(unsafe { bytes(span) });
        }
        hasher.digest128()
    };
    let digests: Vec<_> = blocks.iter().map(digest).collect();
    let mut writer = FromHost { memory: &visit.pool.memory, blocks, tensors };
    visit.store_and_list(listing, blocks, &digests, &mut writer)?;
    Ok(digests)
}

/// # Safety
/// The tensors must be writable, and out of all other use, until it returns.
pub unsafe fn load(image: &Image, tensors: &Tensors) -> io::Result<()> {
    const PIECE: usize = 8 << 20;
    tensors.in_parallel(PIECE, |pieces| {
        pieces.flat_map(|piece| tensors.within(piece)).try_for_each(|span| {
            // SAFETY: the caller's promise, and no two pieces overlap.
            let room = unsafe { std::slice::from_raw_parts_mut(span.address as _, span.length) };
            image.read_exact_at(room, span.offset as u64)
        })
    })
}
