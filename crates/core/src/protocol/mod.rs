//! What workers and keepers send to each other.

pub mod census;
pub mod peer_message;
pub mod replay;
pub mod replicas;
pub mod restart;
pub mod status;
pub(crate) mod tally;
pub mod view;
pub mod waits;
pub mod wire;
pub mod worker_message;
