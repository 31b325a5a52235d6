//! Maps files in memory so that huge pages can back them.
//!
//! With those, mapping and unmapping a commit take no time, and pinning it takes half. A new worker
//! does all three. The kernel gives shared memory none unless it is asked to, as Linux 6.1 can be.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::fcntl::posix_fallocate;

pub const HUGE_PAGE: u64 = 2 << 20;
const MADV_COLLAPSE: c_int = 25;

static IS_FOR_A_GPU: AtomicBool = AtomicBool::new(false);

/// The memory that this process takes from now on is to be pinned. Only then are huge pages worth
/// their first use, which in a virtual machine can take seconds for each gigabyte.
pub fn want_huge_pages() {
    IS_FOR_A_GPU.store(true, Relaxed);
}

pub(crate) fn are_huge_pages_wanted() -> bool {
    IS_FOR_A_GPU.load(Relaxed)
}

/// A part of a file, shared and writable. A child that is forked does not have it.
pub struct Mapping {
    pub address: usize,
    pub length: usize,
    reserved: Range<usize>,
}

/// # Safety
/// With `MAP_FIXED`, the range at `address` must be the caller's to replace.
pub(crate) unsafe fn map(
    address: usize,
    length: usize,
    flags: c_int,
    source: Option<(BorrowedFd<'_>, u64)>,
) -> io::Result<usize> {
    let (descriptor, offset) = source.map_or((-1, 0), |(file, at)| (file.as_raw_fd(), at as i64));
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(address as *mut _, length, access, flags, descriptor, offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(mapped as usize),
    }
}

/// For advice that changes no contents. Says whether the kernel has taken it.
fn advise(range: Range<usize>, advice: c_int) -> bool {
    // SAFETY: such advice can harm no memory.
    unsafe { libc::madvise(range.start as *mut _, range.len(), advice) == 0 }
}

impl Mapping {
    /// `range` starts at a multiple of [`HUGE_PAGE`].
    pub fn new(file: BorrowedFd<'_>, range: Range<u64>, is_populated: bool) -> io::Result<Self> {
        let length = (range.end - range.start) as usize;
        let (room, flags) = (length + HUGE_PAGE as usize, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { map(0, room, flags | libc::MAP_NORESERVE, None) }?;
        let address = start.next_multiple_of(HUGE_PAGE as usize);
        let mapping = Self { address, length, reserved: start..start + room };
        let populate = if is_populated { libc::MAP_POPULATE } else { 0 };
        let flags = libc::MAP_SHARED | libc::MAP_FIXED | populate;
        // SAFETY: the range lies in the one that has just been reserved.
        unsafe { map(address, length, flags, Some((file, range.start))) }?;
        advise(mapping.reserved.clone(), libc::MADV_DONTFORK);
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own.
        unsafe { libc::munmap(self.reserved.start as *mut _, self.reserved.len()) };
    }
}

/// Puts huge pages into a range at the file's end, as far as they fit. False if the kernel will not.
pub(crate) fn fill_with_huge_pages(file: BorrowedFd<'_>, range: Range<u64>) -> bool {
    let range = range.start.next_multiple_of(HUGE_PAGE)..range.end / HUGE_PAGE * HUGE_PAGE;
    // The kernel makes a huge page only where there is a small one.
    let mut starts = range.clone().step_by(HUGE_PAGE as usize);
    range.is_empty()
        || starts.all(|start| posix_fallocate(file, (start + HUGE_PAGE - 1) as i64, 1).is_ok())
            && Mapping::new(file, range, false)
                .is_ok_and(|one| advise(one.address..one.address + one.length, MADV_COLLAPSE))
}
