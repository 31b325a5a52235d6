//! Everything that rankwatch decides. Events and the time go in, actions come out.
//!
//! A keeper runs one [`node::Node`]. The node keeps a journal of its worker's calls. When something
//! looks wrong, the lowest reachable node runs a query that merges what every rank knows into one
//! job view. The judge diagnoses that view, and the verdict becomes an incident.
//!
//! Imports go one way: [`types`], then [`protocol`], then [`detect`] and `recovery`, then [`node`].
#![forbid(unsafe_code)]

pub mod detect;
pub mod node;
pub mod protocol;
mod recovery;
pub mod types;

pub use recovery::Replays;

/// A moment on a keeper's own clock, which stands still while the keeper is not running.
pub type Time = std::time::Duration;
