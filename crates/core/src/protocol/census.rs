//! What each keeper adds to a query for `rankwatch status` or for the metrics.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::types::ranks::Rank;

/// What a keeper measures of its own worker.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Vitals {
    /// `None` while it has no worker.
    pub pid: Option<i32>,
    /// The seconds that its workers have spent in collectives. Only measured for the metrics.
    pub waited: f64,
    /// Of a standby that waits in its State.
    pub standby: Option<Held>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub host_memory: u64,
    /// In torch's allocator.
    pub gpu_memory: u64,
}

impl fmt::Display for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MiB of host memory", self.host_memory >> 20)?;
        match self.gpu_memory >> 20 {
            0 => Ok(()),
            size => write!(f, " and {size} MiB of GPU memory besides its CUDA context"),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    /// Each rank that has answered, with its host.
    pub ranks: BTreeMap<Rank, (String, Vitals)>,
    /// In seconds. Only rank 0 knows of a save that an earlier job has made.
    pub save_age: Option<f64>,
}

impl Census {
    pub fn merge(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
        self.save_age = self.save_age.into_iter().chain(other.save_age).reduce(f64::min);
    }
}
