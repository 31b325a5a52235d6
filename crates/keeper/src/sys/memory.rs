//! The memory that outlives workers: the slots for commits, and the list of imports.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rankwatch_core::types::commit::Slot;

use crate::sys::or_log::OrLog;

pub fn file(name: &str) -> io::Result<File> {
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    file.set_permissions(Permissions::from_mode(0o600)).or_log("make shared memory private");
    Ok(file)
}

pub struct Memory {
    /// Workers note their slow imports here, for the fork server to follow.
    pub imports: File,
    /// One holds the last good commit, one is being written, and a saver may be reading a third.
    /// The last two are for copies on other hosts. A slot is empty until a worker grows it.
    pub slots: Vec<File>,
}

impl Memory {
    pub fn new(saves: bool) -> io::Result<Self> {
        let imports = file("rankwatch-imports")?;
        fcntl(&imports, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        let slots = (0..4 + usize::from(saves)).map(|_| file("rankwatch-slot"));
        Ok(Self { imports, slots: slots.collect::<io::Result<_>>()? })
    }

    pub fn is_sealed(&self, slot: Slot, seal: u64) -> bool {
        let mut found = [0; 8];
        let read = self.slots.get(usize::from(slot)).map(|file| file.read_exact_at(&mut found, 0));
        matches!(read, Some(Ok(()))) && found == seal.to_le_bytes()
    }
}
