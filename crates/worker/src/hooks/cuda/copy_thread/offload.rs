//! Takes a commit out of its GPU slot: to the host as the keeper orders, or into a new worker.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rankwatch_core::types::commit::Slot;
use rankwatch_memory::image::Image;
use rankwatch_memory::pool::{Listing, Pool};
use rankwatch_memory::room::{self, Need};
use rankwatch_memory::tensors::{Span, Tensors};

use super::bus::{Bus, Destination};
use super::gpu_slots::{self, Notes};
use super::scan::{Area, Scanner};
use crate::hooks::cuda::load::load;
use crate::state::lag::Offload;
use crate::sys::driver::{self, failure};

const SEAL_SIZE: u64 = 8;

/// `descriptor` is the script's own for the target.
pub(super) fn to_host(
    bus: &mut Bus,
    Offload { commit_id, source, .. }: Offload,
    (descriptor, pool): (RawFd, Option<Arc<Pool>>),
) -> io::Result<()> {
    let (buffer, from) = (gpu_slots::buffer(source)?, gpu_slots::file(source)?);
    let Notes { parts, digests, list, .. } = buffer.notes()?;
    // SAFETY: a worker's slots are open for as long as it lives.
    let slot = File::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
    room::grow(Path::new(room::PROC), &[slot.as_fd()], from.metadata()?.len(), Need::Required)?;
    slot.write_all_at(&[0; SEAL_SIZE as usize], 0)?;
    for range in [SEAL_SIZE..parts.own.start as u64, parts.own.end as u64..list.end] {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        from.read_exact_at(&mut bytes, range.start)?;
        slot.write_all_at(&bytes, range.start)?;
    }
    let (listing, seal) = (Listing { slot, list_at: list.start }, commit_id.seal());
    let to = Destination { descriptor, listing, pool, commit_id, seal };
    bus.unstage(&to, (&parts, &digests), buffer.memory.address)?;
    to.seal()
}

/// Fills the tensors, and checks them against the digests that were made at the commit: a bad
/// kernel may have written anywhere since.
///
/// # Safety
/// The tensors must be all that the commit has on this GPU, in its order. They must be allocated,
/// and out of all other use, until it returns.
pub(super) unsafe fn to_tensors(
    (scanner, bus): (&mut Scanner, &mut Bus),
    (source, image): (Slot, &Image),
    tensors: Vec<Span>,
) -> io::Result<()> {
    let (buffer, stream) = (gpu_slots::buffer(source)?, bus.stream);
    let Notes { parts, digests_at, .. } = buffer.notes()?;
    let (sorted, mut frozen) = (Tensors::new(tensors.clone()), Vec::new());
    for Area { range, staged_at } in parts.areas(Some(buffer.memory.address)) {
        let Some(address) = staged_at else {
            frozen.extend(sorted.within(range));
            continue;
        };
        for Span { address: to, length, offset } in sorted.within(range.clone()) {
            let from = address + offset - range.start;
            // SAFETY: the caller's promise, and the area lies in the buffer.
            unsafe { driver::copy_on_device(to, from, length, stream) }.map_err(failure)?;
        }
    }
    if !frozen.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { load(image, &Tensors::new(frozen)) }?;
    }
    // SAFETY: the caller's promise, and the launch is waited for.
    unsafe { scanner.launch(&tensors, &parts.areas(None), Vec::new(), stream) }.map_err(failure)?;
    bus.finish()?;
    let found: Vec<_> = scanner.digests().flat_map(u64::to_le_bytes).collect();
    let mut expected = vec![0; found.len()];
    image.read_exact_at(&mut expected, digests_at)?;
    let damaged = || io::Error::new(ErrorKind::InvalidData, "something has written over it");
    if found == expected { Ok(()) } else { Err(damaged()) }
}
