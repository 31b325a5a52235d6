//! The state of many ranks in one value. Each keeper draws its own, and queries merge them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::census::Census;
use crate::protocol::replay::Evidence;
use crate::protocol::replicas::ReplicaView;
use crate::types::call::{COMMITS, CallPosition, Channel, Group, GroupId, Op, Signature, Splits};
use crate::types::cause::{Claim, Origin, Raised};
use crate::types::commit::Poll;
use crate::types::formations::FormationView;
use crate::types::idle::{Idleness, Standstill};
use crate::types::incident::ShownCall;
use crate::types::ranks::{Cohorts, Rank, RankSet};
use crate::types::stack::Stack;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobView {
    /// The ranks that answered.
    pub covered: RankSet,
    pub traits: Cohorts<Trait>,
    /// Ranks that a neighbour no longer hears.
    pub lost: Cohorts<Loss>,
    /// Ranks that a neighbour does hear.
    pub heard: RankSet,
    /// Ranks that a neighbour does not hear, and has not given up yet.
    pub quiet: RankSet,
    pub groups: BTreeMap<GroupId, GroupView>,
    pub channels: BTreeMap<Channel, ChannelView>,
    /// The oldest open call of each rank in each channel.
    pub waits: BTreeMap<Wait, Waiters>,
    /// The calls up to which some rank wants the histories compared.
    pub doubts: BTreeSet<CallPosition>,
    /// Those ranks, by the number of their request.
    pub doubters: Cohorts<u64>,
    pub formations: FormationView,
    /// The exceptions that ranks had in flight when they made their last calls.
    pub in_flight: Cohorts<Raised>,
    /// Answers to [`Question::history`](crate::protocol::peer_message::Question::history).
    pub histories: Cohorts<History>,
    /// And for each `all_to_all` in them: how many ranks have made it, and the sum of their splits.
    pub splits: BTreeMap<u64, (u64, Splits)>,
    /// A call whose own timeout has run out, with how long its rank waited.
    pub timed_out: Option<(Wait, Duration, Rank)>,
    /// Of the ranks that have [`Trait::Idle`].
    pub idleness: Option<Idleness>,
    /// Only under `--timeout auto`.
    pub standstill: Option<Standstill>,
    /// The error text of one failed call.
    pub backend_error: Option<String>,
    /// Failures that came together with the open fault, one for each reason.
    pub claims: Vec<Claim>,
    /// Only in a fault, or when the query asks for a look.
    pub activities: BTreeMap<Activity, Extras>,
    /// The same, for ranks that a keeper of their host has seen before they joined.
    pub latecomers: BTreeMap<Activity, RankSet>,
    /// Only for ranks that are blamed or have failed, since no two hosts would merge.
    pub hosts: Cohorts<String>,
    pub commits: Poll,
    pub replicas: ReplicaView,
    /// Only for a status: the percentage of time that ranks spend waiting.
    pub wait_ratios: Cohorts<u8>,
    /// Only for a status, too.
    pub census: Census,
    /// Only in a fault.
    pub replay: Evidence,
}

/// Something that is true of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trait {
    /// Its script is over, but its exit status is not settled.
    Exiting,
    /// And that status is likely to be a failure.
    Failing,
    Ended,
    /// Its heartbeat is late, though not yet for long enough to be a fault.
    Stopped,
    Frozen,
    /// It was told to stop.
    Stopping,
    /// It is in a phase that has time left, or under a debugger.
    Excused,
    /// It is in a phase whose time is up.
    Overran,
    /// It makes no calls or commits, and uses next to no CPU, GPU or I/O.
    Idle,
    /// It may wait for ever: its phase has no limit, or it is under a debugger.
    Exempt,
    /// It has gone on calling a cancelled group for the whole grace.
    Spinning,
    /// It has failed in a way that no restart mends.
    Unfixable,
    /// rankwatch held some of its GPU's memory when the fault came.
    HeldGpuMemory,
    /// It cannot read the commit that was kept there.
    LostGpuSlot,
    /// The next worker has begun to run the script.
    HasStandby,
    /// No other thread of it could make a call.
    Alone,
    /// It may be waiting for other ranks where the hooks cannot see.
    Foreign,
    /// It has cancelled its collectives for the open fault, or has none left to cancel.
    Armed,
    /// Its evidence for the open fault is in.
    Sampled,
    /// It has made a new default group since the open fault.
    Reformed,
    /// Its script will never get to make one.
    Stuck,
    /// Its host is being checked, or has failed the check and is not named in a verdict yet.
    Checking,
    /// It has passed, or was not to be checked.
    Checked,
    Unhealthy,
    /// Its keeper has asked the launcher for a new grouping of hosts.
    Regrouping,
    /// And the launcher has none.
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Loss {
    pub how: Lost,
    pub host: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lost {
    /// The connection closed with no goodbye.
    Closed,
    /// Silent for longer than the limit.
    Silent,
    Goodbye,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupView {
    pub group: Group,
    /// The ranks that destroyed it, by the exception that they had in flight.
    pub destroyed: Cohorts<Option<Raised>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChannelView {
    /// How many calls each rank has made.
    pub issued: Cohorts<u64>,
    /// Samples of place and digest. Two digests at one place are a disagreement.
    pub digests: BTreeSet<(u64, u64)>,
    /// Some rank's calls cannot be compared with the others'.
    pub opaque: bool,
    pub first_cancelled: Option<u64>,
    pub last_done: Option<u64>,
    /// The shortest time since a rank finished a call here.
    pub idle: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Wait {
    pub position: CallPosition,
    pub signature: Signature,
    pub stance: Stance,
    /// A thread cannot go on until this call ends.
    pub blocked: bool,
    /// It has lasted for `timers::CALL_STALLED`.
    pub stalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stance {
    /// Peers can meet it, but its own rank is not waiting for it.
    Posted,
    /// Not started. `behind` is a running call on the same stream.
    Queued {
        behind: Option<CallPosition>,
    },
    Running,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waiters {
    pub ranks: RankSet,
    pub longest: Duration,
    /// The limit is spent, counting from the start of the wait.
    pub long: bool,
    /// The limit is spent, counting from when the wait was last excused.
    pub overdue: bool,
}

/// One rank's calls in a channel, from place `first` on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct History {
    pub first: u64,
    pub signatures: Vec<Signature>,
    /// The digest at the place that was asked for, if the rank has come that far.
    pub digest: Option<u64>,
}

/// What a rank is doing. Ranks with equal activities form a cohort.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Activity {
    pub doing: String,
    pub stack: Stack,
}

/// What a cohort's lowest rank adds to its activity.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    pub ranks: RankSet,
    pub calls: Vec<ShownCall>,
    pub loaders: Vec<Stack>,
    pub phase: Option<String>,
    /// For a dead CUDA context.
    pub origin: Option<Origin>,
    /// Reads "the kernel indexSelectSmallIndex, launched at train.py:12".
    pub launch: Option<String>,
    pub details: Vec<String>,
}

fn merge_maps<K: Ord, V>(into: &mut BTreeMap<K, V>, from: BTreeMap<K, V>, merge: fn(&mut V, V)) {
    for (key, value) in from {
        match into.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert(value)),
            Entry::Occupied(mut entry) => merge(entry.get_mut(), value),
        }
    }
}

/// The smaller of two values that may be missing.
pub(crate) fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

impl JobView {
    pub fn merge(&mut self, other: Self) {
        self.covered |= &other.covered;
        self.traits.merge(other.traits);
        self.lost.merge(other.lost);
        self.heard |= &other.heard;
        self.quiet |= &other.quiet;
        merge_maps(&mut self.groups, other.groups, |a, b| a.destroyed.merge(b.destroyed));
        merge_maps(&mut self.channels, other.channels, |a, mut b| {
            a.issued.merge(b.issued);
            a.digests.append(&mut b.digests);
            a.opaque |= b.opaque;
            a.first_cancelled = least(a.first_cancelled, b.first_cancelled);
            a.last_done = a.last_done.max(b.last_done);
            a.idle = least(a.idle, b.idle);
        });
        merge_maps(&mut self.waits, other.waits, |a, b| {
            a.ranks |= &b.ranks;
            a.longest = a.longest.max(b.longest);
            a.long |= b.long;
            a.overdue |= b.overdue;
        });
        self.timed_out = least(self.timed_out, other.timed_out);
        self.idleness = self.idleness.into_iter().chain(other.idleness).reduce(Idleness::merge);
        self.standstill =
            self.standstill.into_iter().chain(other.standstill).reduce(Standstill::merge);
        self.doubts.extend(other.doubts);
        self.doubters.merge(other.doubters);
        self.formations.merge(other.formations);
        self.in_flight.merge(other.in_flight);
        merge_maps(&mut self.splits, other.splits, |a, b| *a = (a.0 + b.0, a.1 + b.1));
        self.histories.merge(other.histories);
        self.backend_error = least(self.backend_error.take(), other.backend_error);
        for claim in other.claims {
            match self.claims.iter_mut().find(|known| known.cause.same_reason(&claim.cause)) {
                Some(known) => known.culprits |= &claim.culprits,
                None => self.claims.push(claim),
            }
        }
        merge_maps(&mut self.activities, other.activities, |a, b| {
            let ranks = &a.ranks | &b.ranks;
            if b.ranks.first() < a.ranks.first() {
                *a = b;
            }
            a.ranks = ranks;
        });
        merge_maps(&mut self.latecomers, other.latecomers, |a, b| *a |= &b);
        self.hosts.merge(other.hosts);
        self.commits.merge(other.commits);
        self.replicas.merge(other.replicas);
        self.wait_ratios.merge(other.wait_ratios);
        self.census.merge(other.census);
        self.replay.merge(other.replay);
    }

    /// Gives those latecomers an activity that have not joined since they were seen.
    pub fn admit_latecomers(&mut self) {
        let mut placed = self.covered.clone();
        for (activity, ranks) in std::mem::take(&mut self.latecomers) {
            let ranks = ranks - &placed;
            if !ranks.is_empty() {
                placed |= &ranks;
                self.activities.insert(activity, Extras { ranks, ..Extras::default() });
            }
        }
    }

    pub fn awaits_a_commit(&self) -> bool {
        self.waits.keys().any(|wait| wait.position.channel == COMMITS && wait.stalled)
    }

    /// The ranks that have this trait.
    pub fn with(&self, wanted: Trait) -> RankSet {
        self.traits.matching(|found| *found == wanted)
    }

    /// The ranks that were lost in this way, and that no keeper hears.
    pub fn gone(&self, how: Lost) -> RankSet {
        self.lost.matching(|loss| loss.how == how) - &self.covered - &self.heard
    }

    /// The ranks that no keeper hears, and that may yet turn out to be there.
    pub fn awaited(&self) -> RankSet {
        &self.quiet - &self.covered - &self.heard - &self.gone(Lost::Goodbye)
    }

    /// The ranks that may be alive on the other side of a partition.
    pub fn cut_off(&self) -> RankSet {
        self.awaited() | &self.gone(Lost::Silent)
    }

    pub fn group(&self, channel: Channel) -> Option<&Group> {
        self.groups.get(&channel.group).map(|view| &view.group)
    }

    pub fn describe(&self, position: CallPosition, op: Op) -> String {
        position.describe(op, self.group(position.channel))
    }

    pub fn activity_of(&self, rank: Rank) -> Option<(&Activity, &Extras)> {
        self.activities.iter().find(|(_, extras)| extras.ranks.contains(rank))
    }
}
