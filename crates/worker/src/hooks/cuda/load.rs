//! Takes a commit's tensors from the host to a GPU.
//!
//! Pinning the commit would take longer than the copy does. So several threads read it into small
//! pinned buffers, which together keep the bus busy.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rankwatch_memory::image::Image;
use rankwatch_memory::tensors::Tensors;

use crate::sys::driver::{self, failure};

/// It stays in the processor's cache until the GPU has fetched it.
const PIECE: usize = 2 << 20;

/// One is filled while the GPU reads the other.
struct Buffers {
    address: usize,
    stream: usize,
    events: [usize; 2],
}

impl Buffers {
    fn new() -> Result<Self, std::ffi::c_int> {
        let (stream, events) =
            (driver::new_stream()?, [driver::new_plain_event()?, driver::new_plain_event()?]);
        Ok(Self { address: driver::allocate_pinned(2 * PIECE)?, stream, events })
    }

    /// # Safety
    /// As for [`load`].
    unsafe fn carry(
        &self,
        turn: usize,
        piece: Range<usize>,
        from: (&Image, &Tensors),
    ) -> io::Result<()> {
        let (address, event) = (self.address + turn % 2 * PIECE, self.events[turn % 2]);
        driver::await_event(event).map_err(failure)?;
        // SAFETY: the buffer has room for a piece, and the GPU has read what was there.
        let room = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, piece.len()) };
        from.0.read_exact_at(room, piece.start as u64)?;
        for span in from.1.within(piece.clone()) {
            let source = address + span.offset - piece.start;
            // SAFETY: the caller answers for the tensor, and the buffer lasts until the stream's end.
            unsafe { driver::copy_to_device(span.address, source, span.length, self.stream) }
                .map_err(failure)?;
        }
        driver::record(event, self.stream).map_err(failure)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        driver::await_stream(self.stream);
        // SAFETY: the stream has ended.
        unsafe { driver::free_pinned(self.address) };
        self.events.into_iter().for_each(driver::destroy_event);
        driver::destroy_stream(self.stream);
    }
}

/// In the context that is current on this thread.
///
/// # Safety
/// The tensors must be allocated, and out of all other use, until it returns.
pub unsafe fn load(image: &Image, tensors: &Tensors) -> io::Result<()> {
    let context = driver::current_context();
    tensors.in_parallel(PIECE, |pieces| {
        driver::adopt_context(context);
        let buffers = Buffers::new().map_err(failure)?;
        for (turn, piece) in pieces.enumerate() {
            // SAFETY: the caller's promise.
            unsafe { buffers.carry(turn, piece, (image, tensors)) }?;
        }
        buffers.events.into_iter().try_for_each(driver::await_event).map_err(failure)
    })
}
