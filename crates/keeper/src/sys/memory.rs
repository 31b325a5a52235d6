//! The memory that outlives workers: the slots for commits, the list of imports, and compiled code.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankwatch_core::types::commit::Slot;
pub use rankwatch_memory::file;
use rankwatch_memory::gpu_slots::GpuSlots;
use rankwatch_memory::image::Image;
use rankwatch_memory::pool::Pool;

pub struct Memory {
    /// Workers note their slow imports here, for the fork server to follow.
    pub imports: File,
    /// What `torch.compile` has made in a worker, for a spare host.
    pub compiled: File,
    /// One holds the last good commit, one is being written, and a saver may be reading a third.
    /// The last two are for copies on other hosts. A slot is empty until a worker grows it.
    pub slots: Vec<File>,
    pub gpu_slots: GpuSlots,
    /// The host's, from the first State on.
    pub pool: Option<Pool>,
}

impl Memory {
    pub fn new(saves: bool) -> io::Result<Self> {
        let imports = file("rankwatch-imports")?;
        fcntl(&imports, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        let slots = (0..4 + usize::from(saves)).map(|_| file("rankwatch-slot"));
        let compiled = file("rankwatch-compiled")?;
        let (slots, gpu_slots) = (slots.collect::<io::Result<_>>()?, GpuSlots::new()?);
        Ok(Self { imports, compiled, slots, gpu_slots, pool: None })
    }

    pub fn imports_length(&self) -> u64 {
        self.imports.metadata().map_or(0, |file| file.len())
    }

    fn find(&self, slot: Slot) -> Option<&File> {
        self.slots.get(usize::from(slot)).or_else(|| self.gpu_slots.file(slot))
    }

    pub fn slot(&self, slot: Slot) -> io::Result<File> {
        self.find(slot).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Of the commit in a sealed slot.
    pub fn image(&self, slot: Slot) -> io::Result<Image> {
        Image::open(self.slot(slot)?, self.pool.as_ref().map(|pool| &pool.memory))
    }

    pub fn is_sealed(&self, slot: Slot, seal: u64) -> bool {
        let mut found = [0; 8];
        let read = self.find(slot).map(|file| file.read_exact_at(&mut found, 0));
        matches!(read, Some(Ok(()))) && found == seal.to_le_bytes()
    }
}
