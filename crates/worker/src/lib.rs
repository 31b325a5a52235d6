//! What runs inside a worker: taps on torch, Gloo, NCCL and CUDA, and the watchdog thread.
//!
//! A collective enters at [`torch::backend`], which records it in the ring through [`calls`].
//! [`gloo`] or [`nccl`] then follows it to its end. A fault comes from the keeper to [`watchdog`],
//! and [`fault`] arms the exception and cancels. Nothing here needs the GIL.

#[macro_use]
mod hook;

pub mod calls;
pub mod checks;
pub mod commits;
pub mod cuda;
pub mod damage;
mod elf;
pub mod errors;
pub mod fault;
mod gloo;
pub mod groups;
pub mod keeper;
pub mod nccl;
pub mod order;
pub mod preemption;
pub mod threads;
mod torch;
pub mod unwatched;
pub mod watchdog;

use std::path::Path;

pub use gloo::exit::await_rest as await_gloo;
pub use hook::{Hook, rebind_in_cpp_modules};
pub use torch::store::is_waiting as waits_in_a_store;

/// What the taps need from Python. None of it may wait for the GIL.
pub trait Interpreter: Sync {
    /// Makes the main thread run the handler of the interrupt signal before its next bytecode.
    fn interrupt_main(&self);
    /// Whether this thread has ever run Python code.
    fn knows_this_thread(&self) -> bool;
    /// Has a helper thread do something that needs the GIL.
    fn post(&self, gil_task: GilTask);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GilTask {
    /// Raise `Fault` in the threads that are owed it.
    Deliver,
    /// Send the keeper a stack sample.
    Look,
    /// Run the `on_fault` callbacks.
    Callbacks,
    /// Who owns the timeouts has changed.
    Timeouts,
}

/// Which backends can be watched in this torch.
pub struct Attached {
    pub gloo: bool,
    pub nccl: bool,
    /// The NCCL functions that torch imports, and that the taps do not know.
    pub unknown_nccl: Vec<String>,
}

/// Rebinds the imports of the libraries in torch's `lib` folder. `known_version` says that the
/// layout of torch's option structs has been checked.
pub fn attach(folder: &Path, known_version: bool) -> Attached {
    let objects = elf::loaded().into_iter().filter(|object| object.is_in(folder));
    // RCCL has the names of NCCL, and none of what the taps need from CUDA.
    let objects = objects.filter(|object| !object.is_named("libtorch_hip"));
    let imports: Vec<_> = objects.flat_map(|object| object.imports()).collect();
    let backends = torch::attach(&imports, known_version);
    let gloo = hook::rebind(&imports, &gloo::hooks()).is_empty();
    hook::rebind(&imports, &cuda::hooks());
    let nccl = nccl::attach(&imports);
    Attached {
        gloo: backends && gloo,
        nccl: backends && nccl,
        unknown_nccl: nccl::unknown(&imports),
    }
}

/// The address of a function that the interpreter exports.
pub fn symbol(name: &std::ffi::CStr) -> Option<usize> {
    elf::symbol(c"", name)
}

/// Called as Python exits, before CUDA tears itself down under the helper threads.
pub fn wind_down() {
    torch::symmetric::wind_down();
    nccl::wind_down();
    cuda::wind_down();
}
