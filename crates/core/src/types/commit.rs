//! When a commit counts, and which slot of the keeper's memory holds it.
//!
//! A rank casts a vote once its copy is whole. Votes are added up along a tree whose root is
//! rank 0, which alone decides. Where the tree cannot settle it, a query collects the same votes.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::types::call::{CallPosition, Group, Route};
use crate::types::ranks::{Rank, RankSet};

/// One of the keeper's pieces of snapshot memory.
pub type Slot = u8;

/// These have only the rest of a commit, whose tensors on the GPU lie in memory of that GPU.
pub const GPU_SLOTS: Range<Slot> = 8..11;

/// Names a commit. It is the same on all ranks, and later commits are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitId {
    /// How many warm restarts came before it.
    pub round: u32,
    /// How many faults this worker had recovered from.
    pub generation: u32,
    /// Counts the calls of `commit()` in the generation, from 1.
    pub count: u64,
}

impl CommitId {
    /// What a worker writes last into a slot. It is never zero.
    pub fn seal(self) -> u64 {
        u64::from(self.round) << 48 ^ u64::from(self.generation) << 38 ^ self.count << 1 | 1
    }
}

/// The commits that a keeper needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needed {
    /// Its worker may yet make any after this one.
    pub after: CommitId,
    /// At most one for each slot.
    pub kept: Vec<CommitId>,
}

/// What some ranks say of a commit that is whole on each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub commit_id: CommitId,
    pub ranks: u32,
    /// Zero for the whole job if all ranks made the same calls before the commit.
    pub sum: u64,
    /// Likewise, if all their replicas are equal.
    pub replicas: u64,
    /// Names the save that the ranks began from. `None` if they began from different ones.
    pub origin: Option<u64>,
    /// Each of them waits in this commit, and can stop there.
    pub last: bool,
    pub reach: Reach,
    /// Each has room for a standby that runs the script.
    pub standby_fits: bool,
    pub lag: LagVote,
}

/// Whether the host's copy should lag behind commits in GPU slots. The greatest wish wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LagWish {
    #[default]
    Agrees,
    /// The copy to the host takes about as long as a step, or longer.
    Wants,
    Refuses,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LagVote {
    pub wish: LagWish,
    /// How many ranks have this commit in a GPU slot.
    pub on_gpu: u32,
}

/// Whether some ranks can copy their commits to other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    /// One of them has a neighbour on another host.
    pub spans_hosts: bool,
    /// The lowest that has none.
    pub without_holder: Option<Rank>,
    /// Each has the memory for it.
    pub has_room: bool,
    /// The lowest that has found that it never will.
    pub given_up: Option<Rank>,
}

impl Reach {
    fn add(&mut self, other: Self) {
        self.spans_hosts |= other.spans_hosts;
        self.without_holder = self.without_holder.into_iter().chain(other.without_holder).min();
        self.has_room &= other.has_room;
        self.given_up = self.given_up.into_iter().chain(other.given_up).min();
    }
}

impl Vote {
    pub fn add(&mut self, other: &Self) {
        self.ranks = self.ranks.saturating_add(other.ranks);
        self.sum = self.sum.wrapping_add(other.sum);
        self.replicas = self.replicas.wrapping_add(other.replicas);
        self.origin = self.origin.filter(|_| self.origin == other.origin);
        self.last &= other.last;
        self.standby_fits &= other.standby_fits;
        self.reach.add(other.reach);
        self.lag.wish = self.lag.wish.max(other.lag.wish);
        self.lag.on_gpu = self.lag.on_gpu.saturating_add(other.lag.on_gpu);
    }

    pub fn count(&self) -> Count {
        let resolution = match (self.origin, self.last) {
            (None, _) => Resolution::Refused,
            (_, true) => Resolution::Last,
            (_, false) => Resolution::Good,
        };
        let is_on_gpu = self.lag.on_gpu == self.ranks && resolution == Resolution::Good;
        let lags = self.lag.wish == LagWish::Wants;
        Count { commit_id: self.commit_id, resolution, is_on_gpu, lags }
    }
}

/// A rank's part of [`Vote::sum`] for one channel. The parts of the channel's ranks cancel out.
pub fn share(me: Rank, group: &Group, position: CallPosition, digest: u64) -> u64 {
    let hash = FxBuildHasher.hash_one((position, digest));
    let (first, ranks) = match position.channel.route {
        Route::All => (group.members.first(), group.members.len()),
        Route::Pair { from, to, .. } => (Some(from), 1 + u64::from(from != to)),
        Route::AnySource { .. } => return 0,
    };
    if first == Some(me) { hash.wrapping_mul(1u64.wrapping_sub(ranks)) } else { hash }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resolution {
    Good,
    /// Good, and every rank stops there.
    Last,
    /// Some rank has passed it over.
    Void,
    /// The ranks began from different saves.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub commit_id: CommitId,
    pub resolution: Resolution,
    /// It is in a GPU slot on each rank, and not on the hosts.
    pub is_on_gpu: bool,
    /// The next commit is to go into GPU slots.
    pub lags: bool,
}

impl Count {
    pub const fn on_hosts(commit_id: CommitId, resolution: Resolution) -> Self {
        Self { commit_id, resolution, is_on_gpu: false, lags: false }
    }
}

/// The commits that a query finds undecided, and those that it finds in memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Poll {
    pub latest: Option<CommitId>,
    pub votes: BTreeMap<CommitId, Vote>,
    /// The latest after which some rank has gone on, without its count.
    pub gone_past: Option<CommitId>,
    /// How far each channel had come on each rank when it committed, with the digest.
    pub places: BTreeSet<(CallPosition, u64)>,
    /// The last calls of `all_to_all` before it, whose split sizes are in no digest.
    pub exchanges: BTreeSet<CallPosition>,
    /// For each good commit, the ranks whose part of it some keeper has.
    pub held: BTreeMap<CommitId, RankSet>,
}

impl Poll {
    pub fn merge(&mut self, mut other: Self) {
        self.latest = self.latest.max(other.latest);
        self.gone_past = self.gone_past.max(other.gone_past);
        self.places.append(&mut other.places);
        self.exchanges.append(&mut other.exchanges);
        for (commit_id, vote) in other.votes {
            self.votes.entry(commit_id).and_modify(|known| known.add(&vote)).or_insert(vote);
        }
        for (commit_id, ranks) in other.held {
            *self.held.entry(commit_id).or_default() |= &ranks;
        }
    }

    /// The newest commit of which every rank's part is held.
    pub fn newest_whole(&self, world_size: u32) -> Option<CommitId> {
        let whole = self.held.iter().rfind(|(_, ranks)| ranks.len() == u64::from(world_size));
        whole.map(|(commit_id, _)| *commit_id)
    }

    /// The ranks that the most complete commit lacks.
    pub fn gone(&self, world_size: u32) -> RankSet {
        let most = self.held.values().max_by_key(|ranks| ranks.len());
        most.map(|ranks| RankSet::all(world_size) - ranks).unwrap_or_default()
    }

    /// The places in channels where ranks committed at different points, which a background thread
    /// or a posted receive can bring about. Their histories show whether they agree so far.
    pub fn uneven(&self, world_size: u32) -> impl Iterator<Item = CallPosition> {
        let pairs = self.places.iter().zip(self.places.iter().skip(1));
        let places =
            pairs.filter(|(a, b)| a.0.channel == b.0.channel).flat_map(|(a, b)| [a.0, b.0]);
        let is_off = self.votes.values().any(|all| all.ranks == world_size && all.sum != 0);
        places.chain(self.exchanges.iter().copied().filter(move |_| is_off))
    }
}

/// What rank 0 makes of a [`Poll`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitDecision {
    pub latest: Option<Count>,
    /// An undecided commit before this one will never count.
    pub void_before: Option<CommitId>,
    /// No rank may wait right after this commit. One that has gone on may have a call on its GPU
    /// that waits for them, and CUDA can hold its copy, and so the count, back until that ends.
    pub gone_past: Option<CommitId>,
    /// Some keepers do not answer, and training must not wait for them.
    pub paused: bool,
}

/// The rank to which this one passes its vote. It is one of its neighbours.
pub fn parent(rank: Rank) -> Option<Rank> {
    rank.checked_ilog2().map(|highest| rank ^ 1 << highest)
}

pub fn children(rank: Rank, world_size: u32) -> impl Iterator<Item = Rank> {
    let first = rank.checked_ilog2().map_or(0, |highest| highest + 1);
    (first..Rank::BITS).map(move |bit| rank | 1 << bit).take_while(move |child| *child < world_size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::call::Channel;

    #[test]
    fn shares_cancel_out_only_where_ranks_agree() {
        let members = [2, 5, 9].into_iter().collect();
        let group = Group { id: 1, name: String::new(), members, on_gpu: false };
        let position = CallPosition { channel: Channel { group: 1, route: Route::All }, seq: 7 };
        let sum = |digests: [u64; 3]| {
            let shares = group.members.iter().zip(digests);
            shares.fold(0u64, |sum, (me, digest)| {
                sum.wrapping_add(share(me, &group, position, digest))
            })
        };
        assert_eq!(sum([3, 3, 3]), 0);
        assert!([[5, 3, 3], [3, 5, 3], [3, 5, 5]].into_iter().all(|digests| sum(digests) != 0));
    }
}
