//! The keeper: the process that the launcher sees. It starts the worker, outlives it, and does
//! the I/O for a [`rankwatch_core::node::Node`].

mod clock;
mod job;
mod keeper;
mod mesh;
mod oom;
mod outbox;
mod procfs;
mod reporter;
mod signals;
mod stacks;
mod witness;
mod worker;

use std::ffi::OsString;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use rankwatch_core::terms::Terms;

pub use reporter::{check_report_dir, say};

pub struct Settings {
    /// `job` and `attempt` are filled in from the launcher's variables.
    pub terms: Terms,
    /// An absolute path.
    pub report_dir: PathBuf,
    pub ports: Option<RangeInclusive<u16>>,
    /// A secret that peers must know, besides the one in the store.
    pub token: Option<OsString>,
    /// The worker's command line, and what to add to its environment.
    pub command: std::process::Command,
}

/// Runs the worker until the job has ended, and exits as the worker did.
///
/// The process must have no other threads yet, as this forks.
pub fn keep(settings: Settings) -> io::Result<std::convert::Infallible> {
    let exit = keeper::Keeper::start(settings)?.run();
    signals::exit_like(exit)
}
