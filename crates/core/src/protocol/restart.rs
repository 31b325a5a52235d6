//! What is said about a restart that a user asks for, with `rankwatch restart`.

use serde::{Deserialize, Serialize};

use crate::types::commit::CommitId;

/// Of two requests, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RestartRequest {
    /// Counts the requests of one attempt from 1.
    pub number: u32,
    pub resume_anyway: bool,
}

/// The script may have been edited, and has yet to make a commit as it is now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Edit {
    /// The last commit of the script as it was.
    pub commit_id: CommitId,
    pub resume_anyway: bool,
    /// The round that the request began. `None` if a fault came first, and used a restart.
    pub round: Option<u32>,
}

/// What the user hears, in this order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RestartNews {
    /// The job goes on as it was, for this reason.
    Refused(String),
    /// The same, and the request may be repeated.
    NotYet(String),
    Accepted,
    /// New workers begin, after so many commits.
    Restarting(Option<u64>),
    /// They have made a commit.
    Committed,
    /// They have not. With the fault, and what follows from it.
    Failed(String),
    Ended {
        has_succeeded: bool,
    },
}

impl RestartNews {
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Accepted | Self::Restarting(_))
    }
}
