//! How one keeper finds another, and knows it.

use std::net::SocketAddr;

use rankwatch_core::types::ranks::Rank;
use serde::{Deserialize, Serialize};

use crate::secure::PublicKey;

/// What a keeper puts in the job's store. Nothing in it is secret.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub rank: Rank,
    pub address: SocketAddr,
    /// New for each keeper.
    pub key: PublicKey,
}
