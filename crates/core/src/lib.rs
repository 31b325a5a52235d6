//! Everything that rankwatch decides. Events and the time go in, actions come out.
//!
//! A keeper runs one [`node::Node`]. The node keeps a [`journal`] of its worker's calls. When
//! something looks wrong, the lowest reachable node runs a [`query`] that merges every rank's
//! view into one [`view`], the [`judge`] applies [`diagnose`] to it, and [`verdict`] turns
//! the finding into an [`incident`].
#![forbid(unsafe_code)]

pub mod detect;
pub mod node;
pub mod protocol;
pub mod types;

/// A moment on a keeper's own clock, which stands still while the keeper is not running.
pub type Time = std::time::Duration;
