//! What the worker knows of its job: its groups, its calls, its commits and the latest fault.

pub mod calls;
pub mod checks;
pub mod commits;
pub mod damage;
pub(crate) mod failures;
pub mod fault;
pub mod gpu;
pub mod groups;
pub mod interpreter;
pub mod keeper;
pub mod order;
pub mod preemption;
pub mod state_dir;
pub mod threads;
pub mod unwatched;
