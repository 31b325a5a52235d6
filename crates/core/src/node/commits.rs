//! Carries commits between the worker, the journal and the other keepers.

use std::collections::BTreeMap;

use crate::protocol::peer_message::{Decision, Message};
use crate::protocol::view::JobView;
use crate::protocol::worker_message::{Commit, ToWorker};
use crate::recovery::Snapshot;
use crate::types::call::Op;
use crate::types::commit::{self, CommitDecision, Count, Resolution, Slot, Vote};
use crate::types::ranks::Rank;

use super::{Action, Node};

impl Node {
    pub(super) fn hear_commit(&mut self, commit: Commit) {
        let Commit { commit_id, call_id, origin, waits, last, written, .. } = commit;
        self.journal.note_commit(commit_id.count, self.world_size);
        if !written {
            return self.commits.skip(commit_id);
        }
        let places = self.journal.places_at(call_id);
        let shares = places.iter().filter_map(|&(position, digest)| {
            Some(commit::share(self.rank, self.journal.group(position.channel)?, position, digest))
        });
        let mut sum = shares.fold(0, u64::wrapping_add);
        let since = self.commits.call_before(commit_id);
        let mut exchanges = BTreeMap::new();
        for call in self.journal.recent().take_while(|call| call.call_id > since) {
            if call.call_id <= call_id && call.signature.op == Op::AllToAll {
                sum = sum.wrapping_add(u64::from(call.splits.0[0]) << 32);
                exchanges.entry(call.position.channel).or_insert(call.position);
            }
        }
        let exchanges = exchanges.into_values().collect();
        let (origin, reach) = (Some(origin), self.reach());
        let standby_fits = self.attempt.standby.has_room();
        let lag = self.lag_vote(&commit);
        let vote =
            Vote { commit_id, ranks: 1, sum, replicas: 0, origin, last, reach, standby_fits, lag };
        self.replicas.begin_commit();
        self.commits.begin(Snapshot { vote, waits, call_id, places, exchanges }, commit.gpu_slot);
    }

    pub(super) fn hear_commit_wait(&mut self, waits: bool) {
        match self.commits.pending().filter(|_| waits) {
            Some(pending) => self.journal.begin_commit_wait(self.now, pending.vote.commit_id.count),
            None => self.journal.end_commit_wait(),
        }
    }

    /// The slot that is being written, and the seal that will show it to be whole.
    pub fn awaited_seal(&self) -> Option<(Slot, u64)> {
        self.commits.awaited_seal()
    }

    /// The journal must have been brought up to date since the seal was seen.
    pub(super) fn seal(&mut self) {
        // A GPU goes on copying after a cancel, and not every kernel that it cancels is on record.
        let after_cancel =
            self.attempt.fault.as_ref().is_some_and(|fault| fault.is_told() && !fault.reformed)
                && self.journal.uses_a_gpu();
        let Some(pending) = self.commits.pending() else { return };
        if after_cancel || self.journal.is_spoiled_at(pending.call_id) {
            self.commits.spoil();
            self.ask();
        } else {
            self.commits.seal();
            self.digest();
        }
    }

    /// Its seal will never come.
    pub(super) fn spoil_unsealed_commit(&mut self) {
        if self.commits.is_copying() {
            self.commits.spoil();
            self.ask();
        }
    }

    pub(super) fn hear_vote(&mut self, from: Rank, vote: Vote) {
        self.commits.note_vote(from, vote);
        self.vote_if_due();
    }

    pub(super) fn vote_if_due(&mut self) {
        let Some(vote) = self.commits.take_vote(self.rank, self.world_size) else { return };
        match commit::parent(self.rank) {
            Some(parent) => self.send(parent, Message::Vote(vote)),
            None if vote.sum == 0 && vote.replicas == 0 => self.count(vote),
            None => self.ask(),
        }
    }

    /// On rank 0, with the votes of all ranks.
    fn count(&mut self, vote: Vote) {
        self.count_or_defer(vote).into_iter().for_each(|count| self.accept(count));
        self.note_reach(vote.reach);
        if vote.standby_fits {
            self.order_standbys();
        }
    }

    /// Takes rank 0's word on a commit, and passes it down the tree.
    pub(super) fn accept(&mut self, count: Count) {
        if !self.commits.accept(count, self.rank) {
            return self.tell_of_lag();
        }
        if self.commits.newest_id() == Some(count.commit_id) {
            self.replicas.note_good_commit();
        }
        // A sidecar cannot hold the launcher back until the save is done, but its worker can.
        let holds_worker =
            count.resolution == Resolution::Last && self.config.sidecar && self.config.saves;
        self.saves.set_holds_worker(holds_worker);
        if holds_worker {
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
        self.commits.unpause();
        self.journal.end_commit_wait();
        self.tell_of_lag();
        let next = self.claim_free_slot();
        self.tell(ToWorker::Counted { resolution, next });
    }

    pub(super) fn drop_pending_commit(&mut self) {
        if self.commits.drop_pending() {
            self.release_worker(Resolution::Void);
        }
    }

    /// `agreed` says that there is no fault, and that no uneven place hides a mismatch.
    pub(super) fn commit_decision(
        &mut self,
        view: &JobView,
        agreed: bool,
        decision: &mut Decision,
    ) -> Option<CommitDecision> {
        let latest = view.commits.latest?;
        if !self.covers_all(view) {
            let paused = view.awaits_a_commit()
                && (self.attempt.fault.is_none() || !self.config.policy.raises());
            return Some(CommitDecision {
                latest: self.commits.latest(),
                void_before: None,
                gone_past: view.commits.gone_past,
                paused,
            });
        }
        let whole = view.commits.votes.get(&latest).filter(|vote| vote.ranks == self.world_size);
        // A cancel that has spoiled an uneven commit is known by the query after the first.
        let seen = self.commits.note_whole_everywhere(whole.map(|vote| vote.commit_id));
        let mut void_before = latest;
        match whole {
            Some(vote) if vote.sum == 0 || (agreed && seen == Some(vote.commit_id)) => {
                if vote.replicas == 0 {
                    self.count(*vote);
                } else if !self.review_replicas(view, decision) {
                    void_before.count += 1;
                }
            }
            Some(vote) if self.attempt.fault.is_none() && seen != Some(vote.commit_id) => {
                self.ask()
            }
            _ => {}
        }
        Some(CommitDecision {
            latest: self.commits.latest(),
            void_before: Some(void_before),
            gone_past: view.commits.gone_past,
            paused: false,
        })
    }

    pub(super) fn follow_commit_decision(&mut self, commit_decision: CommitDecision) {
        commit_decision.latest.into_iter().for_each(|count| self.accept(count));
        if self.commits.end_wait_after(commit_decision.gone_past) {
            self.tell(ToWorker::GoOn);
        }
        let Some(pending) = self.commits.pending() else { return };
        if Some(pending.vote.commit_id) < commit_decision.void_before {
            self.drop_pending_commit();
        } else if commit_decision.paused && self.commits.pause() {
            self.tell(ToWorker::CommitsPaused);
            if self.warned.insert("commits are paused".to_owned()) && self.speaks() {
                let text = "some keepers do not answer, so training goes on and commits are \
                            skipped until they do";
                self.actions.push(Action::Warn(text.to_owned()));
            }
        }
    }
}
