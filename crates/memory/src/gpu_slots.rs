//! What a keeper holds for commits whose tensors stay in GPU memory.
//!
//! Workers send the descriptors of that memory to a socket, and nobody takes them out. So the memory
//! lasts as long as the keeper, which never loads CUDA, and a worker can free it without asking.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use rankwatch_core::types::commit::{GPU_SLOTS, Slot};
use zerocopy::IntoBytes;

/// One slot's memory on the GPU.
pub struct Kept {
    pub slot: Slot,
    pub size: u64,
    pub memory: OwnedFd,
    /// What the worker that offloads its commit must know.
    pub notes: File,
}

pub struct GpuSlots {
    sender: OwnedFd,
    receiver: OwnedFd,
    /// These have a hole where a slot on the host has the GPU's tensors.
    files: Vec<File>,
}

impl GpuSlots {
    pub const DESCRIPTORS: usize = 2 + (GPU_SLOTS.end - GPU_SLOTS.start) as usize;

    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixDatagram::pair()?;
        let files = GPU_SLOTS.map(|_| crate::file("rankwatch-gpu-slot"));
        let files = files.collect::<io::Result<_>>()?;
        Ok(Self { sender: sender.into(), receiver: receiver.into(), files })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.sender.as_fd(), self.receiver.as_fd()]
            .into_iter()
            .chain(self.files.iter().map(AsFd::as_fd))
    }

    pub fn from_descriptors([sender, receiver, files @ ..]: [OwnedFd; Self::DESCRIPTORS]) -> Self {
        Self { sender, receiver, files: files.into_iter().map(File::from).collect() }
    }

    pub fn file(&self, slot: Slot) -> Option<&File> {
        self.files.get(usize::from(slot.checked_sub(GPU_SLOTS.start)?))
    }

    pub fn keep(&self, kept: &Kept) -> io::Result<()> {
        let (words, descriptors) =
            ([kept.slot.into(), kept.size], [kept.memory.as_raw_fd(), kept.notes.as_raw_fd()]);
        let (bytes, rights) =
            ([IoSlice::new(words.as_bytes())], [ControlMessage::ScmRights(&descriptors)]);
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        sendmsg::<()>(self.sender.as_raw_fd(), &bytes, &rights, flags, None)?;
        Ok(())
    }

    /// Whatever is not kept again is freed, once no process has it mapped.
    pub fn take_all(&self) -> Vec<Kept> {
        std::iter::from_fn(|| self.take()).collect()
    }

    fn take(&self) -> Option<Kept> {
        let (mut words, mut room) = ([0u64; 2], nix::cmsg_space!([i32; 2]));
        let mut bytes = [IoSliceMut::new(words.as_mut_bytes())];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let socket = self.receiver.as_raw_fd();
        let message = recvmsg::<()>(socket, &mut bytes, Some(&mut room), flags).ok()?;
        let ControlMessageOwned::ScmRights(descriptors) = message.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the kernel has just made these for this process.
        let owned = descriptors.iter().map(|one| unsafe { OwnedFd::from_raw_fd(*one) });
        let [memory, notes] = owned.collect::<Vec<_>>().try_into().ok()?;
        Some(Kept { slot: words[0] as Slot, size: words[1], memory, notes: notes.into() })
    }
}
