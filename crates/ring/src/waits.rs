//! What each thread of the worker waits for inside CUDA.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rankwatch_core::types::call::GpuWait;

/// How many threads can be on record as waiting at once.
const ENTRIES: usize = 64;

#[repr(C)]
struct Entry {
    /// Zero while the entry is free.
    thread: AtomicU64,
    wait: AtomicU64,
}

#[repr(C)]
pub(crate) struct Waits([Entry; ENTRIES]);

pub struct Waiting<'a>(&'a Entry);

impl Waits {
    pub(crate) fn begin(&self, thread: u64, wait: GpuWait) -> Option<Waiting<'_>> {
        let claim =
            |entry: &&Entry| entry.thread.compare_exchange(0, thread, Acquire, Relaxed).is_ok();
        let entry = self.0.iter().find(claim)?;
        let word = match wait {
            GpuWait::Device => 1,
            GpuWait::Event => 2,
            GpuWait::Stream(stream) => stream.saturating_add(3),
        };
        entry.wait.store(word, Release);
        Some(Waiting(entry))
    }

    pub(crate) fn of(&self, thread: u64) -> Option<GpuWait> {
        self.0.iter().find_map(|entry| {
            let is_its = || entry.thread.load(Acquire) == thread;
            match is_its().then(|| entry.wait.load(Acquire)).filter(|_| is_its())? {
                0 => None,
                1 => Some(GpuWait::Device),
                2 => Some(GpuWait::Event),
                word => Some(GpuWait::Stream(word - 3)),
            }
        })
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.wait.store(0, Relaxed);
        self.0.thread.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Ring;

    #[test]
    fn another_threads_wait_neither_replaces_nor_ends_the_issuers() {
        let (ring, _) = Ring::create().unwrap();
        ring.issuer.store(7, Relaxed);
        let other = ring.begin_gpu_wait(8, GpuWait::Device);
        assert_eq!(ring.gpu_wait(), None);
        let own = ring.begin_gpu_wait(7, GpuWait::Stream(0));
        drop((other, ring.begin_gpu_wait(9, GpuWait::Event)));
        assert_eq!(ring.gpu_wait(), Some(GpuWait::Stream(0)));
        drop(own);
        assert_eq!(ring.gpu_wait(), None);
    }
}
