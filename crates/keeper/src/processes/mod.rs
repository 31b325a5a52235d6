//! The processes that a keeper starts, and how it watches them.

pub mod fork_server;
pub mod forwarding;
mod oom;
pub mod saver;
pub mod sentinel;
pub mod stacks;
pub mod usage;
pub mod worker;
