//! Has CUPTI, which comes with every CUDA build of torch, call back around each kernel launch.
//!
//! Unlike a hook on an import table, that reaches libraries with a CUDA runtime of their own.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;

use super::elf;

const DRIVER_API: c_uint = 1;
const ENTER: c_uint = 0;
/// What the null stream means to the `_ptsz` functions.
const STREAM_PER_THREAD: usize = 2;

/// Where a function's parameters have the stream, in words from their start.
#[derive(Clone, Copy)]
enum StreamAt {
    Word(usize),
    /// In the `CUlaunchConfig` that the first parameter points to.
    Config(usize),
}

/// The ids of `cuLaunchKernel`, `cuLaunchCooperativeKernel`, `cuGraphLaunch` and
/// `cuLaunchKernelEx`, each with that of its `_ptsz` twin.
const FUNCTIONS: [([c_uint; 2], StreamAt); 4] = [
    ([307, 442], StreamAt::Word(5)),
    ([477, 478], StreamAt::Word(5)),
    (GRAPH_LAUNCH, StreamAt::Word(1)),
    ([652, 653], StreamAt::Config(4)),
];
const GRAPH_LAUNCH: [c_uint; 2] = [514, 515];

/// `CUpti_CallbackData`.
#[repr(C)]
struct Data {
    site: c_uint,
    function: *const c_char,
    parameters: *const usize,
    result: *const c_int,
    symbol: *const c_char,
    context: usize,
    context_id: u32,
    correlation: *mut u64,
}

fn library() -> CString {
    let found = elf::loaded().into_iter().find(|object| object.is_named("libcupti"));
    found.and_then(|one| CString::new(one.path().as_os_str().as_bytes()).ok()).unwrap_or_default()
}

late_bound! { &library();
    cuptiSubscribe(subscriber: *mut usize, callback: *const (), listener: &Listener) -> c_int;
    cuptiEnableCallback(enable: u32, subscriber: usize, domain: c_uint, id: c_uint) -> c_int;
    cuptiUnsubscribe(subscriber: usize) -> c_int;
}

pub struct Launch<'a> {
    /// False before the driver's function has run.
    pub is_queued: bool,
    pub stream: usize,
    /// Mangled. `None` for a CUDA graph.
    pub kernel: Option<&'a CStr>,
    /// Is kept from the call before the launch to the one after it.
    pub note: &'a mut u64,
}

unsafe extern "C" fn call_back(listener: &Listener, domain: c_uint, id: c_uint, data: &Data) {
    let function = FUNCTIONS.iter().find(|(ids, _)| domain == DRIVER_API && ids.contains(&id));
    let Some(&([_, per_thread], place)) = function else { return };
    // SAFETY: CUPTI's pointers hold for this call, and the id says what the parameters are.
    let launch = unsafe {
        let stream = match place {
            StreamAt::Word(index) => *data.parameters.add(index),
            StreamAt::Config(_) if *data.parameters == 0 => return,
            StreamAt::Config(index) => *(*data.parameters as *const usize).add(index),
        };
        let is_named = !GRAPH_LAUNCH.contains(&id) && !data.symbol.is_null();
        Launch {
            is_queued: data.site != ENTER,
            stream: if stream == 0 && id == per_thread { STREAM_PER_THREAD } else { stream },
            kernel: is_named.then(|| CStr::from_ptr(data.symbol)),
            note: &mut *data.correlation,
        }
    };
    listener.0(launch);
}

pub struct Listener(pub fn(Launch));

pub struct Subscription(usize);

impl Subscription {
    /// Fails with CUPTI's result, as it does while a profiler runs, or with `None` for no CUPTI.
    pub fn new(listener: &'static Listener) -> Result<Self, Option<c_int>> {
        let ok = |result| if result == Some(0) { Ok(()) } else { Err(result) };
        let mut subscriber = 0;
        // SAFETY: the callback has CUPTI's signature, and gets the listener back as it is.
        ok(unsafe { cuptiSubscribe(&mut subscriber, call_back as *const (), listener) })?;
        let subscription = Self(subscriber);
        for id in FUNCTIONS.iter().flat_map(|(ids, _)| *ids) {
            // SAFETY: the subscriber is CUPTI's own.
            ok(unsafe { cuptiEnableCallback(1, subscriber, DRIVER_API, id) })?;
        }
        Ok(subscription)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: the subscriber is CUPTI's own.
        unsafe { cuptiUnsubscribe(self.0) };
    }
}
