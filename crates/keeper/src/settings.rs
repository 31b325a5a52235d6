//! What the command line gives a keeper.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use rankwatch_core::types::config::JobConfig;

use crate::health::HostCheckSettings;

pub enum WorkerSource {
    /// The worker's command line, and what to add to its environment.
    Start(Command),
    /// A worker that is already running, and a Python that can serve as its fork server.
    Adopt { pid: i32, socket: UnixStream, python: Command },
}

pub struct Settings {
    /// What the launcher's variables say is filled in.
    pub config: JobConfig,
    /// A text that the ranks of this job share, and no other job has.
    pub launch: Option<String>,
    /// An absolute path.
    pub report_dir: PathBuf,
    pub ports: Option<RangeInclusive<u16>>,
    /// A secret that peers must know, besides the one in the store.
    pub token: Option<OsString>,
    /// An absolute path.
    pub state_dir: Option<PathBuf>,
    /// The program and arguments of `--on-incident`.
    pub on_incident: Vec<OsString>,
    /// And those of `--on-event`.
    pub on_event: Vec<OsString>,
    /// The `HOST:PORT` of `--metrics`.
    pub metrics: Option<String>,
    pub host_check: HostCheckSettings,
    pub worker_source: WorkerSource,
}
