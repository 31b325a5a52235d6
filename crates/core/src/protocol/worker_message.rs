//! What a worker and its keeper tell each other. Calls go through the ring instead.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::census::Held;
use crate::protocol::replay::{ReplayConfig, ReplayNote};
use crate::types::call::{Call, Group, GroupId, SiteId};
use crate::types::cause::{Cause, Raised};
use crate::types::commit::{CommitId, LagWish, Resolution, Slot};
use crate::types::config::Policy;
use crate::types::duration::Limit;
use crate::types::formations::Formation;
use crate::types::ranks::{Rank, RankSet};
use crate::types::replicas::ReplicaSet;
use crate::types::stack::{Stack, StackSample};

/// The variable that names a worker's socket. The first byte on it brings the descriptors of a
/// socket for the State, the ring, the crash dump, the list of imports and the slots.
pub const SOCKET: &str = "_RANKWATCH_SOCKET";
/// The variable that names a fork server's socket.
pub const FORK_SERVER: &str = "_RANKWATCH_FORK_SERVER";

/// The real-time signal that makes a worker's main thread raise `Fault`.
pub const INTERRUPT_SIGNAL: i32 = 59;
/// The real-time signal that makes a worker write its stacks to the crash dump.
pub const DUMP_SIGNAL: i32 = 60;

/// Counts the faults of one attempt from 0.
pub type FaultNumber = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    /// Asks for a [`ToWorker::Endpoint`]. `store_host` shows which interface the job uses.
    Join {
        rank: Rank,
        world_size: u32,
        store_host: Option<String>,
    },
    /// Endpoints of neighbours, as the store has them now.
    Endpoints(Vec<Vec<u8>>),
    Group(Group),
    /// With the exception that was in flight, if any.
    Destroyed(GroupId, Option<Raised>),
    NewGroup(Formation),
    Site(SiteId, Stack),
    /// The exception that is in flight during the calls after this call id.
    InFlight(u64, Option<Raised>),
    /// Asks for a [`ToWorker::Checked`] with this number.
    Check(u64),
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
    /// The script has a context on the GPU with this UUID.
    UsesGpu(String),
    /// Which GPU lost its context, and what NVML says of it. A sentence each.
    GpuFindings(Vec<String>),
    /// The text of a kernel's failed assertion.
    Assertion(String),
    /// The backend gave an error, which the worker holds back until the cause is known.
    BackendError {
        call: Call,
        text: String,
    },
    /// A timeout that the script asked for has run out, and Gloo has closed the call's group.
    TimedOut {
        call: Call,
        waited: Duration,
    },
    /// The script has called a cancelled group again.
    Refused,
    /// The failure that follows would come back after any restart.
    Unfixable,
    /// The exception is armed and the collectives are cancelled.
    Armed,
    /// The script has its exception.
    Delivered,
    Sampled(StackSample),
    CallbacksDone,
    /// The script waits for GPU work that the cancel has not ended.
    GpuStuck,
    /// A new default group exists.
    Reformed,
    /// The script is over, and Python is shutting down.
    Exiting,
    /// The script has asked for a non-zero exit status, which it may yet take back.
    Failing,
    StateMade,
    /// How many slots have real memory.
    SlotsReady(u8),
    /// There is no memory for copies, for good. Asks for a [`ToWorker::SlotsInUse`].
    GivesUpCopies,
    /// What the commits from the next one on hold that other ranks must have too.
    Replicas(Vec<ReplicaSet>),
    Commit(Commit),
    /// The answer to [`ToWorker::Offload`].
    Offloaded(CommitId),
    /// The failure that follows is that the commit in a GPU slot cannot be read.
    LostGpuSlot,
    Replay(ReplayNote),
    /// Whether a thread waits for its last commit to count.
    AwaitsCommit(bool),
    /// Whether rankwatch holds memory on the GPU that the script could use.
    HoldsGpuMemory(bool),
    /// There is room for a standby that runs the script.
    RoomForStandby {
        on_gpu: bool,
    },
    /// This standby has come to its State.
    StandbyWaits(Held),
    /// SIGTERM has come, and is rankwatch's to handle.
    Preempted,
    /// The script will not stop for the request to restart with this number, for this reason.
    RefusesRestart(u32, String),
    /// The answer to [`ToWorker::Profile`], with the text of the script's own lines.
    ProfileSample(Stack),
    /// The fork server's imports do not fit this worker, for this reason. It waits to be replaced.
    PreloadUnusable(String),
    /// The script has put this secret in a variable.
    Secret(String),
}

/// A call of `commit()`, sent once its copy is done or under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub commit_id: CommitId,
    /// The worker's last call before it.
    pub call_id: u64,
    /// Names the save that the worker began from.
    pub origin: u64,
    /// The worker waits for the count before it makes any more calls.
    pub waits: bool,
    /// It waits, and can stop here.
    pub last: bool,
    /// False if it was skipped.
    pub written: bool,
    /// Where it goes, if not into the slot that the keeper has named.
    pub gpu_slot: Option<Slot>,
    pub lag: LagWish,
    /// How long commits have held the script up since the one before.
    pub took: Duration,
}

/// What a worker knows from its start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerConfig {
    pub report_dir: Vec<u8>,
    pub policy: Policy,
    pub sidecar: bool,
    /// A fork server follows this worker's imports.
    pub followed: bool,
    /// How many warm restarts there have been.
    pub round: u32,
    /// After a warm restart: a name for this attempt that all ranks share.
    pub epoch: Option<String>,
    pub state_dir: Option<Vec<u8>>,
    pub time_to_save: Limit,
    /// The slot with the last good commit. If it is a GPU slot, the host's copy goes on lagging.
    pub resume: Option<Slot>,
    /// A save with other settings is no error.
    pub resume_anyway: bool,
    /// The script may have been edited since the commit in `resume`.
    pub checks_settings: bool,
    /// The GPU has run out of memory, so commits are to take none of it.
    pub spares_gpu_memory: bool,
    pub replay: ReplayConfig,
    /// The slot for the first commit.
    pub next: Slot,
    /// Other hosts may join the job.
    pub is_elastic: bool,
    /// It runs ahead of a restart, and its State waits for a second [`ToWorker::Welcome`].
    pub is_standby: bool,
    /// It is to say whether there is room for one.
    pub wants_standby: bool,
    /// Where rank 0 serves the store, as the script's own port is the live job's.
    pub store_port: Option<u16>,
}

/// What a `Fault` is made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultInfo {
    pub number: FaultNumber,
    pub kind: String,
    pub culprits: RankSet,
    pub headline: String,
    /// The name of the incident file.
    pub report: String,
    /// The job was told to stop, so this is no news and callbacks do not run.
    pub expected: bool,
    /// The script is stuck where it will make no call, so it gets `Fault` at once.
    pub urgent: bool,
    /// A restart waits for this worker to end.
    pub awaits_restart: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message. A standby gets another when it takes over.
    Welcome(WorkerConfig),
    /// Rank 0's policy.
    Policy(Policy),
    /// What to put in the store, if the keeper can listen, and whose endpoints to look for.
    Endpoint {
        endpoint: Option<Vec<u8>>,
        neighbours: Vec<Rank>,
    },
    /// This neighbour has called with a key that the keeper does not know.
    LookUp(Rank),
    /// The keeper has a link to each neighbour.
    Linked,
    Fault(FaultInfo),
    /// Whether every finished collective of the job is proven to be good.
    Settled {
        number: FaultNumber,
        clean: bool,
    },
    /// The calls that had finished at that request agree with the other ranks'.
    Checked {
        request: u64,
        /// So do all up to this call id.
        call_id: u64,
    },
    /// Some rank's own timeout has closed this group, so its errors are the script's to handle.
    GivenUp(GroupId),
    /// No new default group can form any more.
    Abandon,
    /// Asks for a [`FromWorker::Sampled`].
    Look,
    /// What has come of the last commit, and the slot for the next.
    Counted {
        resolution: Resolution,
        next: Slot,
    },
    Lag {
        /// Commits are to go into GPU slots.
        is_on: bool,
        /// Has the newest commit that counts, which not all hosts have.
        on_gpu: Option<Slot>,
        /// The slot on the host that is free, unless there is such a commit.
        next: Slot,
    },
    /// Asks for a copy from a GPU slot to one on the host.
    Offload {
        commit_id: CommitId,
        source: Slot,
        target: Slot,
    },
    /// Commits are skipped until the last one has been counted.
    CommitsPaused,
    /// Another rank has not waited for the last commit's count, so this worker must not either.
    GoOn,
    /// A neighbour is on another host, so the last two slots are to have memory too.
    CopiesWanted,
    /// Nothing that is in the other slots will be read again.
    SlotsInUse(Vec<Slot>),
    /// The job is to stop at a commit.
    Preempt,
    /// The workers are to stop at a commit, and the job goes on with more of them.
    Grow,
    /// They are to stop at a commit for the request to restart with this number, or no longer.
    Restart(Option<u32>),
    /// Asks for a [`FromWorker::ProfileSample`].
    Profile,
    /// The answer to [`FromWorker::StateMade`]: the state folder may be read, or why not.
    StateDir(Result<(), String>),
    /// A sidecar's answer to [`FromWorker::Exiting`], once there is no save left to wait for.
    MayExit {
        saved: bool,
    },
}
