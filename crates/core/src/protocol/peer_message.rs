//! What keepers tell each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::replay::{ReplayDecision, RestartPlan};
use crate::protocol::replicas::Review;
use crate::protocol::restart::RestartRequest;
use crate::protocol::tally::Tally;
use crate::protocol::view::JobView;
use crate::protocol::waits::{Pair, WaitsReply};
use crate::protocol::worker_message::FaultNumber;
use crate::types::call::{CallPosition, GroupId};
use crate::types::cause::Claim;
use crate::types::commit::{CommitDecision, CommitId, Count, Vote};
use crate::types::config::JobConfig;
use crate::types::incident::{self, Incident};
use crate::types::ranks::{Cohorts, Rank, RankSet};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Heartbeat,
    /// Flooded from rank 0.
    JobConfig(JobConfig),
    /// Flooded; the first for each fault counts.
    Alarm(Alarm),
    /// Flooded: someone wants a query later than this one.
    Ask {
        after: u64,
    },
    /// A query on its way out. The sender waits `budget` and a little more for the reply.
    Query {
        query_id: QueryId,
        question: Question,
        budget: Duration,
    },
    /// A query on its way back.
    Reply {
        query_id: QueryId,
        view: Box<JobView>,
    },
    /// Flooded: what the judge made of a query.
    Decision(Box<Decision>),
    /// Routed to one rank.
    Tally {
        to: Rank,
        tally: Tally,
    },
    /// The sender is leaving on purpose.
    Goodbye,
    /// Up the tree of commits.
    Vote(Vote),
    /// And down it.
    Count(Count),
    /// Down the tree.
    Offload(OffloadOrder),
    /// Up it: the sender and all below it have this commit on their hosts.
    Offloaded(CommitId),
    /// Down the tree.
    Copy(CopyOrder),
    /// Up it: the copies of the sender and all below it have arrived.
    Copied(CommitId),
    /// Up it: one of them no longer had that commit.
    CopyMissed(CommitId),
    /// The sender has restarted, from this commit, and what it says next is about the new round.
    Restart {
        round: u32,
        /// The newest on the hosts, and then any newer one in GPU slots.
        good: Vec<Count>,
        /// A restart has been made to give the script all of the GPU's memory.
        spares_gpu_memory: bool,
        plan: RestartPlan,
    },
    /// Flooded from rank 0, or from the lowest survivor of a loss.
    Save(SaveOrder),
    /// Flooded.
    Saved {
        number: u32,
        error: Option<SaveError>,
    },
    /// Flooded: a sidecar's worker is exiting, and waits until this commit is saved.
    LastSaveWanted {
        commit_id: CommitId,
        /// It exits with an error.
        failing: bool,
    },
    /// Flooded: this commit is the job's last, and will not be saved.
    LastSaveFailed(CommitId),
    /// Flooded: the job is to stop at a commit.
    Preempt,
    /// Flooded: the workers are to stop at a commit, so that a host can join.
    Grow,
    /// Flooded: the workers are to stop at a commit, and the script is to start again.
    RestartWanted(RestartRequest),
    /// Flooded: a rank will not stop for the request with this number.
    RestartRefused {
        number: u32,
        why: String,
    },
    /// Flooded: standbys are to run the script, with their store at this port, or to be dropped.
    Standbys(Option<u16>),
    /// Down the tree of commits: asks for the waits since the last such message, which it counts.
    WaitsWanted(u64),
    /// Up it.
    Waits(WaitsReply),
    /// Down it: whose stacks are sampled from now on.
    Profile(Option<Pair>),
}

impl Message {
    pub fn outlasts_a_restart(&self) -> bool {
        use Message::{
            Copied, Copy, CopyMissed, Goodbye, Heartbeat, Preempt, Restart, Save, Saved,
        };
        matches!(self, Heartbeat | Goodbye | Restart { .. } | Save(_) | Saved { .. } | Preempt)
            || matches!(self, Copy(_) | Copied(_) | CopyMissed(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OffloadOrder {
    /// All hosts have it.
    pub on_hosts: Option<Count>,
    /// It is to be copied to them now.
    pub next: Option<CommitId>,
}

/// Every other commit is released.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CopyOrder {
    /// It is whole on two hosts.
    pub kept: Option<CommitId>,
    /// It is to be copied now.
    pub next: Option<CommitId>,
}

/// What the launcher needs to go on with other hosts. Every worker that can be reached has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Regroup {
    pub reason: RegroupReason,
    /// The ranks that are lost or on unhealthy hosts.
    pub leaving: RankSet,
    /// The ranks whose host is to swap places with another.
    pub suspects: RankSet,
    /// The newest commit of which the keepers that answer hold every rank.
    pub commit_id: Option<CommitId>,
    /// With this one, unless the job grows.
    pub restarts_used: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RegroupReason {
    Lost,
    Unhealthy,
    Growing,
    /// To see whether a fault follows its host or its rank.
    Swap,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveOrder {
    pub number: u32,
    pub count: Count,
    /// How many saves in a row have just lost their saver.
    pub retries: u8,
    /// The ranks whose holders save in their place.
    pub lost: RankSet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveError {
    pub text: String,
    /// The saver was killed or frozen, so another may well succeed.
    pub lost_saver: bool,
}

/// Names one query. Later queries have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId {
    pub number: u64,
    pub leader: Rank,
}

/// What a query collects beyond the usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// Fresh stacks.
    pub look: bool,
    /// The calls that led up to this one.
    pub history: Option<CallPosition>,
    /// It is for `rankwatch status`, and leads to no decision.
    pub status: bool,
}

/// The first news of a fault.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    pub job: String,
    pub attempt: u32,
    pub number: FaultNumber,
    /// Seconds since 1970.
    pub time: f64,
    pub claim: Claim,
    /// The last calls that the culprit finished. The others are about to finish them too.
    pub finished: Vec<CallPosition>,
    /// The lowest rank of this side, if the fault was found while other ranks were cut off.
    pub side: Option<Rank>,
}

impl Alarm {
    pub fn file_name(&self) -> String {
        let name = incident::file_name(&self.job, self.attempt, self.number);
        match (self.side, name.strip_suffix(".json")) {
            (Some(side), Some(stem)) => format!("{stem}-side{side}.json"),
            _ => name,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub query_id: QueryId,
    /// Ranks whose wait starts afresh, because whom they wait for may take its time.
    pub excused: RankSet,
    /// Ranks that answered, though a link to them is broken.
    pub vouched: RankSet,
    /// The ranks whose doubts are cleared, by the number of their request.
    pub checked: Cohorts<u64>,
    /// A group that a timeout of the script's has closed, and whom to blame if that goes uncaught.
    pub given_up: Option<(GroupId, Claim)>,
    pub warning: Option<Warning>,
    pub fault: Option<FaultDecision>,
    pub replay: Option<ReplayDecision>,
    pub offload: Option<OffloadOrder>,
    pub commits: Option<CommitDecision>,
    pub replicas: Option<Review>,
    /// The hosts that are to check themselves.
    pub check_hosts: Vec<String>,
    pub regroup: Option<Regroup>,
    /// Why the job ends although it might have restarted.
    pub remark: Option<String>,
    /// Every worker has ended, and the last check is done.
    pub over: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    /// Warnings with the same key are printed once.
    pub key: String,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultDecision {
    /// The alarm that all keepers go by from now on.
    pub alarm: Alarm,
    /// `None` where the whole job was told to stop.
    pub incident: Option<Incident>,
    /// The ranks that the incident has evidence from.
    pub covered: RankSet,
    /// The evidence is in, or no longer waited for.
    pub complete: bool,
    /// No collective finished with garbage or in disagreement. `None` until that is known.
    pub clean: Option<bool>,
    pub fate: Fate,
    /// The handlers have had their grace already.
    pub grace_is_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fate {
    /// All workers live, and the script decides.
    Open,
    /// A worker is gone, so the others have the grace.
    Ending,
    /// A new default group has formed on all ranks.
    Closed,
}
