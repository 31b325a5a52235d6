//! Carries the orders and confirmations by which the hosts follow the commits in GPU memory.

use crate::protocol::peer_message::{Decision, Message, OffloadOrder};
use crate::protocol::view::JobView;
use crate::protocol::worker_message::{Commit, ToWorker};
use crate::recovery::Offload;
use crate::types::commit::{self, CommitId, Count, LagVote, LagWish, Resolution, Slot, Vote};
use crate::types::ranks::Rank;
use crate::types::timers;

use super::Node;

/// What this attempt's worker knows.
#[derive(Default)]
pub(super) struct Told {
    /// It has found its GPU slots whole, if it has any.
    has_resumed: bool,
    lag: (bool, Option<Slot>),
}

impl Node {
    /// How many commits the hosts' memory is behind the GPUs'. `None` if it does not lag.
    pub fn host_lag(&self) -> Option<u64> {
        let lags = self.commits.lag.is_on || self.is_ahead_on_gpu();
        lags.then(|| self.commits.counted() - self.commits.counted_on_host())
    }

    /// Whether the newest commit that counts is in a GPU slot, and not on all hosts.
    pub fn is_ahead_on_gpu(&self) -> bool {
        self.commits.lag.on_gpu.is_some()
    }

    pub(super) fn lag_vote(&self, commit: &Commit) -> LagVote {
        // These do not end a worker that waits for a dead one's offload.
        let is_barred = self.config.sidecar || !self.config.policy.intervenes();
        let wish = if is_barred { LagWish::Refuses } else { commit.lag };
        LagVote { wish, on_gpu: commit.gpu_slot.is_some().into() }
    }

    /// On rank 0, with the votes of all ranks. `None` if the commit must reach the hosts first.
    pub(super) fn count_or_defer(&mut self, vote: Vote) -> Option<Count> {
        let count = vote.count();
        if vote.lag.on_gpu > 0 && !count.is_on_gpu {
            let is_pending = self.commits.pending_id() == Some(vote.commit_id);
            self.commits.lag.deferred = is_pending.then_some(vote);
            return None;
        }
        Some(Count { lags: count.lags && !self.is_offload_overdue(), ..count })
    }

    fn is_offload_overdue(&self) -> bool {
        self.commits.lag.age(self.now) >= timers::LONGEST_LAG
    }

    pub(super) fn offload_if_due(&mut self) {
        let lag = &self.commits.lag;
        // Some rank may have missed the order, and no longer have that commit.
        let is_due =
            (lag.offload.is_none() && !lag.is_resting(self.now)) || self.is_offload_overdue();
        if self.rank == 0
            && is_due
            && self.attempt.worker.exit.is_none()
            && lag.newest().is_some_and(|newest| Some(newest) != lag.offloading())
        {
            self.pass_offload_order(OffloadOrder {
                on_hosts: self.commits.good(),
                next: lag.newest(),
            });
        }
    }

    /// Whether rank 0 should ask, as a broken link can keep the tree from confirming an offload.
    pub(super) fn misses_offload(&self) -> bool {
        self.rank == 0 && self.commits.lag.age(self.now) >= timers::QUERY_RETRY
    }

    pub(super) fn pass_offload_order(&mut self, order: OffloadOrder) {
        for child in commit::children(self.rank, self.world_size) {
            self.send(child, Message::Offload(order));
        }
        self.follow_offload_order(order);
    }

    pub(super) fn follow_offload_order(&mut self, order: OffloadOrder) {
        order.on_hosts.into_iter().for_each(|count| self.accept(count));
        let next = order.next.filter(|next| Some(*next) != self.commits.lag.offloading());
        let Some(commit_id) = next else { return };
        let Some(route) = self.commits.route_to_host(commit_id, &self.taken_slots()) else {
            return;
        };
        self.commits.lag.begin_offload(self.now, route, (self.rank, self.world_size));
        self.tell_of_offload();
    }

    pub(super) fn note_resume(&mut self) {
        self.attempt.told_of_lag.has_resumed = true;
        self.tell_of_offload();
    }

    fn tell_of_offload(&mut self) {
        match self.commits.lag.offload {
            Some(Offload { source: None, target, .. }) => {
                self.confirm_offload(self.rank, target.commit_id);
            }
            Some(Offload { source: Some(source), target, .. })
                if self.attempt.told_of_lag.has_resumed =>
            {
                let (commit_id, target) = (target.commit_id, target.slot);
                self.tell(ToWorker::Offload { commit_id, source, target });
            }
            _ => {}
        }
    }

    pub(super) fn confirm_offload(&mut self, from: Rank, commit_id: CommitId) {
        if !self.commits.lag.confirm(commit_id, from) {
            return;
        }
        match commit::parent(self.rank) {
            Some(parent) => self.send(parent, Message::Offloaded(commit_id)),
            None => self.count_on_hosts(commit_id),
        }
    }

    /// On rank 0.
    fn count_on_hosts(&mut self, commit_id: CommitId) {
        let deferred = self.commits.lag.deferred.filter(|vote| vote.commit_id == commit_id);
        let count =
            deferred.map_or(Count::on_hosts(commit_id, Resolution::Good), |vote| vote.count());
        self.commits.lag.begin_rest(self.now);
        self.accept(count);
        self.pass_offload_order(OffloadOrder { on_hosts: Some(count), next: None });
    }

    /// A decision can overtake the tree, or stand in for it. So it repeats the order.
    pub(super) fn decide_on_offload(&mut self, view: &JobView, decision: &mut Decision) {
        let Some(commit_id) = self.commits.lag.offloading().filter(|_| self.rank == 0) else {
            return;
        };
        let held = view.commits.held.get(&commit_id);
        let is_done = held.is_some_and(|ranks| ranks.len() == u64::from(self.world_size));
        let is_wanted = is_done || decision.commits.is_some() || self.misses_offload();
        if is_done {
            self.count_on_hosts(commit_id);
        }
        let (on_hosts, next) = (self.commits.good(), self.commits.lag.offloading());
        decision.offload = is_wanted.then_some(OffloadOrder { on_hosts, next });
    }

    /// Before the worker hears what has come of its last commit.
    pub(super) fn tell_of_lag(&mut self) {
        let lag = &self.commits.lag;
        let (is_on, on_gpu) = (lag.is_on, lag.on_gpu.map(|(_, slot)| slot));
        if std::mem::replace(&mut self.attempt.told_of_lag.lag, (is_on, on_gpu)) != (is_on, on_gpu)
        {
            let next = self.claim_free_slot();
            self.tell(ToWorker::Lag { is_on, on_gpu, next });
        }
    }

    /// A new worker learns this from the slot that it resumes from.
    pub(super) fn lag_at_start(&self) -> Told {
        let on_gpu = self.commits.lag.on_gpu.map(|(_, slot)| slot);
        Told { has_resumed: false, lag: (on_gpu.is_some(), on_gpu) }
    }
}
