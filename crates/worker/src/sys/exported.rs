//! GPU memory that lasts for as long as any process has its descriptor.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::driver::{self, cu, ok};

const PINNED: c_int = 1;
const AS_DESCRIPTOR: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_AND_WRITE: c_uint = 3;
const SMALLEST: c_int = 0;

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_kinds: c_int,
    location: [c_int; 2],
    unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: [c_int; 2],
    flags: c_uint,
}

late_bound! { c"libcuda.so.1";
    cuMemGetAllocationGranularity(unit: *mut usize, of: *const u8, option: c_int) -> c_int;
    cuMemCreate(handle: *mut u64, size: usize, properties: *const u8, flags: u64) -> c_int;
    cuMemRelease(handle: u64) -> c_int;
    cuMemExportToShareableHandle(to: *mut c_int, handle: u64, kind: c_int, flags: u64) -> c_int;
    cuMemImportFromShareableHandle(handle: *mut u64, from: usize, kind: c_int) -> c_int;
    cuMemAddressReserve(at: *mut usize, size: usize, align: usize, near: usize, flags: u64) -> c_int;
    cuMemAddressFree(address: usize, size: usize) -> c_int;
    cuMemMap(address: usize, size: usize, offset: usize, handle: u64, flags: u64) -> c_int;
    cuMemUnmap(address: usize, size: usize) -> c_int;
    cuMemSetAccess(address: usize, size: usize, access: *const u8, count: usize) -> c_int;
}

/// On the device of this thread's context. No queued work may use it when it is dropped.
pub struct Exported {
    pub address: usize,
    pub size: usize,
    handle: u64,
}

fn here() -> [c_int; 2] {
    [ON_DEVICE, driver::current_device()]
}

impl Exported {
    /// It has at least that size.
    pub fn allocate(size: usize) -> Result<(Self, OwnedFd), c_int> {
        let properties = Properties {
            kind: PINNED,
            handle_kinds: AS_DESCRIPTOR,
            location: here(),
            unused: [0; 2],
        };
        let properties = (&raw const properties).cast();
        let (mut unit, mut handle, mut descriptor) = (0, 0, -1);
        ok(cu!(cuMemGetAllocationGranularity(&mut unit, properties, SMALLEST)))?;
        let size = size.max(1).next_multiple_of(unit);
        ok(cu!(cuMemCreate(&mut handle, size, properties, 0)))?;
        let memory = Self::map(handle, size)?;
        ok(cu!(cuMemExportToShareableHandle(&mut descriptor, handle, AS_DESCRIPTOR, 0)))?;
        // SAFETY: the driver has just made it for the caller.
        Ok((memory, unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    pub fn import(descriptor: BorrowedFd<'_>, size: usize) -> Result<Self, c_int> {
        let (mut handle, descriptor) = (0, descriptor.as_raw_fd() as usize);
        ok(cu!(cuMemImportFromShareableHandle(&mut handle, descriptor, AS_DESCRIPTOR)))?;
        Self::map(handle, size)
    }

    fn map(handle: u64, size: usize) -> Result<Self, c_int> {
        let mut memory = Self { address: 0, size, handle };
        let access = Access { location: here(), flags: READ_AND_WRITE };
        ok(cu!(cuMemAddressReserve(&mut memory.address, size, 0, 0, 0)))?;
        ok(cu!(cuMemMap(memory.address, size, 0, handle, 0)))?;
        ok(cu!(cuMemSetAccess(memory.address, size, (&raw const access).cast(), 1)))?;
        Ok(memory)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        if self.address != 0 {
            cu!(cuMemUnmap(self.address, self.size));
            cu!(cuMemAddressFree(self.address, self.size));
        }
        cu!(cuMemRelease(self.handle));
    }
}
