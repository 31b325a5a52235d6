//! The few calls into the CUDA driver that rankwatch makes itself.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::{fmt, io};

use rankwatch_core::types::cause::CudaError;

/// Stands for a function that the driver lacks.
pub(super) const NOT_FOUND: c_int = 500;
pub const NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_BLOCKING_AND_UNTIMED: c_uint = 3;
const EVENT_UNTIMED: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_int = 2;
const PORTABLE: c_uint = 1;
const PORTABLE_AND_MAPPED: c_uint = 3;
const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const ATTRIBUTE_COMPUTE_MODE: c_int = 20;
const COMPUTE_MODE_DEFAULT: c_int = 0;
const INVALID_VALUE: c_int = 1;

late_bound! { c"libcuda.so.1";
    cuInit(flags: c_uint) -> c_int;
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> c_int;
    cuDeviceGetCount(count: *mut c_int) -> c_int;
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) -> c_int;
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) -> c_int;
    cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) -> c_int;
    cuCtxGetCurrent(context: *mut usize) -> c_int;
    cuCtxSetCurrent(context: usize) -> c_int;
    cuCtxGetDevice(device: *mut c_int) -> c_int;
    cuCtxCreate_v2(context: *mut usize, flags: c_uint, device: c_int) -> c_int;
    cuCtxDestroy_v2(context: usize) -> c_int;
    cuCtxSynchronize() -> c_int;
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int) -> c_int;
    cuStreamCreate(stream: *mut usize, flags: c_uint) -> c_int;
    cuStreamDestroy_v2(stream: usize) -> c_int;
    cuStreamQuery(stream: usize) -> c_int;
    cuStreamSynchronize(stream: usize) -> c_int;
    cuMemsetD32Async(start: usize, value: u32, words: usize, stream: usize) -> c_int;
    cuEventQuery(event: usize) -> c_int;
    cuEventCreate(event: *mut usize, flags: c_uint) -> c_int;
    cuEventDestroy_v2(event: usize) -> c_int;
    cuEventRecord(event: usize, stream: usize) -> c_int;
    cuEventSynchronize(event: usize) -> c_int;
    cuMemcpyDtoHAsync_v2(target: usize, source: usize, length: usize, stream: usize) -> c_int;
    cuMemcpyHtoDAsync_v2(target: usize, source: usize, length: usize, stream: usize) -> c_int;
    cuMemcpyDtoDAsync_v2(target: usize, source: usize, length: usize, stream: usize) -> c_int;
    cuStreamIsCapturing(stream: usize, status: *mut c_int) -> c_int;
    cuStreamWriteValue32_v2(stream: usize, address: usize, value: u32, flags: c_uint) -> c_int;
    cuMemHostRegister_v2(start: usize, length: usize, flags: c_uint) -> c_int;
    cuMemHostUnregister(start: usize) -> c_int;
    cuMemHostGetDevicePointer_v2(address: *mut usize, start: usize, flags: c_uint) -> c_int;
    cuMemHostAlloc(address: *mut usize, length: usize, flags: c_uint) -> c_int;
    cuMemFreeHost(address: usize) -> c_int;
    cuMemAlloc_v2(address: *mut usize, length: usize) -> c_int;
    cuMemFree_v2(address: usize) -> c_int;
    cuModuleLoadData(module: *mut usize, image: *const c_char) -> c_int;
    cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) -> c_int;
    cuLaunchKernel(
        function: usize, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint,
        stream: usize, arguments: *const *const usize, extra: usize
    ) -> c_int;
    cuGetProcAddress_v2(
        name: *const c_char, address: *mut usize, version: c_int, flags: u64, status: usize
    ) -> c_int;
    cuPointerGetAttribute(value: *mut u64, attribute: c_int, pointer: usize) -> c_int;
    cuGetErrorName(code: c_int, text: *mut *const c_char) -> c_int;
    cuGetErrorString(code: c_int, text: *mut *const c_char) -> c_int;
}

/// Calls a driver function, and gives its result.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the driver checks handles itself, and every pointer is to a local of the
        // declared type, or else the caller has answered for it.
        unsafe { $function($($argument),*) }.unwrap_or($crate::sys::driver::NOT_FOUND)
    };
}
pub(super) use cu;

pub(super) fn ok(code: c_int) -> Result<(), c_int> {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// A result of the driver's, as an error.
#[derive(Debug)]
pub struct Failure(pub c_int);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA error: {}", describe(self.0).meaning)
    }
}

impl std::error::Error for Failure {}

pub fn failure(code: c_int) -> io::Error {
    io::Error::other(Failure(code))
}

/// Loads and starts the driver, in a process that has no torch to do that.
pub fn start() -> Result<(), c_int> {
    // SAFETY: the name is a C string. If there is no such library, `cuInit` is not found.
    unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    ok(cu!(cuInit(0)))
}

pub fn devices() -> std::ops::Range<c_int> {
    let mut count = 0;
    cu!(cuDeviceGetCount(&mut count));
    0..count
}

/// Whether several processes are known to be allowed a context on it at once.
pub fn is_shared(device: c_int) -> bool {
    let mut mode = 0;
    cu!(cuDeviceGetAttribute(&mut mode, ATTRIBUTE_COMPUTE_MODE, device)) == 0
        && mode == COMPUTE_MODE_DEFAULT
}

/// The devices on which the script has a context. Asking makes none.
pub fn active_devices() -> Vec<c_int> {
    let is_active = |&device: &c_int| {
        let (mut flags, mut active) = (0, 0);
        cu!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) == 0 && active != 0
    };
    devices().filter(is_active).collect()
}

pub fn current_context() -> usize {
    let mut context = 0;
    cu!(cuCtxGetCurrent(&mut context));
    context
}

/// Sets up a thread of ours, so that it makes no context and breaks no graph capture.
pub fn adopt_context(context: usize) {
    let mut mode = CAPTURE_MODE_RELAXED;
    cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
    cu!(cuCtxSetCurrent(context));
}

/// Runs `work` so that it breaks no graph capture of another thread, or of this one.
pub fn beside_captures<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = CAPTURE_MODE_RELAXED;
    cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
    let result = work();
    cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
    result
}

pub fn current_device() -> c_int {
    let mut device = 0;
    cu!(cuCtxGetDevice(&mut device));
    device
}

/// Gives this thread a context apart from the script's, which costs GPU memory and about a second.
pub fn enter_new_context(device: c_int) -> Result<usize, c_int> {
    let mut context = 0;
    ok(cu!(cuCtxCreate_v2(&mut context, 0, device))).map(|()| context)
}

pub fn destroy_context(context: usize) {
    cu!(cuCtxDestroy_v2(context));
}

/// Waits for all that has been queued in this thread's context.
pub fn synchronize() {
    cu!(cuCtxSynchronize());
}

pub fn await_stream(stream: usize) {
    cu!(cuStreamSynchronize(stream));
}

/// # Safety
/// The words must be GPU memory that nobody relies on.
pub unsafe fn fill(start: usize, value: u32, words: usize, stream: usize) {
    cu!(cuMemsetD32Async(start, value, words, stream));
}

pub fn primary_context(device: c_int) -> Result<usize, c_int> {
    let mut context = 0;
    ok(cu!(cuDevicePrimaryCtxRetain(&mut context, device))).map(|()| context)
}

/// Makes an idle stream in a device's context, to ask it for errors.
pub fn open_probe(device: c_int) -> Result<(usize, usize), c_int> {
    let context = primary_context(device)?;
    adopt_context(context);
    Ok((context, new_stream()?))
}

pub fn new_stream() -> Result<usize, c_int> {
    let mut stream = 0;
    ok(cu!(cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))).map(|()| stream)
}

pub fn destroy_stream(stream: usize) {
    cu!(cuStreamDestroy_v2(stream));
}

/// A thread that waits for it sleeps.
pub fn new_event() -> Result<usize, c_int> {
    let mut event = 0;
    ok(cu!(cuEventCreate(&mut event, EVENT_BLOCKING_AND_UNTIMED))).map(|()| event)
}

/// The one kind of event that holds up no other stream.
pub fn new_plain_event() -> Result<usize, c_int> {
    let mut event = 0;
    ok(cu!(cuEventCreate(&mut event, EVENT_UNTIMED))).map(|()| event)
}

pub fn destroy_event(event: usize) {
    cu!(cuEventDestroy_v2(event));
}

pub fn query_event(event: usize) -> c_int {
    cu!(cuEventQuery(event))
}

pub fn record(event: usize, stream: usize) -> Result<(), c_int> {
    ok(cu!(cuEventRecord(event, stream)))
}

pub fn await_event(event: usize) -> Result<(), c_int> {
    ok(cu!(cuEventSynchronize(event)))
}

/// # Safety
/// Both ranges must stay allocated until the stream has made the copy.
pub unsafe fn copy_to_host(
    to: usize,
    from: usize,
    length: usize,
    stream: usize,
) -> Result<(), c_int> {
    ok(cu!(cuMemcpyDtoHAsync_v2(to, from, length, stream)))
}

/// # Safety
/// Both ranges must stay allocated until the stream has made the copy.
pub unsafe fn copy_to_device(
    to: usize,
    from: usize,
    length: usize,
    stream: usize,
) -> Result<(), c_int> {
    ok(cu!(cuMemcpyHtoDAsync_v2(to, from, length, stream)))
}

/// # Safety
/// Both ranges must stay allocated until the stream has made the copy.
pub unsafe fn copy_on_device(
    to: usize,
    from: usize,
    length: usize,
    stream: usize,
) -> Result<(), c_int> {
    ok(cu!(cuMemcpyDtoDAsync_v2(to, from, length, stream)))
}

/// # Safety
/// The range must stay mapped until [`unpin`].
pub unsafe fn pin(start: usize, length: usize) -> Result<(), c_int> {
    ok(cu!(cuMemHostRegister_v2(start, length, PORTABLE)))
}

pub fn unpin(start: usize) {
    cu!(cuMemHostUnregister(start));
}

pub fn query(context: usize, stream: usize) -> c_int {
    cu!(cuCtxSetCurrent(context));
    cu!(cuStreamQuery(stream))
}

pub fn is_capturing(stream: usize) -> bool {
    let mut status = 0;
    cu!(cuStreamIsCapturing(stream, &mut status)) == 0 && status != 0
}

pub fn is_allocated(pointer: usize) -> bool {
    let mut kind = 0;
    cu!(cuPointerGetAttribute(&mut kind, ATTRIBUTE_MEMORY_TYPE, pointer)) != INVALID_VALUE
}

/// A number that no other allocation of this process has had, or will have.
pub fn allocation_at(pointer: usize) -> Option<u64> {
    let mut id = 0;
    ok(cu!(cuPointerGetAttribute(&mut id, ATTRIBUTE_BUFFER_ID, pointer))).ok().map(|()| id)
}

/// Lets GPUs write to host memory, and returns its address as they see it.
///
/// # Safety
/// The range must stay mapped for as long as the process lives.
pub unsafe fn share(start: usize, length: usize) -> Result<usize, c_int> {
    let mut address = 0;
    ok(cu!(cuMemHostRegister_v2(start, length, PORTABLE_AND_MAPPED)))?;
    ok(cu!(cuMemHostGetDevicePointer_v2(&mut address, start, 0)))?;
    Ok(address)
}

/// Host memory that GPUs reach at the same address.
pub fn allocate_pinned(length: usize) -> Result<usize, c_int> {
    let mut address = 0;
    ok(cu!(cuMemHostAlloc(&mut address, length, PORTABLE_AND_MAPPED))).map(|()| address)
}

/// # Safety
/// `address` must come from [`allocate_pinned`], and be out of use.
pub unsafe fn free_pinned(address: usize) {
    cu!(cuMemFreeHost(address));
}

pub fn allocate(length: usize) -> Result<usize, c_int> {
    let mut address = 0;
    ok(cu!(cuMemAlloc_v2(&mut address, length))).map(|()| address)
}

/// Waits for the device's queued work.
///
/// # Safety
/// `address` must come from [`allocate`], and be out of use.
pub unsafe fn free(address: usize) {
    cu!(cuMemFree_v2(address));
}

pub fn load_kernel(ptx: &CStr, name: &CStr) -> Result<usize, c_int> {
    let (mut module, mut kernel) = (0, 0);
    ok(cu!(cuModuleLoadData(&mut module, ptx.as_ptr())))?;
    ok(cu!(cuModuleGetFunction(&mut kernel, module, name.as_ptr()))).map(|()| kernel)
}

/// For a kernel whose one parameter is an address.
///
/// # Safety
/// `address` must be what the kernel expects, until it has ended.
pub unsafe fn launch(
    kernel: usize,
    (blocks, threads): (c_uint, c_uint),
    stream: usize,
    address: usize,
) -> Result<(), c_int> {
    let arguments = [&raw const address];
    ok(cu!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.as_ptr(), 0)))
}

/// Where the CUDA runtime would find a function of the driver.
pub fn entry_point(name: &CStr) -> Option<usize> {
    const CUDA_12: c_int = 12000;
    let mut address = 0;
    ok(cu!(cuGetProcAddress_v2(name.as_ptr(), &mut address, CUDA_12, 0, 0))).ok()?;
    (address != 0).then_some(address)
}

/// # Safety
/// `address` must be that of a word which the GPU may write.
pub unsafe fn write_value(stream: usize, address: usize, value: u32) -> c_int {
    cu!(cuStreamWriteValue32_v2(stream, address, value, 0))
}

/// In the form that `nvidia-smi` shows.
pub fn uuid(device: c_int) -> Option<String> {
    let mut bytes = [0; 16];
    ok(cu!(cuDeviceGetUuid_v2(&mut bytes, device))).ok()?;
    let hex = |range: std::ops::Range<usize>| {
        bytes[range].iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    Some(format!("GPU-{}", [0..4, 4..6, 6..8, 8..10, 10..16].map(hex).join("-")))
}

pub fn describe(code: c_int) -> CudaError {
    let (mut name, mut meaning) = (std::ptr::null(), std::ptr::null());
    cu!(cuGetErrorName(code, &mut name));
    cu!(cuGetErrorString(code, &mut meaning));
    let text = |pointer: *const c_char| match pointer.is_null() {
        true => format!("CUDA error {code}"),
        // SAFETY: the driver has given a static C string.
        false => unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned(),
    };
    CudaError { code, name: text(name), meaning: text(meaning) }
}

/// An error as a clause.
pub fn why(code: c_int) -> String {
    match code {
        NOT_FOUND => "the CUDA driver is missing or too old".to_owned(),
        _ => describe(code).meaning,
    }
}
