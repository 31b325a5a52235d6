//! What runs inside a worker. Nothing here needs the GIL.
//!
//! Imports go one way: `sys` <- `state` <- `hooks` <- `runtime`.
//!
//! A collective enters at `hooks::torch::backend`, which records it in the ring through [`calls`].
//! `hooks::gloo` or [`nccl`] then follows it to its end. A fault comes from the keeper to
//! [`watchdog`], and `runtime::cancel` arms the exception and cancels.

#[macro_use]
mod sys;

mod hooks;
mod runtime;
mod state;

pub use hooks::gloo::exit::await_rest as await_gloo;
pub use hooks::torch::store::is_waiting as waits_in_a_store;
pub use hooks::torch::watch as watch_backend;
pub use hooks::{Attached, attach, cuda, errors, nccl, wind_down};
pub use runtime::{cancel::reform, watchdog};
pub use state::interpreter::{GilTask, Interpreter};
pub use state::{
    calls, checks, commits, damage, fault, gpu, groups, keeper, lag, order, preemption, state_dir,
    threads, unwatched,
};
pub use sys::abi::pybind_object;
pub use sys::gpu_check;
pub use sys::patch::{Hook, rebind_in_cpp_modules};
pub use sys::thread::{is_autograds, spawn};

/// The address of a function that the interpreter exports.
pub fn symbol(name: &std::ffi::CStr) -> Option<usize> {
    sys::elf::symbol(c"", name)
}
