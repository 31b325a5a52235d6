//! The keeper: the process that the launcher sees. It starts the worker, outlives it, and does
//! the I/O for a [`rankwatch_core::node::Node`].
//!
//! A module uses only those to its left: `sys`, `health`, `job` and `settings`, `processes`,
//! `secure`, `copies`, `peers` and `reporting`, `lock` and `handover`, `launch_line` and `agent`,
//! `keeper`.

mod agent;
mod copies;
pub mod handover;
pub mod health;
mod job;
mod keeper;
mod launch_line;
mod lock;
mod peers;
mod processes;
mod reporting;
pub mod secure;
mod settings;
mod sys;

use std::io;
use std::process::Command;

pub use lock::Lock;
pub use reporting::reporter::{check_folder, say};
pub use reporting::status_socket::{Greeting, StatusSocket};
pub use settings::{Settings, WorkerSource};
use sys::signals;

/// Runs the worker until the job has ended, and exits as the worker did.
///
/// The process must have no other threads yet, as this forks.
pub fn keep(settings: Settings) -> io::Result<std::convert::Infallible> {
    let exit = match (agent::Agent::connect()?, &settings.worker_source) {
        (Some(agent), WorkerSource::Start(worker)) if agent.is_spare => {
            agent::spare::wait(agent, worker, settings.state_dir.is_some())?
        }
        (agent, _) => keeper::Keeper::start(settings, agent)?.run(),
    };
    signals::exit_like(exit)
}

/// Runs a command whose ranks get sidecars, and exits as it did once they have saved.
///
/// The process must have no other threads yet, as this forks.
pub fn run_until_saved(command: Command) -> io::Result<std::convert::Infallible> {
    signals::exit_like(launch_line::run(command)?)
}
