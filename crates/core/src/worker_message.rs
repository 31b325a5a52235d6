//! What a worker and its keeper tell each other. Calls go through the ring instead.

use serde::{Deserialize, Serialize};

use crate::call::{Call, Group, GroupId, SiteId};
use crate::cause::{Cause, Raised};
use crate::duration::Limit;
use crate::ranks::{Rank, RankSet};
use crate::stack::{Sighting, Stack};
use crate::terms::Policy;

/// The variable that hands a worker the descriptors of its socket, ring and crash dump.
pub const DESCRIPTORS: &str = "_RANKWATCH_DESCRIPTORS";

/// The real-time signal that makes a worker's main thread raise `Fault`.
pub const INTERRUPT_SIGNAL: i32 = 59;
/// The real-time signal that makes a worker write its stacks to the crash dump.
pub const DUMP_SIGNAL: i32 = 60;

/// Counts the faults of one attempt from 0.
pub type FaultNumber = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    /// Asks for a [`ToWorker::Card`]. `store_host` shows which interface the job uses.
    Join {
        rank: Rank,
        world_size: u32,
        store_host: Option<String>,
    },
    /// The cards of the neighbours that joined earlier.
    Cards(Vec<Vec<u8>>),
    Group(Group),
    /// With the exception that was in flight, if any.
    Destroyed(GroupId, Option<Raised>),
    Site(SiteId, Stack),
    PhaseEntered {
        id: u64,
        name: String,
        timeout: Option<Limit>,
    },
    PhaseLeft {
        id: u64,
    },
    Debugging(bool),
    /// This worker failed, as part of the given fault.
    Failed(FaultNumber, Cause),
    /// Which GPU lost its context, and what NVML says of it. A sentence each.
    GpuFindings(Vec<String>),
    /// The text of a kernel's failed assertion.
    Assertion(String),
    /// The backend gave an error, which the worker holds back until the cause is known.
    BackendError {
        call: Call,
        text: String,
    },
    /// The exception is armed and the collectives are cancelled.
    Armed,
    /// The script has its exception.
    Delivered,
    Sighted(Sighting),
    CallbacksDone,
    /// A new default group exists.
    Reformed,
    /// The script is over, and Python is shutting down.
    Exiting,
    /// The script has asked for a non-zero exit status, which it may yet take back.
    Failing,
}

/// What a `Fault` is made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub number: FaultNumber,
    pub kind: String,
    pub culprits: RankSet,
    pub headline: String,
    /// The name of the incident file.
    pub report: String,
    /// The job was told to stop, so this is no news and callbacks do not run.
    pub expected: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message.
    Welcome {
        report_dir: Vec<u8>,
        policy: Policy,
    },
    /// Rank 0's policy.
    Policy(Policy),
    /// What to put in the store, if the keeper can listen, and whose cards to look for.
    Card {
        card: Option<Vec<u8>>,
        neighbours: Vec<Rank>,
    },
    Fault(Notice),
    /// Whether every finished collective of the job is proven to be good.
    Settled {
        number: FaultNumber,
        clean: bool,
    },
    /// No new default group can form any more.
    Abandon,
    /// Asks for a [`FromWorker::Sighted`].
    Look,
}
