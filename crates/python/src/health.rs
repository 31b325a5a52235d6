//! The host's check: the entry of its processes, and the whole of it for `rankwatch doctor`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use pyo3::prelude::*;
use rankwatch_cli::Installation;
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::duration;
use rankwatch_core::types::health::Grade;
use rankwatch_keeper::health::{self, CheckRequests, CheckerRole, HostCheckSettings};
use rankwatch_worker::gpu_check;

/// Makes this process a checker.
pub fn serve(role: CheckerRole) -> io::Result<()> {
    let requests = CheckRequests::listen()?;
    match role {
        CheckerRole::List => requests.answer_with(gpu_check::list),
        CheckerRole::Watch(uuid) => {
            let mut watch = gpu_check::Watch::start(uuid);
            requests.answer_with(|| watch.check())
        }
        CheckerRole::Compute(uuid) => requests.answer_with(|| gpu_check::compute(&uuid)),
        CheckerRole::Throttling(uuid) => requests.answer_with(|| gpu_check::throttling(&uuid)),
        CheckerRole::Command(words) => requests.answer_with(|| health::run_host_check(&words)),
    }
}

/// Gives the grade and the text of each finding. `unresponsive` is that option as it was typed.
#[pyfunction]
fn check_host(
    py: Python<'_>,
    python: PathBuf,
    package: PathBuf,
    command: Vec<OsString>,
    unresponsive: &str,
) -> PyResult<Vec<(&'static str, String)>> {
    let settings =
        HostCheckSettings { program: Installation { python, package }.program(), command };
    let limit = duration::parse(unresponsive).unwrap_or(JobConfig::default().unresponsive);
    let name = |grade| match grade {
        Grade::Passed => "passed",
        Grade::Skipped => "skipped",
        Grade::Warning => "warning",
        Grade::Failed => "failed",
    };
    let findings = health::check_now(settings, limit, || py.check_signals())?;
    Ok(findings.into_iter().map(|finding| (name(finding.grade), finding.text)).collect())
}

export!(functions: [check_host], classes: []);
