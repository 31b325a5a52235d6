//! The keeper: the process that the launcher sees. It starts the worker, outlives it, and does
//! the I/O for a [`rankwatch_core::node::Node`].

mod children;
mod clock;
mod fork_server;
mod job;
mod keeper;
mod launch_line;
mod liveness;
mod lock;
mod memory;
mod mesh;
mod oom;
mod outbox;
mod pager;
mod procfs;
mod reporter;
mod saver;
mod signals;
mod stacks;
mod status_socket;
mod usage;
mod witness;
mod worker;

use std::ffi::OsString;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use rankwatch_core::types::config::JobConfig;

pub use reporter::{check_folder, say};
pub use status_socket::{Greeting, StatusSocket};

pub enum Charge {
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
    pub charge: Charge,
}

/// Runs the worker until the job has ended, and exits as the worker did.
///
/// The process must have no other threads yet, as this forks.
pub fn keep(settings: Settings) -> io::Result<std::convert::Infallible> {
    let exit = keeper::Keeper::start(settings)?.run();
    signals::exit_like(exit)
}

/// Runs a command whose ranks get sidecars, and exits as it did once they have saved.
///
/// The process must have no other threads yet, as this forks.
pub fn run_until_saved(command: Command) -> io::Result<std::convert::Infallible> {
    signals::exit_like(launch_line::run(command)?)
}
