//! Which commit is on two hosts, and which is on its way there.
//!
//! Rank 0 orders one good commit at a time to be copied, along the tree of commits. Each rank pins
//! its slot and sends it to its holder, a neighbour on another host. Once all have arrived that
//! commit is kept, and only then is the one before it released.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::peer_message::CopyOrder;
use crate::types::commit::{self, CommitId, Slot};
use crate::types::ranks::{Rank, RankSet};

/// A commit of this rank's whose slot is not written again.
#[derive(Clone, Copy)]
pub struct Pinned {
    pub commit_id: CommitId,
    pub slot: Slot,
    /// How many commits had counted, with this one.
    pub counted: u64,
}

struct Transfer {
    pinned: Pinned,
    /// This rank and those of its children that have yet to confirm.
    awaited: BTreeSet<Rank>,
}

#[derive(Default)]
pub struct Copies {
    /// How many slots have real memory.
    slots: u8,
    /// This rank needs that memory for its State.
    given_up: bool,
    /// On rank 0: the last commit's votes say that all ranks can make copies.
    are_possible: bool,
    /// The last order named a commit, which some rank may have pinned.
    are_ordered: bool,
    /// The latest commit that was ordered, whatever came of it.
    ordered: Option<CommitId>,
    kept: Option<Pinned>,
    transfer: Option<Transfer>,
    /// The other ranks' copies that are whole here.
    held: BTreeMap<CommitId, RankSet>,
}

/// The ranks that may hold this one's copies, best first. All are its neighbours.
///
/// Going half way round spreads the copies evenly, and puts them in another rack.
pub fn candidates(rank: Rank, world_size: u32) -> impl Iterator<Item = Rank> {
    let (rank, size) = (u64::from(rank), u64::from(world_size));
    let half = (size / 2).checked_ilog2();
    let bits =
        half.into_iter().flat_map(|half| [half, half + 1].into_iter().chain((0..half).rev()));
    let steps = bits.map(|bit| 1 << bit).filter(move |step| *step < size);
    let forward = steps.clone().map(move |step| rank + step);
    forward.chain(steps.map(move |step| rank + size - step)).map(move |to| (to % size) as Rank)
}

impl Copies {
    pub fn set_slots(&mut self, slots: u8) {
        self.slots = slots;
    }

    /// Besides the good commit, the one being written and any being saved, two can be pinned.
    pub fn have_room(&self, saves: bool) -> bool {
        !self.given_up && self.slots >= 4 + u8::from(saves)
    }

    /// The other ranks release theirs once this rank's next vote has reached rank 0.
    pub fn give_up(&mut self) {
        (self.given_up, self.kept, self.transfer) = (true, None, None);
        self.held.clear();
    }

    pub fn are_given_up(&self) -> bool {
        self.given_up
    }

    pub fn set_possible(&mut self, are_possible: bool) {
        self.are_possible = are_possible;
    }

    pub fn are_in_use(&self) -> bool {
        self.pinned().next().is_some()
    }

    pub fn kept(&self) -> Option<Pinned> {
        self.kept
    }

    pub fn pinned(&self) -> impl Iterator<Item = Pinned> {
        self.kept.into_iter().chain(self.transfer.as_ref().map(|transfer| transfer.pinned))
    }

    pub fn held(&self) -> &BTreeMap<CommitId, RankSet> {
        &self.held
    }

    /// On rank 0: what all ranks are to do now, if anything.
    pub fn next_order(&self, good: Option<CommitId>) -> Option<CopyOrder> {
        if !self.are_possible {
            return self.are_ordered.then_some(CopyOrder { kept: None, next: None });
        }
        let next = good.filter(|_| good > self.ordered);
        match &self.transfer {
            Some(transfer) if transfer.awaited.is_empty() => {
                Some(CopyOrder { kept: Some(transfer.pinned.commit_id), next })
            }
            Some(_) => None,
            None => next.map(|_| CopyOrder { kept: self.kept.map(|kept| kept.commit_id), next }),
        }
    }

    /// Releases what the order does not name. `next` is its next commit, if this rank has that.
    pub fn follow(&mut self, order: CopyOrder, next: Option<Pinned>, rank: Rank, world_size: u32) {
        let kept = self.pinned().find(|pinned| Some(pinned.commit_id) == order.kept);
        let awaited = commit::children(rank, world_size).chain([rank]).collect();
        (self.kept, self.transfer) = (kept, next.map(|pinned| Transfer { pinned, awaited }));
        self.ordered = self.ordered.max(order.next);
        self.are_ordered = order.kept.or(order.next).is_some();
        self.held.retain(|commit_id, _| Some(*commit_id) == order.kept);
    }

    pub fn hold(&mut self, commit_id: CommitId, rank: Rank) {
        if self.pinned().any(|pinned| pinned.commit_id == commit_id) {
            self.held.entry(commit_id).or_default().insert(rank);
        }
    }

    /// `from` is this rank, or a child for all below it. Says whether that was the last, once.
    pub fn confirm(&mut self, commit_id: CommitId, from: Rank) -> bool {
        let transfer = self.transfer.as_mut().filter(|to| to.pinned.commit_id == commit_id);
        transfer.is_some_and(|to| to.awaited.remove(&from) && to.awaited.is_empty())
    }

    /// On rank 0: the order that takes back a commit which some rank no longer had.
    pub fn withdraw(&self, commit_id: CommitId) -> Option<CopyOrder> {
        self.transfer.as_ref().filter(|transfer| transfer.pinned.commit_id == commit_id)?;
        Some(CopyOrder { kept: self.kept.map(|kept| kept.commit_id), next: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(count: u64) -> CommitId {
        CommitId { count, ..CommitId::default() }
    }

    /// As rank 0 of two.
    fn order(copies: &mut Copies, good: u64) -> Option<CopyOrder> {
        let order = copies.next_order(Some(commit(good)))?;
        let pin = |commit_id| Pinned { commit_id, slot: good as Slot, counted: good };
        copies.follow(order, order.next.map(pin), 0, 2);
        Some(order)
    }

    fn pinned(copies: &Copies) -> Vec<u64> {
        copies.pinned().map(|pinned| pinned.commit_id.count).collect()
    }

    #[test]
    fn a_kept_commit_is_released_only_when_a_later_one_has_arrived_everywhere() {
        let mut copies = Copies { are_possible: true, ..Copies::default() };
        order(&mut copies, 1);
        copies.hold(commit(1), 1);
        assert!(!copies.confirm(commit(1), 0) && copies.confirm(commit(1), 1));
        order(&mut copies, 2);
        copies.confirm(commit(2), 1);
        assert!(order(&mut copies, 5).is_none());
        assert_eq!((pinned(&copies), copies.held().len()), (vec![1, 2], 1));
        copies.confirm(commit(2), 0);
        order(&mut copies, 5);
        assert_eq!((pinned(&copies), copies.held().len()), (vec![2, 5], 0));
    }

    #[test]
    fn a_withdrawn_commit_is_not_ordered_again_and_its_late_copies_are_not_held() {
        let mut copies = Copies { are_possible: true, ..Copies::default() };
        order(&mut copies, 1);
        copies.follow(copies.withdraw(commit(1)).unwrap(), None, 0, 2);
        copies.hold(commit(1), 1);
        assert!(order(&mut copies, 1).is_none() && copies.held().is_empty());
        assert!(order(&mut copies, 2).is_some());
    }

    #[test]
    fn on_equal_hosts_each_rank_has_a_holder_and_none_holds_more_than_two() {
        for (hosts, per_host) in (2..20).flat_map(|hosts| (1..=8).map(move |per| (hosts, per))) {
            let mut load = vec![0; (hosts * per_host) as usize];
            for rank in 0..hosts * per_host {
                let mut all = candidates(rank, hosts * per_host);
                load[all.find(|to| to / per_host != rank / per_host).unwrap() as usize] += 1;
            }
            let most = if per_host.is_power_of_two() { 1 } else { 2 };
            assert!(load.iter().all(|held| *held <= most), "{hosts} x {per_host}: {load:?}");
        }
    }
}
