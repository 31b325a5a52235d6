//! Hooks on the CUDA runtime, as torch calls it.
//!
//! torch checks every result and throws. In a destructor or on its watchdog thread that aborts
//! the process, so once the context is dead, the calls made there succeed instead. Those that
//! launch, copy or wait still fail, so the script gets its error and never a result.

use std::ffi::{c_int, c_uint};

use rankwatch_core::types::call::GpuWait;

use super::{events, poller};
use crate::state::gpu::is_fatal;
use crate::state::{keeper, threads};
use crate::sys::patch::Hook;

pub fn forgive(code: c_int) -> c_int {
    if is_fatal(code) { 0 } else { code }
}

fn forgive_watchdog(code: c_int) -> c_int {
    if is_fatal(code) && threads::is_torchs_watchdog() { 0 } else { code }
}

/// Gives a forgiven call the result zero, which means no event or no capture.
///
/// # Safety
/// `result` must be null, or the place for the result.
unsafe fn forgive_with_zero<T: Default>(code: c_int, result: *mut T) -> c_int {
    if is_fatal(code) && !result.is_null() {
        // SAFETY: the caller has given this place for the result.
        unsafe { result.write(T::default()) };
    }
    forgive(code)
}

pub(super) fn wait(what: GpuWait, real: impl FnOnce() -> c_int) -> c_int {
    let Some(keeper) = keeper::get() else { return real() };
    let waiting = keeper.ring.begin_gpu_wait(threads::issuer(), what);
    let code = real();
    events::collect();
    drop(waiting);
    is_fatal(code);
    code
}

macro_rules! forgiven {
    ($name:literal $(, $argument:ident)*) => {
        hook!($name, |real $(, $argument: usize)*| -> c_int { forgive(real($($argument),*)) })
    };
}

pub fn hooks() -> Vec<Hook> {
    vec![
        forgiven!("cudaEventRecord", event, stream),
        forgiven!("cudaEventRecordWithFlags", event, stream, flags),
        forgiven!("cudaEventDestroy", event),
        forgiven!("cudaStreamWaitEvent", stream, event, flags),
        forgiven!("cudaStreamDestroy", stream),
        forgiven!("cudaSetDevice", device),
        forgiven!("cudaThreadExchangeStreamCaptureMode", mode),
        forgiven!("cudaFree", pointer),
        forgiven!("cudaFreeAsync", pointer, stream),
        forgiven!("cudaFreeHost", pointer),
        forgiven!("cudaHostUnregister", pointer),
        hook!("cudaEventCreateWithFlags", |real, event: *mut usize, flags: c_uint| -> c_int {
            // SAFETY: CUDA was given the same place.
            unsafe { forgive_with_zero(real(event, flags), event) }
        }),
        hook!("cudaStreamIsCapturing", |real, stream: usize, status: *mut c_int| -> c_int {
            // SAFETY: CUDA was given the same place.
            unsafe { forgive_with_zero(real(stream, status), status) }
        }),
        hook!("cudaEventQuery", |real, event: usize| -> c_int { forgive_watchdog(real(event)) }),
        hook!("cudaEventElapsedTime", |real, time: usize, start: usize, end: usize| -> c_int {
            forgive_watchdog(real(time, start, end))
        }),
        hook!("cudaGetDevice", |real, device: usize| -> c_int {
            let code = real(device);
            if code == 0 {
                poller::start();
            }
            code
        }),
        hook!("cudaDeviceSynchronize", |real| -> c_int { wait(GpuWait::Device, || real()) }),
        hook!("cudaEventSynchronize", |real, event: usize| -> c_int {
            wait(GpuWait::Event, || real(event))
        }),
        hook!("cudaStreamSynchronize", |real, stream: usize| -> c_int {
            wait(GpuWait::Stream(stream as u64), || real(stream))
        }),
        // A copy to memory that is not pinned waits for the stream.
        hook!("cudaMemcpyAsync", |real,
                                  to: usize,
                                  from: usize,
                                  size: usize,
                                  kind: c_int,
                                  stream: usize|
         -> c_int {
            const DEVICE_TO_HOST: c_int = 2;
            let copy = || real(to, from, size, kind, stream);
            if kind == DEVICE_TO_HOST { wait(GpuWait::Stream(stream as u64), copy) } else { copy() }
        }),
    ]
}
