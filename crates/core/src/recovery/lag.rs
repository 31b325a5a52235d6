//! Commits that count while they are only in GPU memory, and their offload to the hosts.
//!
//! Rank 0 orders the newest to be offloaded, and the next one once all ranks have confirmed that,
//! and the bus has had a rest. Until all have confirmed, the hosts keep the commit before, so they
//! always have one in common.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::recovery::Pinned;
use crate::types::commit::{self, CommitId, Count, Slot, Vote};
use crate::types::ranks::Rank;
use crate::types::timers;

/// A rest is so many times as long as the offload before it. A busy bus slows the launches of
/// kernels, and with them a step in which the GPU waits for the host.
const REST: u32 = 4;

pub struct Offload {
    /// With its slot on the host.
    pub target: Pinned,
    /// `None` if the worker has written it to the host itself.
    pub source: Option<Slot>,
    since: Time,
    /// This rank and its children, until each has confirmed.
    awaited: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Lag {
    /// The workers are to write their commits into GPU slots.
    pub is_on: bool,
    /// The newest commit that counts, with its GPU slot, until all hosts have it.
    pub on_gpu: Option<(Count, Slot)>,
    /// On rank 0: the votes for a commit that is to count only once all hosts have it.
    pub deferred: Option<Vote>,
    pub offload: Option<Offload>,
    /// On rank 0.
    rests_until: Time,
}

impl Lag {
    pub fn offloading(&self) -> Option<CommitId> {
        self.offload.as_ref().map(|offload| offload.target.commit_id)
    }

    /// What is to be offloaded next.
    pub fn newest(&self) -> Option<CommitId> {
        let deferred = self.deferred.map(|vote| vote.commit_id);
        deferred.or(self.on_gpu.map(|(count, _)| count.commit_id))
    }

    pub fn begin_offload(
        &mut self,
        now: Time,
        (source, target): (Option<Slot>, Pinned),
        (rank, world_size): (Rank, u32),
    ) {
        let awaited = commit::children(rank, world_size).chain([rank]).collect();
        self.offload = Some(Offload { target, source, since: now, awaited });
    }

    /// Says whether that was the last one that this rank has waited for.
    pub fn confirm(&mut self, commit_id: CommitId, from: Rank) -> bool {
        let offload = self.offload.as_mut().filter(|to| to.target.commit_id == commit_id);
        offload.is_some_and(|offload| offload.awaited.remove(&from) && offload.awaited.is_empty())
    }

    /// The commit that is whole on this rank's host, and is not known to be on all.
    pub fn offloaded(&self, rank: Rank) -> Option<Pinned> {
        let offload = self.offload.as_ref().filter(|offload| !offload.awaited.contains(&rank))?;
        Some(offload.target)
    }

    /// How long the offload has been under way.
    pub fn age(&self, now: Time) -> Duration {
        self.offload.as_ref().map(|offload| now.saturating_sub(offload.since)).unwrap_or_default()
    }

    /// On rank 0, as the last rank confirms the offload.
    pub fn begin_rest(&mut self, now: Time) {
        self.rests_until = now + (REST * self.age(now)).min(timers::LONGEST_BUS_REST);
    }

    /// There is no rest while the workers wait for a commit to count.
    pub fn is_resting(&self, now: Time) -> bool {
        now < self.rests_until && self.deferred.is_none()
    }

    /// The workers have gone, and with them any copy that was under way.
    pub fn restart(&mut self, keeps_gpu_memory: bool) {
        let on_gpu = self.on_gpu.filter(|_| keeps_gpu_memory);
        *self = Self { is_on: on_gpu.is_some(), on_gpu, ..Self::default() };
    }
}
