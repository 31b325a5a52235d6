//! The host memory that holds commits, as keepers and workers both use it.
//!
//! Each rank has slots of its own. What may be equal on several ranks, or in several commits, lies
//! in the host's [`pool`] instead, and an [`image`] reads the two as one.

pub mod cgroup;
pub mod gpu_slots;
pub mod host;
pub mod image;
pub mod mapping;
pub mod pool;
pub mod room;
pub mod tensors;

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use nix::sys::memfd::{MFdFlags, memfd_create};

/// An empty file in memory, which only this user can open.
pub fn file(name: &str) -> io::Result<File> {
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    if let Err(error) = file.set_permissions(Permissions::from_mode(0o600)) {
        tracing::debug!(%error, "cannot make shared memory private");
    }
    Ok(file)
}
