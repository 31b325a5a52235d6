//! The search for the kernel that kills a CUDA context.

use std::ffi::CStr;
use std::sync::OnceLock;

use pyo3::prelude::*;
use rankwatch_core::protocol::replay::{BadLaunch, ReplayNote};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::text::clip;
use rankwatch_worker::cuda::launches;
use rankwatch_worker::keeper;

use crate::faults::{PyStack, stack};

/// In characters. The names of templates run to thousands.
const LONGEST_NAME: usize = 600;

static DESCRIBE: OnceLock<Py<PyAny>> = OnceLock::new();

/// False if this worker replays no `cuda_error` of its own, or CUPTI cannot be had.
#[pyfunction]
fn begin_kernel_search(py: Python<'_>, describe: Py<PyAny>) -> bool {
    let calls = keeper::replay_config().bad_kernel;
    DESCRIBE.get_or_init(|| describe);
    calls.is_some_and(|calls| py.detach(|| launches::begin(calls, tell_keeper)))
}

#[pyfunction]
fn end_kernel_search(py: Python<'_>) {
    py.detach(launches::end);
}

fn tell_keeper(mangled: Option<&CStr>) {
    let described = Python::try_attach(|py| {
        let found = DESCRIBE.get()?.call1(py, (mangled.map(CStr::to_string_lossy),));
        let found = found.and_then(|found| found.extract::<(String, Option<String>, PyStack)>(py));
        found.inspect_err(|error| tracing::warn!(%error, "cannot describe a launch")).ok()
    });
    if let Some((words, name, frames)) = described.flatten() {
        let (words, name) = (clip(&words, LONGEST_NAME), name.map(|one| clip(&one, LONGEST_NAME)));
        let launch = BadLaunch { words, name, stack: stack(frames) };
        keeper::tell(&FromWorker::Replay(ReplayNote::BadLaunch(launch)));
    }
}

export!(functions: [begin_kernel_search, end_kernel_search], classes: []);
