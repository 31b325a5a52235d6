//! `rankwatch._native`: the one layer that knows both Python and the hooks.

/// Lists what a file adds to the module.
macro_rules! export {
    (functions: [$($function:ident),* $(,)?], classes: [$($class:ident),* $(,)?] $(,)?) => {
        pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($function, module)?)?;)*
            $(module.add_class::<$class>()?;)*
            Ok(())
        }
    };
}

mod attach;
mod checks;
mod command;
mod commits;
mod copy_thread;
mod faults;
mod gil_thread;
mod gpu_slots;
mod groups;
mod handover;
mod health;
mod launches;
mod log;
mod memory;
mod pool;
mod saves;
mod secrets;
mod sites;
mod translate;
mod worker;

use pyo3::prelude::*;
use rankwatch_core::{protocol::worker_message, types::cause};

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log::start(module.py())?;
    attach::export(module)?;
    checks::export(module)?;
    command::export(module)?;
    commits::export(module)?;
    copy_thread::export(module)?;
    faults::export(module)?;
    gpu_slots::export(module)?;
    groups::export(module)?;
    health::export(module)?;
    handover::export(module)?;
    launches::export(module)?;
    memory::export(module)?;
    pool::export(module)?;
    saves::export(module)?;
    secrets::export(module)?;
    sites::export(module)?;
    worker::export(module)?;
    module.add("SOCKET", worker_message::SOCKET)?;
    module.add("FORK_SERVER", worker_message::FORK_SERVER)?;
    module.add("PREEMPTED", cause::PREEMPTED)?;
    module.add("DUMP_SIGNAL", worker_message::DUMP_SIGNAL)?;
    module.add("INTERRUPT_SIGNAL", worker_message::INTERRUPT_SIGNAL)
}
