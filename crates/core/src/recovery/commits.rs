//! This rank's commits, from the worker's copy until they count.

use std::collections::BTreeMap;

use crate::recovery::Pinned;
use crate::recovery::lag::Lag;
use crate::types::call::CallPosition;
use crate::types::commit::{
    self, CommitId, Count, GPU_SLOTS, Needed, Poll, Resolution, Slot, Vote,
};
use crate::types::ranks::Rank;

/// A commit as this rank has made it.
pub struct Snapshot {
    pub vote: Vote,
    /// The worker makes no more calls until it has the count.
    pub waits: bool,
    /// The worker's last call before it.
    pub call_id: u64,
    pub places: Vec<(CallPosition, u64)>,
    /// The last `all_to_all` in each channel that has had one since the commit before.
    pub exchanges: Vec<CallPosition>,
}

struct Pending {
    snapshot: Snapshot,
    slot: Slot,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Spoiled,
    Copying,
    /// It is sealed, and the keeper reads its replicas.
    Digesting,
    Whole,
    Voted,
}

#[derive(Default)]
pub struct Commits {
    /// The script has made a `State`.
    in_use: bool,
    /// The latest commit that counts and is on all hosts.
    good: Option<(Count, Pinned)>,
    pub lag: Lag,
    counted: u64,
    /// A group has formed since the last commit, and no digest shows who passed which list.
    follows_a_new_group: bool,
    /// The worker's last call before its last commit.
    call_id: u64,
    latest: Option<Count>,
    pending: Option<Pending>,
    /// The worker's last commit that was sealed.
    sealed: Option<CommitId>,
    /// The worker's last commit, if it was skipped.
    skipped: Option<CommitId>,
    /// The slot that the worker was told to use next.
    next: Slot,
    /// The commit that was last written into each slot.
    in_slots: BTreeMap<Slot, CommitId>,
    /// The last that any worker has told of.
    announced: CommitId,
    from_children: BTreeMap<Rank, Vote>,
    paused: bool,
    /// The commit that the last query found whole everywhere, with a sum other than zero.
    uneven: Option<CommitId>,
}

impl Commits {
    pub fn note_state(&mut self) {
        self.in_use = true;
    }

    pub fn are_in_use(&self) -> bool {
        self.in_use
    }

    pub fn note_new_group(&mut self) {
        self.follows_a_new_group = true;
    }

    /// The latest commit that can be saved or copied.
    pub fn good(&self) -> Option<Count> {
        self.good.map(|(count, _)| count)
    }

    pub fn good_id(&self) -> Option<CommitId> {
        self.good().map(|count| count.commit_id)
    }

    pub fn good_slot(&self) -> Option<Slot> {
        self.on_host().map(|good| good.slot)
    }

    pub fn on_host(&self) -> Option<Pinned> {
        self.good.map(|(_, pinned)| pinned)
    }

    /// The latest commit that a worker can resume from, and its slot.
    pub fn newest(&self) -> Option<(CommitId, Slot)> {
        let on_gpu = self.lag.on_gpu.map(|(count, slot)| (count.commit_id, slot));
        on_gpu.or(self.good_id().zip(self.good_slot()))
    }

    pub fn newest_id(&self) -> Option<CommitId> {
        self.newest().map(|(commit_id, _)| commit_id)
    }

    /// The good one, and then any newer one in a GPU slot.
    pub fn counts(&self) -> Vec<Count> {
        self.good().into_iter().chain(self.lag.on_gpu.map(|(count, _)| count)).collect()
    }

    /// The latest commit that was decided, in whichever way.
    pub fn latest(&self) -> Option<Count> {
        self.latest
    }

    /// How many commits have counted, in all rounds.
    pub fn counted(&self) -> u64 {
        self.counted
    }

    /// Up to the good one.
    pub fn counted_on_host(&self) -> u64 {
        self.on_host().map_or(0, |good| good.counted)
    }

    /// The worker's last call before the commit that precedes this one.
    pub fn call_before(&self, commit_id: CommitId) -> u64 {
        if commit_id.count > 1 { self.call_id } else { 0 }
    }

    pub fn skip(&mut self, commit_id: CommitId) {
        (self.skipped, self.announced) = (Some(commit_id), commit_id);
    }

    pub fn begin(&mut self, mut snapshot: Snapshot, gpu_slot: Option<Slot>) {
        // A sum other than zero makes a query look at the commit before it counts.
        let follows_a_new_group = std::mem::take(&mut self.follows_a_new_group);
        snapshot.vote.sum = snapshot.vote.sum.wrapping_add(follows_a_new_group.into());
        (self.call_id, self.skipped) = (snapshot.call_id, None);
        self.announced = snapshot.vote.commit_id;
        let slot = gpu_slot.unwrap_or(self.next);
        self.in_slots.insert(slot, self.announced);
        self.pending = Some(Pending { snapshot, slot, stage: Stage::Copying });
    }

    pub fn pending(&self) -> Option<&Snapshot> {
        self.pending.as_ref().map(|pending| &pending.snapshot)
    }

    pub fn pending_id(&self) -> Option<CommitId> {
        self.pending().map(|snapshot| snapshot.vote.commit_id)
    }

    /// The slot that is being written, and the seal that will show it to be whole.
    pub fn awaited_seal(&self) -> Option<(Slot, u64)> {
        let pending = self.pending.as_ref().filter(|pending| pending.stage == Stage::Copying)?;
        Some((pending.slot, pending.snapshot.vote.commit_id.seal()))
    }

    pub fn is_copying(&self) -> bool {
        self.awaited_seal().is_some()
    }

    /// Whether there is a commit that may still count.
    pub fn is_undecided(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.stage != Stage::Spoiled)
    }

    pub fn seal(&mut self) {
        self.pending.iter_mut().for_each(|pending| pending.stage = Stage::Digesting);
        self.sealed = self.pending_id();
    }

    /// Whether a commit after the newest has been sealed here, and so was finite.
    pub fn has_sealed_a_later_one(&self) -> bool {
        self.sealed > self.newest_id()
    }

    /// Without the GPUs' memory, the job goes back to what the hosts have.
    pub fn restart(&mut self, keeps_gpu_memory: bool) {
        self.sealed = None;
        self.lag.restart(keeps_gpu_memory);
        if self.lag.on_gpu.is_none() {
            self.counted = self.counted_on_host();
        }
    }

    pub fn awaited_digests(&self) -> Option<(CommitId, Slot)> {
        let pending = self.pending.as_ref().filter(|pending| pending.stage == Stage::Digesting)?;
        Some((pending.snapshot.vote.commit_id, pending.slot))
    }

    pub fn note_digested(&mut self) {
        self.pending.iter_mut().for_each(|pending| pending.stage = Stage::Whole);
    }

    pub fn set_share_of_replicas(&mut self, share: u64) {
        self.pending.iter_mut().for_each(|pending| pending.snapshot.vote.replicas = share);
    }

    /// Says whether the worker was waiting right after that commit.
    pub fn end_wait_after(&mut self, commit_id: Option<CommitId>) -> bool {
        let pending = self.pending.as_mut().map(|pending| &mut pending.snapshot);
        let snapshot = pending.filter(|snapshot| Some(snapshot.vote.commit_id) == commit_id);
        snapshot.is_some_and(|snapshot| std::mem::take(&mut snapshot.waits))
    }

    pub fn spoil(&mut self) {
        self.pending.iter_mut().for_each(|pending| pending.stage = Stage::Spoiled);
    }

    pub fn note_vote(&mut self, child: Rank, vote: Vote) {
        self.from_children.insert(child, vote);
    }

    /// The vote of this rank and all below it, once, when the commit is whole on each of them.
    pub fn take_vote(&mut self, rank: Rank, world_size: u32) -> Option<Vote> {
        let pending = self.pending.as_mut().filter(|pending| pending.stage == Stage::Whole)?;
        let mut vote = pending.snapshot.vote;
        for child in commit::children(rank, world_size) {
            let theirs = self.from_children.get(&child);
            vote.add(theirs.filter(|theirs| theirs.commit_id == vote.commit_id)?);
        }
        pending.stage = Stage::Voted;
        Some(vote)
    }

    /// Takes rank 0's word on a commit. Says whether it was the pending one.
    pub fn accept(&mut self, count: Count, rank: Rank) -> bool {
        let Count { commit_id, resolution, is_on_gpu, lags } = count;
        let offloaded = self.lag.offloaded(rank).filter(|one| one.commit_id == commit_id);
        if let Some(pinned) = offloaded.filter(|_| !is_on_gpu) {
            self.lag.offload = None;
            self.take_good(count, pinned);
        }
        let is_meant = |pending: &mut Pending| {
            let is_there = is_on_gpu == GPU_SLOTS.contains(&pending.slot) || offloaded.is_some();
            pending.snapshot.vote.commit_id == commit_id && is_there
        };
        let Some(Pending { slot, .. }) = self.pending.take_if(is_meant) else { return false };
        (self.latest, self.lag.is_on, self.lag.deferred) = (Some(count), lags, None);
        if matches!(resolution, Resolution::Good | Resolution::Last) {
            self.counted += 1;
            if is_on_gpu {
                self.lag.on_gpu = Some((count, slot));
            } else if offloaded.is_none() {
                self.take_good(count, Pinned { commit_id, slot, counted: self.counted });
            }
        }
        true
    }

    fn take_good(&mut self, count: Count, pinned: Pinned) {
        self.good = Some((count, pinned));
        self.lag.on_gpu.take_if(|(on_gpu, _)| on_gpu.commit_id <= count.commit_id);
    }

    /// Says whether there was one.
    pub fn drop_pending(&mut self) -> bool {
        self.lag.deferred = None;
        self.pending.take().is_some()
    }

    fn free_slot(&self, pinned: &[Slot]) -> Slot {
        let is_free = |slot: &Slot| !pinned.contains(slot) && self.good_slot() != Some(*slot);
        (0..).find(is_free).unwrap_or_default()
    }

    /// Chooses the slot for the next commit. It is not free while there is an offload.
    pub fn claim_free_slot(&mut self, pinned: &[Slot]) -> Slot {
        self.next = self.free_slot(pinned);
        self.next
    }

    /// The GPU slot that has this commit, if it is not on the host already, and its place there.
    pub fn route_to_host(
        &mut self,
        commit_id: CommitId,
        pinned: &[Slot],
    ) -> Option<(Option<Slot>, Pinned)> {
        let (slot, counted) = match (&self.pending, self.lag.on_gpu) {
            (_, Some((count, slot))) if count.commit_id == commit_id => (slot, self.counted),
            (Some(pending), _) if self.pending_id() == Some(commit_id) => {
                (pending.slot, self.counted + 1)
            }
            _ => return None,
        };
        let source = GPU_SLOTS.contains(&slot).then_some(slot);
        let slot = if source.is_some() { self.free_slot(pinned) } else { slot };
        self.in_slots.insert(slot, commit_id);
        Some((source, Pinned { commit_id, slot, counted }))
    }

    pub fn needed(&self, round: u32, pinned: &[Slot]) -> Needed {
        let own = [
            self.good_slot(),
            self.pending.as_ref().map(|pending| pending.slot),
            self.lag.on_gpu.map(|(_, slot)| slot),
            self.lag.offload.as_ref().map(|offload| offload.target.slot),
        ];
        let is_kept = |slot| pinned.contains(&slot) || own.contains(&Some(slot));
        let kept = self.in_slots.iter().filter(|(slot, _)| is_kept(**slot)).map(|(_, id)| *id);
        let after = self.announced.max(CommitId { round, ..CommitId::default() });
        Needed { after, kept: kept.collect() }
    }

    pub fn are_paused(&self) -> bool {
        self.paused
    }

    /// Says whether that is new.
    pub fn pause(&mut self) -> bool {
        !std::mem::replace(&mut self.paused, true)
    }

    pub fn unpause(&mut self) {
        self.paused = false;
    }

    /// Notes which commit a query has found whole everywhere. Returns that of the query before.
    pub fn note_whole_everywhere(&mut self, commit_id: Option<CommitId>) -> Option<CommitId> {
        std::mem::replace(&mut self.uneven, commit_id)
    }

    /// This rank's answer to a query.
    pub fn poll(&self) -> Poll {
        let after = |commit_id: CommitId| CommitId { count: commit_id.count + 1, ..commit_id };
        let Some(Pending { snapshot, stage, .. }) = &self.pending else {
            // A rank that did not skip it would wait for this one's vote for ever.
            return Poll { latest: self.skipped.map(after), ..Poll::default() };
        };
        // A spoiled commit is as good as passed over.
        let commit_id = snapshot.vote.commit_id;
        let latest = if *stage == Stage::Spoiled { after(commit_id) } else { commit_id };
        let gone_past = (!snapshot.waits).then_some(commit_id);
        let mut poll = Poll { latest: Some(latest), gone_past, ..Poll::default() };
        if *stage >= Stage::Whole {
            poll.votes.insert(commit_id, snapshot.vote);
            poll.places.extend(&snapshot.places);
            poll.exchanges.extend(&snapshot.exchanges);
        }
        poll
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vote(count: u64) -> Vote {
        let commit_id = CommitId { count, ..CommitId::default() };
        Vote {
            commit_id,
            ranks: 1,
            sum: 0,
            replicas: 0,
            origin: Some(0),
            last: false,
            reach: Default::default(),
            standby_fits: false,
            lag: Default::default(),
        }
    }

    fn begin(commits: &mut Commits, count: u64) {
        let snapshot = Snapshot {
            vote: vote(count),
            waits: false,
            call_id: 0,
            places: vec![],
            exchanges: vec![],
        };
        commits.begin(snapshot, None);
    }

    #[test]
    fn a_rank_votes_once_when_it_and_its_children_have_the_same_commit_whole() {
        let mut commits = Commits::default();
        begin(&mut commits, 2);
        assert_eq!(commits.take_vote(1, 2), None);
        commits.seal();
        commits.note_digested();
        commits.note_vote(1, vote(1));
        assert_eq!(commits.take_vote(0, 2), None);
        commits.note_vote(1, vote(2));
        assert_eq!(commits.take_vote(0, 2), Some(Vote { ranks: 2, ..vote(2) }));
        assert_eq!(commits.take_vote(0, 2), None);
    }

    #[test]
    fn the_good_commit_and_the_one_being_saved_are_not_overwritten() {
        let mut commits = Commits::default();
        begin(&mut commits, 1);
        assert!(!commits.accept(vote(2).count(), 0));
        assert!(commits.accept(vote(1).count(), 0));
        assert_eq!(commits.claim_free_slot(&[1]), 2);
        begin(&mut commits, 2);
        assert!(commits.accept(Vote { origin: None, ..vote(2) }.count(), 0));
        assert_eq!((commits.good(), commits.good_slot()), (Some(vote(1).count()), Some(0)));
    }

    #[test]
    fn a_spoiled_or_skipped_commit_shows_as_passed_over() {
        let (mut spoiled, mut skipped) = (Commits::default(), Commits::default());
        begin(&mut spoiled, 1);
        spoiled.spoil();
        skipped.skip(vote(1).commit_id);
        for commits in [spoiled, skipped] {
            assert_eq!(commits.poll().latest, Some(vote(2).commit_id));
            assert!(commits.poll().votes.is_empty() && !commits.is_undecided());
        }
    }
}
