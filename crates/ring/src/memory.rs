//! Maps the shared memory, and keeps the lock that tells of a worker's death.

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Deref;

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Shared;

#[repr(C)]
struct Layout {
    /// Robust, and held by a thread of the worker. The kernel releases it before it frees the
    /// worker's memory, whereas `waitpid` and closed sockets only tell afterwards: a second later
    /// for 4 GiB.
    life: UnsafeCell<libc::pthread_mutex_t>,
    shared: Shared,
}

const SIZE: usize = size_of::<Layout>().next_multiple_of(64 << 10);

pub struct Ring(MmapRaw);

fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

impl Ring {
    /// Makes a new ring, and the file through which a worker opens it.
    pub fn create() -> io::Result<(Self, File)> {
        let file = File::from(memfd_create("rankwatch-ring", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(SIZE as u64)?;
        let ring = Self::open(&file)?;
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initialises the attributes, and nobody else has the mutex yet.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))?;
            check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST))?;
            check(libc::pthread_mutex_init(ring.layout().life.get(), attributes))?;
        }
        Ok((ring, file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() != SIZE {
            return Err(io::Error::other("the ring belongs to another version of rankwatch"));
        }
        Ok(Self(map))
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and large enough. All of it is atomics or behind an
        // `UnsafeCell`, and any bit pattern is valid for those.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The start and length of the mapping, to register it with CUDA.
    pub fn region(&self) -> (usize, usize) {
        (self.0.as_ptr() as usize, SIZE)
    }

    fn lock(&self) -> libc::c_int {
        // SAFETY: `create` initialised the mutex.
        unsafe { libc::pthread_mutex_lock(self.layout().life.get()) }
    }

    /// Called once, by a thread of the worker that never ends.
    pub fn hold_life(&'static self) -> io::Result<()> {
        check(self.lock())
    }

    /// Blocks until the worker is dying or has replaced itself by another program.
    pub fn await_death(&self) -> bool {
        let dead = self.lock() == libc::EOWNERDEAD;
        // SAFETY: takes the mutex off this thread's robust list, before its memory is unmapped.
        unsafe { libc::pthread_mutex_unlock(self.layout().life.get()) };
        dead
    }
}

impl Deref for Ring {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.layout().shared
    }
}
