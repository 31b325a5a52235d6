//! Carries the orders and confirmations for copies on other hosts.

use crate::protocol::peer_message::{CopyOrder, Message};
use crate::protocol::worker_message::ToWorker;
use crate::recovery::{Pinned, candidates};
use crate::types::commit::{self, CommitId, Needed, Reach, Slot};
use crate::types::ranks::{Rank, RankSet};

use super::{Action, Node};

/// The first commits can come before the last links do.
const COMMITS_BEFORE_A_WARNING: u64 = 10;

impl Node {
    /// The neighbour on another host that holds this rank's copies.
    pub fn holder(&self) -> Option<Rank> {
        candidates(self.rank, self.world_size)
            .find(|rank| self.links.host(*rank).is_some_and(|host| host != self.identity.host))
    }

    /// Whether the worker is to give the slots for copies their memory.
    pub fn wants_copies(&self) -> bool {
        !self.copies.are_given_up() && self.holder().is_some()
    }

    pub(super) fn give_up_copies(&mut self) {
        self.copies.give_up();
        self.actions.push(Action::Release { keep: Vec::new() });
        let in_use = self.commits.good_slot().into_iter().chain(self.saves.slot());
        self.tell(ToWorker::SlotsInUse(in_use.collect()));
    }

    /// The newest commit that is known to be whole on two hosts.
    pub fn kept_commit(&self) -> Option<CommitId> {
        self.copies.kept().map(|kept| kept.commit_id)
    }

    /// Whether a commit of these keepers is as safe as it will get, so that none from before is
    /// needed. The order for the first copy has come before the second commit counts.
    pub fn has_safe_commit(&self) -> bool {
        let makes_no_copies = self.commits.counted() > 1 && !self.copies.are_in_use();
        makes_no_copies || self.kept_commit().or(self.saves.saved()).is_some()
    }

    /// How many commits have counted since the one that is kept. `None` if the job makes no copies.
    pub fn copy_lag(&self) -> Option<u64> {
        let kept = self.copies.kept().map_or(0, |kept| kept.counted);
        self.copies.are_in_use().then(|| self.commits.counted() - kept)
    }

    /// Where this rank's own part of that commit is, if it still has it.
    pub fn slot_of(&self, commit_id: CommitId) -> Option<Slot> {
        self.own_commits().find(|own| own.commit_id == commit_id).map(|own| own.slot)
    }

    /// The other ranks whose part of that commit is here.
    pub fn held_of(&self, commit_id: CommitId) -> RankSet {
        self.copies.held().get(&commit_id).cloned().unwrap_or_default()
    }

    fn own_commits(&self) -> impl Iterator<Item = Pinned> {
        let offloaded = self.commits.lag.offloaded(self.rank);
        self.copies.pinned().chain(self.commits.on_host()).chain(offloaded)
    }

    /// Each commit of which anything is here, with the ranks whose part is.
    pub(super) fn holdings(&self) -> impl Iterator<Item = (CommitId, RankSet)> {
        let me = RankSet::one(self.rank);
        self.own_commits().map(move |own| (own.commit_id, self.held_of(own.commit_id) | &me))
    }

    /// Besides the good commit's.
    pub(super) fn taken_slots(&self) -> Vec<Slot> {
        self.copies.pinned().map(|pinned| pinned.slot).chain(self.saves.slot()).collect()
    }

    pub(super) fn claim_free_slot(&mut self) -> Slot {
        self.commits.claim_free_slot(&self.taken_slots())
    }

    pub fn needed_commits(&self) -> Needed {
        self.commits.needed(self.restarts.round(), &self.taken_slots())
    }

    pub(super) fn reach(&self) -> Reach {
        let has_holder = self.holder().is_some();
        Reach {
            spans_hosts: has_holder,
            without_holder: (!has_holder).then_some(self.rank),
            has_room: self.copies.have_room(self.config.saves),
            given_up: self.copies.are_given_up().then_some(self.rank),
        }
    }

    /// On rank 0, with the votes of all ranks.
    pub(super) fn note_reach(&mut self, reach: Reach) {
        self.copies.set_possible(reach.without_holder.is_none() && reach.has_room);
        if let Some(rank) = reach.given_up
            && self.warned.insert("no memory for copies".to_owned())
        {
            self.actions.push(Action::Warn(format!(
                "rank {rank} has no memory for two more snapshots of its State, so commits are not \
                 copied to other hosts, and a lost host costs all since the last save. Give the \
                 job more memory, or put less in State."
            )));
        }
        if let Some(rank) = reach.without_holder
            && reach.spans_hosts
            && self.commits.counted() >= COMMITS_BEFORE_A_WARNING
            && self.warned.insert("no holder".to_owned())
        {
            self.actions.push(Action::Warn(format!(
                "rank {rank} has no link to another host, so commits are not copied, and a lost \
                 host costs all since the last save. Spread the ranks evenly over the hosts."
            )));
        }
    }

    pub(super) fn copy_if_due(&mut self) {
        // Once the workers end, the survivors of a loss choose from what they hold.
        if self.rank == 0
            && self.attempt.worker.exit.is_none()
            && let Some(order) = self.copies.next_order(self.commits.good_id())
        {
            self.follow_copy_order(order);
        }
    }

    pub(super) fn follow_copy_order(&mut self, order: CopyOrder) {
        for child in commit::children(self.rank, self.world_size) {
            self.send(child, Message::Copy(order));
        }
        let next = self.commits.on_host().filter(|good| Some(good.commit_id) == order.next);
        let next = next.zip(self.holder()).filter(|_| !self.copies.are_given_up());
        self.copies.follow(order, next.map(|(pinned, _)| pinned), self.rank, self.world_size);
        let keep = self.copies.pinned().map(|pinned| pinned.commit_id).collect();
        self.actions.push(Action::Release { keep });
        match (next, order.next) {
            (Some((Pinned { commit_id, slot, .. }, to)), _) => {
                self.actions.push(Action::Pin { commit_id, slot });
                self.actions.push(Action::Copy { commit_id, slot, to });
            }
            // A query's decision has overtaken the order, and a later commit counts already.
            (None, Some(commit_id)) => self.miss_copy(commit_id),
            (None, None) => {}
        }
    }

    pub(super) fn confirm_copy(&mut self, from: Rank, commit_id: CommitId) {
        if self.copies.confirm(commit_id, from)
            && let Some(parent) = commit::parent(self.rank)
        {
            self.send(parent, Message::Copied(commit_id));
        }
    }

    pub(super) fn miss_copy(&mut self, commit_id: CommitId) {
        match (commit::parent(self.rank), self.copies.withdraw(commit_id)) {
            (Some(parent), _) => self.send(parent, Message::CopyMissed(commit_id)),
            (None, Some(order)) => self.follow_copy_order(order),
            (None, None) => {}
        }
    }
}
