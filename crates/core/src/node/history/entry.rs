//! What a node hands to its keeper for the history.

use crate::detect::stragglers::Straggler;
use crate::protocol::peer_message::RegroupReason;
use crate::types::cause::Exit;
use crate::types::incident::{Incident, Outcome, Replay};
use crate::types::ranks::{Rank, RankSet};

use super::ledger::Spent;

#[derive(Debug)]
pub struct Entry {
    /// Seconds since 1970.
    pub time: f64,
    pub job: String,
    pub attempt: u32,
    /// When rank 0's keeper began. With `job`, it names one set of keepers.
    pub started: f64,
    pub rank: Rank,
    pub commit: Option<u64>,
    /// `None` from a rank that has failed before it met the others, and cannot speak for them.
    pub spent: Option<Spent>,
    pub milestone: Milestone,
}

#[derive(Debug)]
pub enum Milestone {
    Start {
        world_size: u32,
    },
    /// The script has its `State`.
    Resume,
    /// Nothing has happened, and the job is still there.
    Progress,
    /// All of the job's hosts.
    Hosts(Vec<String>),
    Save {
        commit: Option<u64>,
    },
    Warning(String),
    Straggler(Straggler),
    /// With the name of the incident's file.
    Fault {
        name: String,
        incident: Box<Incident>,
    },
    /// What is known of a fault's consequences has changed.
    Outcome {
        name: String,
        outcome: Option<Outcome>,
        replay: Option<Replay>,
    },
    Restart {
        is_on_request: bool,
        restarts_used: u32,
    },
    Regroup {
        reason: RegroupReason,
        leaving: RankSet,
        hosts: Vec<String>,
        restarts_used: u32,
    },
    Preempt,
    /// `ending` is `finished`, `preempted`, `stopped` or `failed`.
    End {
        ending: &'static str,
        exit: Exit,
    },
}
