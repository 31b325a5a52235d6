//! What neighbours in a group compare while the job seems healthy.

use serde::{Deserialize, Serialize};

use crate::types::call::{CallPosition, Splits};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub position: CallPosition,
    pub count: Checksum,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Checksum {
    Digest(u64),
    /// Of the calls that follow place `after`, on the members so far.
    Splits {
        after: u64,
        sum: Splits,
    },
}
