//! What this crate asks of Python.

/// What the hooks need from Python. None of it may wait for the GIL.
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
    /// The same, for the search for a straggler.
    Profile,
    /// Run the `on_fault` callbacks.
    Callbacks,
    /// Who owns the timeouts has changed.
    Timeouts,
    /// The keeper wants endpoints read in the store.
    Endpoints,
}
