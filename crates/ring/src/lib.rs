//! The memory that a worker shares with its keeper: its recent calls and its signs of life.
//!
//! It is a `memfd`, so it needs no room in `/dev/shm`, and it outlives the worker. The GPU writes
//! into it too, which is how the start and end of an NCCL call become known.

mod memory;
mod reader;
mod record;
mod slot;
mod waits;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rankwatch_core::types::call::{Call, GpuWait, Progress};

pub use memory::Ring;
pub use reader::{Change, Reader};
pub use slot::{CallSlot, Flag};
pub use waits::Waiting;

pub const SLOTS: usize = 8192;
/// How many slots with open calls a new call steps over before it overwrites one.
const PROBES: u64 = 64;

#[repr(C)]
pub struct Shared {
    /// The latest call id whose slot is written.
    head: AtomicU64,
    heartbeat: AtomicU64,
    gpu_waits: waits::Waits,
    /// Python's identity of the thread that issues the collectives.
    pub issuer: AtomicU64,
    slots: [CallSlot; SLOTS],
}

impl Shared {
    pub fn slot(&self, call_id: u64) -> &CallSlot {
        &self.slots[call_id as usize % SLOTS]
    }

    pub fn slots(&self) -> &[CallSlot] {
        &self.slots
    }

    /// Records a call as `Calling`, and returns its call id. Callers take turns.
    pub fn publish(&self, call: Call) -> u64 {
        let next = self.head.load(Relaxed) + 1;
        let free = (next..next + PROBES).find(|&call_id| !self.slot(call_id).is_open());
        let call_id = free.unwrap_or(next);
        self.slot(call_id).write(&Call { call_id, ..call }, Progress::Calling);
        self.head.store(call_id, Release);
        call_id
    }

    pub fn head(&self) -> u64 {
        self.head.load(Acquire)
    }

    pub fn beat(&self) {
        self.heartbeat.fetch_add(1, Release);
    }

    /// Zero until the worker holds its life lock.
    pub fn heartbeat(&self) -> u64 {
        self.heartbeat.load(Acquire)
    }

    /// Notes what a thread waits for inside CUDA, until the result is dropped.
    pub fn begin_gpu_wait(&self, thread: u64, wait: GpuWait) -> Option<Waiting<'_>> {
        self.gpu_waits.begin(thread, wait)
    }

    /// What the issuer waits for. A thread that saves or prefetches says nothing about the script.
    pub fn gpu_wait(&self) -> Option<GpuWait> {
        self.gpu_waits.of(self.issuer.load(Relaxed))
    }
}
