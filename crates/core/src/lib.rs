//! Everything that rankwatch decides. Events and the time go in, actions come out.
//!
//! A keeper runs one [`node::Node`]. The node keeps a [`journal`] of its worker's calls. When
//! something looks wrong, the lowest reachable node runs a [`survey`] that merges every rank's
//! view into one [`picture`], the [`judge`] applies [`diagnose`] to it, and [`verdict`] turns
//! the finding into an [`incident`].
#![forbid(unsafe_code)]

pub mod call;
pub mod cause;
pub mod commit;
pub mod diagnose;
pub mod doubts;
pub mod duration;
pub mod formations;
pub mod idle;
pub mod incident;
pub mod journal;
pub mod judge;
pub mod links;
pub mod mesh_message;
pub mod node;
pub mod picture;
pub mod ranks;
pub mod stack;
pub mod status;
pub mod survey;
pub mod tally;
pub mod terms;
pub mod text;
pub mod verdict;
pub mod wire;
pub mod worker_message;

/// A moment on a keeper's own clock, which stands still while the keeper is not running.
pub type Time = std::time::Duration;
