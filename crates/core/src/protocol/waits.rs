//! What keepers tell each other in the search for a straggler.

use serde::{Deserialize, Serialize};

use crate::types::call::GroupId;
use crate::types::ranks::Rank;
use crate::types::stack::Frame;

/// The two ranks whose stacks are sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub suspect: Rank,
    /// A rank that waits for it as long as most do.
    pub usual: Rank,
}

/// Of the sender and all below it in the tree of commits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WaitsReply {
    pub number: u64,
    pub waits: Vec<Waits>,
    pub profiles: Vec<Profile>,
}

/// One rank's steps. Waits are shares of a step, and averages are of the middle half of the steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Waits {
    pub rank: Rank,
    /// Where it reduces its gradients. The other members have the same work to do.
    pub group: GroupId,
    pub on_gpu: bool,
    /// In seconds.
    pub step: f32,
    pub lower_quartile: f32,
    pub average: f32,
    pub upper_quartile: f32,
    /// With any call running, even beside the rank's own work.
    pub in_calls: f32,
}

/// Where a rank has been since its stack was first sampled.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub rank: Rank,
    pub host: String,
    /// The script's innermost lines, with their numbers of samples.
    pub lines: Vec<(Frame, u32)>,
    /// How many of those were in logging, saving, evaluating or compiling.
    pub aside: u32,
    /// What holds its GPUs back, a clause each. `None` while NVML is being asked.
    pub throttling: Option<Vec<String>>,
}
