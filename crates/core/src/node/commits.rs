//! This rank's commits, from the worker's copy until they count.

use std::collections::BTreeMap;

use crate::protocol::peer_message::Message;
use crate::protocol::view::JobView;
use crate::protocol::worker_message::{Commit, ToWorker};
use crate::types::call::{CallPosition, Op};
use crate::types::commit::{self, CommitDecision, CommitId, Count, Poll, Resolution, Slot, Vote};
use crate::types::ranks::Rank;

use super::{Action, Node};

struct Pending {
    slot: Slot,
    vote: Vote,
    /// The worker's last call before it.
    call_id: u64,
    places: Vec<(CallPosition, u64)>,
    /// The last `all_to_all` in each channel that has had one since the commit before.
    exchanges: Vec<CallPosition>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Spoiled,
    Copying,
    Whole,
    Cast,
}

#[derive(Default)]
pub(super) struct Commits {
    /// The script has made a `State`.
    pub in_use: bool,
    /// The latest commit that counts, and its slot.
    pub good: Option<(Count, Slot)>,
    /// How many commits have counted, in all rounds.
    pub counted: u64,
    /// A group has formed since the last commit, and no digest shows who passed which list.
    pub follows_a_new_group: bool,
    /// The worker's last call before its last commit.
    call_id: u64,
    latest: Option<Count>,
    pending: Option<Pending>,
    /// The worker's last commit, if it was skipped.
    skipped: Option<CommitId>,
    /// The slot that the worker was told to use next.
    next: Slot,
    from_children: BTreeMap<Rank, Vote>,
    pub paused: bool,
    /// The commit that the last query found whole everywhere, with a sum other than zero.
    uneven: Option<CommitId>,
}

impl Commits {
    pub fn is_copying(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.stage == Stage::Copying)
    }
}

impl Node {
    pub(super) fn hear_commit(&mut self, commit: Commit) {
        let Commit { commit_id, call_id, origin, last, written } = commit;
        self.journal.note_commit(commit_id.count, self.world_size);
        self.commits.skipped = (!written).then_some(commit_id);
        if !written {
            return;
        }
        let places = self.journal.places_at(call_id);
        let shares = places.iter().filter_map(|&(position, digest)| {
            Some(commit::share(self.rank, self.journal.group(position.channel)?, position, digest))
        });
        // A sum other than zero makes a query look at the commit before it counts.
        let mut sum = shares.fold(self.commits.follows_a_new_group.into(), u64::wrapping_add);
        let since = if commit_id.count > 1 { self.commits.call_id } else { 0 };
        let mut exchanges = BTreeMap::new();
        for call in self.journal.recent().take_while(|call| call.call_id > since) {
            if call.call_id <= call_id && call.signature.op == Op::AllToAll {
                sum = sum.wrapping_add(u64::from(call.splits.0[0]) << 32);
                exchanges.entry(call.position.channel).or_insert(call.position);
            }
        }
        (self.commits.call_id, self.commits.follows_a_new_group) = (call_id, false);
        let exchanges = exchanges.into_values().collect();
        let vote = Vote { commit_id, ranks: 1, sum, origin: Some(origin), last };
        let slot = self.commits.next;
        self.commits.pending =
            Some(Pending { slot, vote, call_id, places, exchanges, stage: Stage::Copying });
    }

    pub(super) fn hear_commit_wait(&mut self, waits: bool) {
        match self.commits.pending.as_ref().filter(|_| waits) {
            Some(pending) => self.journal.begin_commit_wait(self.now, pending.vote.commit_id.count),
            None => self.journal.end_commit_wait(),
        }
    }

    /// The slot that is being written, and the seal that will show it to be whole.
    pub fn awaited_seal(&self) -> Option<(Slot, u64)> {
        let pending = self.commits.pending.as_ref().filter(|it| it.stage == Stage::Copying)?;
        Some((pending.slot, pending.vote.commit_id.seal()))
    }

    /// The journal must have been brought up to date since the seal was seen.
    pub(super) fn seal(&mut self) {
        // A GPU goes on copying after a cancel, and not every kernel that it cancels is on record.
        let after_cancel =
            self.attempt.fault.as_ref().is_some_and(|it| it.is_told() && !it.reformed)
                && self.journal.uses_a_gpu();
        let Some(pending) = &mut self.commits.pending else { return };
        let spoiled = after_cancel || self.journal.is_spoiled_at(pending.call_id);
        pending.stage = if spoiled { Stage::Spoiled } else { Stage::Whole };
        if spoiled { self.ask() } else { self.cast_if_due() }
    }

    /// Its seal will never come.
    pub(super) fn spoil_unsealed_commit(&mut self) {
        if let Some(pending) =
            self.commits.pending.as_mut().filter(|pending| pending.stage == Stage::Copying)
        {
            pending.stage = Stage::Spoiled;
            self.ask();
        }
    }

    pub(super) fn hear_vote(&mut self, from: Rank, vote: Vote) {
        self.commits.from_children.insert(from, vote);
        self.cast_if_due();
    }

    fn cast_if_due(&mut self) {
        let Commits { pending, from_children, .. } = &mut self.commits;
        let Some(pending) = pending.as_mut().filter(|it| it.stage == Stage::Whole) else { return };
        let mut vote = pending.vote;
        for child in commit::children(self.rank, self.world_size) {
            match from_children.get(&child).filter(|it| it.commit_id == vote.commit_id) {
                Some(theirs) => vote.add(theirs),
                None => return,
            }
        }
        pending.stage = Stage::Cast;
        match commit::parent(self.rank) {
            Some(parent) => self.send(parent, Message::Vote(vote)),
            None if vote.sum == 0 => self.accept(vote.count()),
            None => self.ask(),
        }
    }

    /// Takes rank 0's word on a commit, and passes it down the tree.
    pub(super) fn accept(&mut self, count: Count) {
        let Some(pending) = self.commits.pending.take_if(|it| it.vote.commit_id == count.commit_id)
        else {
            return;
        };
        self.commits.latest = Some(count);
        if matches!(count.resolution, Resolution::Good | Resolution::Last) {
            self.commits.good = Some((count, pending.slot));
            self.commits.counted += 1;
        }
        // A sidecar cannot hold the launcher back until the save is done, but its worker can.
        self.saves.holds_worker =
            count.resolution == Resolution::Last && self.config.sidecar && self.config.saves;
        if self.saves.holds_worker {
            self.journal.end_commit_wait();
        } else {
            self.release_worker(count.resolution);
        }
        for child in commit::children(self.rank, self.world_size) {
            self.send(child, Message::Count(count));
        }
        if count.resolution == Resolution::Last {
            self.stop_at_commit();
        }
    }

    pub(super) fn release_worker(&mut self, resolution: Resolution) {
        self.commits.paused = false;
        self.journal.end_commit_wait();
        let next = self.claim_free_slot();
        self.tell(ToWorker::Counted { resolution, next });
    }

    pub(super) fn claim_free_slot(&mut self) -> Slot {
        let taken = [self.commits.good.map(|(_, slot)| slot), self.saves.slot()];
        self.commits.next = (0..).find(|slot| !taken.contains(&Some(*slot))).unwrap_or_default();
        self.commits.next
    }

    pub(super) fn drop_pending_commit(&mut self) {
        if self.commits.pending.take().is_some() {
            self.release_worker(Resolution::Void);
        }
    }

    pub(super) fn draw_commits(&self) -> Poll {
        let Some(pending) = &self.commits.pending else {
            // A rank that did not skip it would wait for this one's vote for ever.
            let latest = self
                .commits
                .skipped
                .map(|commit_id| CommitId { count: commit_id.count + 1, ..commit_id });
            return Poll { latest, ..Poll::default() };
        };
        // A spoiled commit is as good as passed over.
        let commit_id = pending.vote.commit_id;
        let count = commit_id.count + u64::from(pending.stage == Stage::Spoiled);
        let mut poll = Poll { latest: Some(CommitId { count, ..commit_id }), ..Poll::default() };
        if pending.stage >= Stage::Whole {
            poll.votes.insert(pending.vote.commit_id, pending.vote);
            poll.places.extend(&pending.places);
            poll.exchanges.extend(&pending.exchanges);
        }
        poll
    }

    /// `agreed` says that there is no fault, and that no uneven place hides a mismatch.
    pub(super) fn commit_decision(
        &mut self,
        view: &JobView,
        agreed: bool,
    ) -> Option<CommitDecision> {
        let latest = view.commits.latest?;
        if !self.covers_all(view) {
            let paused = view.awaits_a_commit()
                && (self.attempt.fault.is_none() || !self.config.policy.raises());
            return Some(CommitDecision { latest: self.commits.latest, void_before: None, paused });
        }
        let whole = view.commits.votes.get(&latest).filter(|it| it.ranks == self.world_size);
        // A cancel that has spoiled an uneven commit is known by the query after the first.
        let seen = std::mem::replace(&mut self.commits.uneven, whole.map(|it| it.commit_id));
        match whole {
            Some(vote) if vote.sum == 0 || (agreed && seen == Some(vote.commit_id)) => {
                self.accept(vote.count());
            }
            Some(vote) if self.attempt.fault.is_none() && seen != Some(vote.commit_id) => {
                self.ask()
            }
            _ => {}
        }
        Some(CommitDecision {
            latest: self.commits.latest,
            void_before: Some(latest),
            paused: false,
        })
    }

    pub(super) fn follow_commit_decision(&mut self, commit_decision: CommitDecision) {
        commit_decision.latest.into_iter().for_each(|count| self.accept(count));
        let Some(pending) = &self.commits.pending else { return };
        if Some(pending.vote.commit_id) < commit_decision.void_before {
            self.drop_pending_commit();
        } else if commit_decision.paused && !std::mem::replace(&mut self.commits.paused, true) {
            self.tell(ToWorker::CommitsPaused);
            if self.warned.insert("commits are paused".to_owned()) && self.speaks() {
                let text = "some keepers do not answer, so training goes on and commits are \
                            skipped until they do";
                self.actions.push(Action::Warn(text.to_owned()));
            }
        }
    }
}
