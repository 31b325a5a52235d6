//! The GPU memory in which commits count while the host's copy lags. It outlives the worker.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rankwatch_core::protocol::wire::{self, Decoder};
use rankwatch_core::types::commit::{GPU_SLOTS, Slot};
use rankwatch_memory::gpu_slots::{GpuSlots, Kept};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::scan::Parts;
use crate::state::gpu::{self, Holder};
use crate::state::{keeper, lag};
use crate::sys::driver::{self, failure};
use crate::sys::exported::Exported;

/// How long an allocation of the script's waits for other ranks, before it fails.
const GIVING_WAY: Duration = Duration::from_secs(10);

static KEEPERS: OnceLock<GpuSlots> = OnceLock::new();
static BUFFERS: Mutex<BTreeMap<Slot, Arc<Buffer>>> = Mutex::new(BTreeMap::new());

/// What a GPU slot's commit needs to get to the host, which a later worker may see to.
#[derive(Serialize, Deserialize)]
pub(super) struct Notes {
    pub parts: Parts,
    /// Of each block.
    pub digests: Vec<u128>,
    pub digests_at: u64,
    /// Where the slot lists the blocks. Nothing comes after that.
    pub list: Range<u64>,
}

pub struct Buffer {
    pub(super) memory: Exported,
    context: usize,
    notes: File,
}

impl Buffer {
    pub(super) fn write_notes(&self, notes: &Notes) -> io::Result<()> {
        let frame = wire::encode(notes).map_err(io::Error::other)?;
        self.notes.write_all_at(&frame, 0)?;
        self.notes.set_len(frame.len() as u64)
    }

    pub(super) fn notes(&self) -> io::Result<Notes> {
        let (mut frame, mut decoder) =
            (vec![0; self.notes.metadata()?.len() as usize], Decoder::default());
        self.notes.read_exact_at(&mut frame, 0)?;
        decoder.feed(&frame);
        decoder.take().map_err(io::Error::other)?.ok_or(ErrorKind::UnexpectedEof.into())
    }
}

pub fn connect(slots: GpuSlots) {
    KEEPERS.get_or_init(|| slots);
}

fn keepers() -> io::Result<&'static GpuSlots> {
    KEEPERS.get().ok_or(ErrorKind::NotConnected.into())
}

pub fn file(slot: Slot) -> io::Result<&'static File> {
    keepers()?.file(slot).ok_or(ErrorKind::NotFound.into())
}

pub fn buffer(slot: Slot) -> io::Result<Arc<Buffer>> {
    let found = BUFFERS.lock().get(&slot).cloned();
    found.ok_or_else(|| io::Error::other("the keeper no longer holds that memory"))
}

/// Of each buffer.
pub fn sizes() -> Vec<usize> {
    BUFFERS.lock().values().map(|buffer| buffer.memory.size).collect()
}

fn hold(kept: Kept, memory: Exported) {
    let buffer = Buffer { memory, context: driver::current_context(), notes: kept.notes };
    BUFFERS.lock().insert(kept.slot, Arc::new(buffer));
    gpu::note_holding(Holder::GpuSlots, true);
}

/// Gives one more slot its buffer, in the context that is current on this thread.
pub fn add(size: usize) -> io::Result<()> {
    let free = GPU_SLOTS.into_iter().find(|slot| !BUFFERS.lock().contains_key(slot));
    let (slot, notes) =
        (free.ok_or(ErrorKind::OutOfMemory)?, rankwatch_memory::file("rankwatch-notes")?);
    let (memory, descriptor) = Exported::allocate(size).map_err(failure)?;
    let kept = Kept { slot, size: memory.size as u64, memory: descriptor, notes };
    keepers()?.keep(&kept)?;
    debug!(slot, size, "a GPU slot has its memory");
    hold(kept, memory);
    Ok(())
}

/// Maps the buffers that an earlier worker has left, in the same way.
pub fn inherit() -> io::Result<()> {
    let all = keepers()?.take_all();
    all.iter().try_for_each(|kept| keepers()?.keep(kept))?;
    for kept in all {
        let memory = Exported::import(kept.memory.as_fd(), kept.size as usize).map_err(failure)?;
        hold(kept, memory);
    }
    Ok(())
}

/// A free one, for the commit that this thread is in.
pub fn claim() -> Option<Slot> {
    lag::claim(BUFFERS.lock().keys().copied())
}

/// Frees all buffers, unless one is in use. Says whether there were any, and now are none.
pub fn release() -> bool {
    let mut buffers = BUFFERS.lock();
    if buffers.is_empty() || !lag::is_idle() {
        return false;
    }
    buffers.clear();
    drop(keepers().map(GpuSlots::take_all));
    debug!("freed the GPU slots");
    gpu::note_holding(Holder::GpuSlots, false);
    true
}

/// Frees what is held in this thread's context, once the hosts have caught up.
pub(super) fn make_room() -> bool {
    let context = driver::current_context();
    let is_here =
        keeper::get().is_some() && BUFFERS.lock().values().any(|buffer| buffer.context == context);
    is_here && lag::await_hosts(GIVING_WAY) && release()
}
