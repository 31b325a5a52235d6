//! Connects to the keeper, and tells it what the script is doing.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwatch_core::protocol::census::Held;
use rankwatch_core::protocol::worker_message::{self, FromWorker};
use rankwatch_core::types::duration;
use rankwatch_core::types::stack::StackSample;
use rankwatch_core::types::text::clip;
use rankwatch_worker::{cuda, fault, gpu, keeper, threads, watchdog};

use crate::faults::{PyStack, stack};
use crate::gil_thread::{self, GilThread};

/// What Python needs of [`worker_message::WorkerConfig`].
#[pyclass(frozen, get_all, module = "rankwatch._native")]
pub struct WorkerConfig {
    followed: bool,
    epoch: Option<String>,
    state_dir: Option<PathBuf>,
    seconds_to_save: Option<f64>,
    resume: Option<u8>,
    resume_anyway: bool,
    checks_settings: bool,
    spares_gpu_memory: bool,
    is_elastic: bool,
    is_standby: bool,
    wants_standby: bool,
    store_port: Option<u16>,
}

impl From<worker_message::WorkerConfig> for WorkerConfig {
    fn from(config: worker_message::WorkerConfig) -> Self {
        Self {
            followed: config.followed,
            epoch: config.epoch,
            state_dir: config.state_dir.map(|bytes| OsString::from_vec(bytes).into()),
            seconds_to_save: config.time_to_save.map(|time| time.as_secs_f64()),
            resume: config.resume,
            resume_anyway: config.resume_anyway,
            checks_settings: config.checks_settings,
            spares_gpu_memory: config.spares_gpu_memory,
            is_elastic: config.is_elastic,
            is_standby: config.is_standby,
            wants_standby: config.wants_standby,
            store_port: config.store_port,
        }
    }
}

/// Takes the two descriptors over.
#[pyfunction]
fn connect(
    socket: RawFd,
    ring: RawFd,
    signalled: bool,
    gil_tasks: Py<PyAny>,
) -> PyResult<WorkerConfig> {
    // SAFETY: the keeper has passed these to this process for this one purpose.
    let (socket, ring) = unsafe { (UnixStream::from_raw_fd(socket), File::from_raw_fd(ring)) };
    gil_thread::start(gil_tasks)?;
    Ok(watchdog::start(socket, &ring, signalled, &GilThread)?.worker_config.clone().into())
}

#[pyfunction]
fn tell_room_for_standby(on_gpu: bool) {
    keeper::tell(&FromWorker::RoomForStandby { on_gpu });
}

#[pyfunction]
fn tell_standby_waits(host_memory: u64, gpu_memory: u64) {
    keeper::tell(&FromWorker::StandbyWaits(Held { host_memory, gpu_memory }));
}

/// What this standby is told as it takes over, if it does by then. Its store stays where it is.
#[pyfunction]
fn await_turn(py: Python<'_>, seconds: f64) -> Option<WorkerConfig> {
    let later = py.detach(|| keeper::await_turn(Duration::from_secs_f64(seconds)))?;
    let first = &keeper::get()?.worker_config;
    Some(WorkerConfig { epoch: first.epoch.clone(), store_port: first.store_port, ..later.into() })
}

#[pyfunction]
fn is_watched() -> bool {
    keeper::get().is_some()
}

#[pyfunction]
fn policy() -> &'static str {
    keeper::policy().name()
}

#[pyfunction]
fn is_blind() -> bool {
    gpu::is_blind()
}

/// The thread that last issued a collective.
#[pyfunction]
fn issuer() -> u64 {
    keeper::get().map_or(0, |keeper| keeper.ring.issuer.load(Relaxed))
}

#[pyfunction]
fn has_issued() -> bool {
    threads::has_issued()
}

/// Checks the timeout even where nothing watches.
#[pyfunction]
fn enter_phase(id: u64, name: String, timeout: Option<&str>) -> PyResult<()> {
    let timeout = timeout.map(duration::parse).transpose();
    let timeout = timeout.map_err(|error| PyValueError::new_err(error.to_string()))?;
    keeper::tell(&FromWorker::PhaseEntered { id, name, timeout });
    Ok(())
}

#[pyfunction]
fn leave_phase(id: u64) {
    keeper::tell(&FromWorker::PhaseLeft { id });
}

#[pyfunction]
fn set_debugging(debugging: bool) {
    keeper::tell(&FromWorker::Debugging(debugging));
}

#[pyfunction]
fn send_stack_sample(
    py: Python<'_>,
    frames: PyStack,
    handling: Option<String>,
    alone: bool,
    inside: Option<String>,
    foreign_kernels: Option<String>,
    prefetches: bool,
) {
    // After a fault the stack is what is wanted, and at once.
    let gpu_is_busy = !fault::is_open() && py.detach(cuda::is_busy);
    let stack_sample = StackSample {
        stack: stack(frames),
        handling,
        alone,
        inside,
        foreign_kernels,
        gpu_is_busy,
        prefetches,
        children: Vec::new(),
    };
    keeper::tell(&FromWorker::Sampled(stack_sample));
}

/// `sources` has the text of each frame's line.
#[pyfunction]
fn send_profile_sample(frames: PyStack, sources: Vec<String>) {
    let mut stack = stack(frames);
    for (frame, source) in stack.iter_mut().zip(sources) {
        frame.source = Some(clip(source.trim(), 200));
    }
    keeper::tell(&FromWorker::ProfileSample(stack));
}

#[pyfunction]
fn waits_in_a_store(thread: u64) -> bool {
    rankwatch_worker::waits_in_a_store(thread)
}

/// False for a thread that has no Python frames any more.
#[pyfunction]
fn is_autograds(py: Python<'_>, thread: u64) -> PyResult<bool> {
    let frames = py.import("sys")?.call_method0("_current_frames")?;
    // SAFETY: a thread with frames needs the GIL to end, and this one keeps it.
    Ok(frames.contains(thread)? && unsafe { rankwatch_worker::is_autograds(thread) })
}

#[pyfunction]
fn tell_unfixable() {
    keeper::tell(&FromWorker::Unfixable);
}

#[pyfunction]
fn want_callbacks() {
    fault::want_callbacks();
}

#[pyfunction]
fn tell_callbacks_done() {
    keeper::tell(&FromWorker::CallbacksDone);
}

#[pyfunction]
fn tell_exiting(failing: bool) {
    if failing {
        keeper::tell(&FromWorker::Failing);
    }
    keeper::tell(&FromWorker::Exiting);
}

#[pyfunction]
fn tell_preload_unusable(why: String) {
    keeper::tell(&FromWorker::PreloadUnusable(why));
}

/// Stops the helper threads from touching Python or CUDA.
#[pyfunction]
fn wind_down(py: Python<'_>) {
    py.detach(|| {
        gil_thread::close();
        rankwatch_worker::wind_down();
    });
}

/// Lets Gloo's threads drop the tensors of the last calls, for which they need the GIL.
#[pyfunction]
fn await_gloo(py: Python<'_>) {
    py.detach(rankwatch_worker::await_gloo);
}

export!(
    functions: [
        connect, tell_room_for_standby, tell_standby_waits, await_turn,
        is_watched, policy, is_blind, issuer, has_issued, enter_phase, leave_phase,
        set_debugging, send_stack_sample, waits_in_a_store, tell_unfixable, want_callbacks,
        tell_callbacks_done, tell_exiting, tell_preload_unusable, wind_down, await_gloo,
        is_autograds,
        send_profile_sample,
    ],
    classes: [WorkerConfig],
);
