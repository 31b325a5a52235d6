//! Carries a commit from one grouping of hosts to the next.
//!
//! Keepers end when the hosts regroup, and torchrun's agent lives on. So the agent puts the slots
//! on its commit server, each under a name, and the members of the next round read them from there.

mod client;
mod frames;
mod items;
mod server;
#[cfg(test)]
mod tests;

pub use client::Client;
pub use frames::Span;
pub use items::Items;
pub use server::Server;
