//! Digests spans of a slot, on several threads if they are large.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread;

use xxhash_rust::xxh3::xxh3_64;

use crate::sys::or_log::OrLog;

/// It stays in the processor's cache between the read and the hash. A mapping would spare that
/// copy, but its pages would count towards the keeper's memory, and draw the OOM killer.
const PIECE: u64 = 256 << 10;
const BYTES_FOR_A_THREAD: u64 = 32 << 20;
const MOST_THREADS: u64 = 16;

pub fn size(spans: &[Range<u64>]) -> u64 {
    spans.iter().map(|span| span.end.saturating_sub(span.start)).sum()
}

/// The host's cores are shared among so many `ranks`.
pub fn threads_for(spans: &[Range<u64>], ranks: u64) -> u64 {
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    (size(spans) / BYTES_FOR_A_THREAD).min(cores / ranks.max(1)).clamp(1, MOST_THREADS)
}

/// A span's digest depends only on its bytes.
pub fn of_spans(
    slot: &(impl FileExt + Sync),
    spans: &[Range<u64>],
    threads: u64,
) -> io::Result<Vec<u64>> {
    let pieces: Vec<_> = (spans.iter().enumerate())
        .flat_map(|(number, span)| span.clone().step_by(PIECE as usize).map(move |at| (number, at)))
        .collect();
    let digests: Vec<_> = spans.iter().map(|_| AtomicU64::new(0)).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        let mut room = vec![0; size(spans).min(PIECE) as usize];
        while let Some(&(number, at)) = pieces.get(next.fetch_add(1, Relaxed)) {
            let span = &spans[number];
            let bytes = &mut room[..(span.end - at).min(PIECE) as usize];
            slot.read_exact_at(bytes, at)?;
            let placed = [xxh3_64(bytes), at - span.start].map(u64::to_le_bytes);
            digests[number].fetch_add(xxh3_64(placed.as_flattened()), Relaxed);
        }
        io::Result::Ok(())
    };
    thread::scope(|scope| {
        let mut helpers = Vec::new();
        for _ in 1..threads {
            let started = thread::Builder::new().spawn_scoped(scope, work);
            started.map(|helper| helpers.push(helper)).or_log("start a thread for digests");
        }
        let panicked = |_| Err(io::Error::other("a thread has panicked"));
        work()?;
        helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or_else(panicked))
    })?;
    Ok(digests.into_iter().map(AtomicU64::into_inner).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::memory;

    #[test]
    fn a_digest_follows_each_byte_and_not_the_place_or_the_threads() {
        let (slot, length) = (memory::file("slot").unwrap(), 2 * PIECE + 5);
        let spans = [3..3 + length, 4 * PIECE..4 * PIECE + length];
        let bytes: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
        spans.iter().for_each(|span| slot.write_all_at(&bytes, span.start).unwrap());
        let clean = of_spans(&slot, &spans, 1).unwrap();
        assert_eq!(clean[0], clean[1]);
        assert_eq!(of_spans(&slot, &spans, 4).unwrap(), clean);
        for index in [0, PIECE - 1, PIECE, length - 1] {
            let (byte, at) = (bytes[index as usize], spans[1].start + index);
            slot.write_all_at(&[byte ^ 1], at).unwrap();
            let flipped = of_spans(&slot, &spans, 2).unwrap();
            assert!(flipped[0] == clean[0] && flipped[1] != clean[1]);
            slot.write_all_at(&[byte], at).unwrap();
        }
        assert!(of_spans(&slot, &[0..1, 0..9 * PIECE], 2).is_err());
    }
}
