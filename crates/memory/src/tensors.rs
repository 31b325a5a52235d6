//! Where a commit's tensors are in a process, and where in the commit.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use crate::room;

/// More do not read memory any faster.
const MOST_THREADS: usize = 8;

/// Bytes of a tensor that has no gaps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub address: usize,
    pub length: usize,
    /// In the commit.
    pub offset: usize,
}

pub struct Tensors(Vec<Span>);

impl Tensors {
    /// No two may overlap in the commit.
    pub fn new(mut spans: Vec<Span>) -> Self {
        spans.retain(|span| span.length > 0);
        spans.sort_unstable_by_key(|span| span.offset);
        Self(spans)
    }

    pub fn extent(&self) -> Range<usize> {
        let ends = self.0.first().zip(self.0.last());
        ends.map(|(first, last)| first.offset..last.offset + last.length).unwrap_or_default()
    }

    /// What lies in this range of the commit.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = Span> {
        let first = self.0.partition_point(|span| span.offset + span.length <= range.start);
        self.0[first..].iter().take_while(move |span| span.offset < range.end).map(move |span| {
            let offset = span.offset.max(range.start);
            let length = (span.offset + span.length).min(range.end) - offset;
            Span { address: span.address + offset - span.offset, length, offset }
        })
    }

    /// Cuts the part of the commit that has these tensors into pieces of this size. Several threads
    /// of this rank's share of the cores each `work` through some.
    pub fn in_parallel(
        &self,
        size: usize,
        work: impl Fn(&mut dyn Iterator<Item = Range<usize>>) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let Range { start, end } = self.extent();
        let pieces = (start..end).step_by(size).map(|start| start..end.min(start + size));
        let pieces: Vec<_> =
            pieces.filter(|one| self.within(one.clone()).next().is_some()).collect();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / room::local_ranks().max(1) as usize).min(pieces.len() / 4);
        let next = AtomicUsize::new(0);
        let run =
            || work(&mut std::iter::from_fn(|| pieces.get(next.fetch_add(1, Relaxed)).cloned()));
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, run);
            let helpers: Vec<_> = (0..threads.clamp(1, MOST_THREADS)).flat_map(spawn).collect();
            if helpers.is_empty() {
                return run();
            }
            let panicked = |_| Err(io::Error::other("a thread has panicked"));
            helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or_else(panicked))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_the_parts_of_tensors_that_lie_in_it() {
        let span = |address, length, offset| Span { address, length, offset };
        let tensors = Tensors::new(vec![span(900, 10, 64), span(100, 50, 0), span(7, 0, 64)]);
        assert_eq!(tensors.extent(), 0..74);
        let within = |range| tensors.within(range).collect::<Vec<_>>();
        assert_eq!(within(40..66), [span(140, 10, 40), span(900, 2, 64)]);
        assert_eq!(within(50..64), []);
    }
}
