//! Has a sealed commit's replicas digested, and acts on rank 0's review of them.

use crate::protocol::peer_message::Decision;
use crate::protocol::replicas::Review;
use crate::protocol::view::JobView;
use crate::types::cause::{Cause, Claim};
use crate::types::commit::CommitId;
use crate::types::incident::{Incident, Replay};
use crate::types::ranks::{Cohorts, RankSet};
use crate::types::replicas::Divergence;

use super::{Action, Node};

impl Node {
    /// The commit has been sealed.
    pub(super) fn digest(&mut self) {
        let Some((commit_id, slot)) = self.commits.awaited_digests() else { return };
        match self.replicas.spans() {
            spans if spans.is_empty() => self.note_digests(commit_id, Vec::new()),
            spans => self.actions.push(Action::Digest { commit_id, slot, spans }),
        }
    }

    pub(super) fn note_digests(&mut self, commit_id: CommitId, digests: Vec<u64>) {
        if self.commits.awaited_digests().is_none_or(|(awaited, _)| awaited != commit_id) {
            return;
        }
        self.replicas.note_digests(digests);
        self.commits.note_digested();
        self.commits.set_share_of_replicas(self.replicas.share(self.rank));
        self.vote_if_due();
        if self.attempt.worker.reaped_at.is_some() {
            self.ask();
        }
    }

    pub(super) fn draw_replicas(&self, view: &mut JobView) {
        if view.commits.votes.is_empty() {
            return;
        }
        view.replicas = self.replicas.draw(self.rank);
        if self.replicas.is_replaying(self.rank) {
            view.hosts.add(self.identity.host.clone(), &RankSet::one(self.rank));
        }
    }

    /// On rank 0, for a commit that only its replicas keep from counting. False if it never will.
    pub(super) fn review_replicas(&mut self, view: &JobView, decision: &mut Decision) -> bool {
        let may_go_back = self.has_restarts_left() && !self.config.sidecar;
        let obstacle = "There is no restart with which to go back to the last good commit";
        let review = self.replicas.review(view, (!may_go_back).then_some(obstacle));
        let is_failing = self.attempt.fault.is_some() && self.config.policy.intervenes();
        let has_parted = view
            .replicas
            .sets
            .values()
            .any(|set| set.was_equal && !set.is_averaged && set.sides.len() > 1);
        if is_failing && has_parted {
            return false;
        }
        (decision.replicas, decision.over) = (Some(review), false);
        true
    }

    pub(super) fn follow_review(&mut self, review: Review, is_own: bool) {
        self.replicas.follow(&review);
        self.commits.set_share_of_replicas(self.replicas.share(self.rank));
        match review {
            Review::Inspect(_) => {}
            Review::Diverged(divergence) if is_own => {
                let (culprits, cause) = (divergence.culprits(), Cause::Diverged(divergence));
                self.raise(self.attempt.fault_number, Claim { culprits, cause }, None);
            }
            Review::Diverged(_) => {}
            Review::Passed { wrong, hosts, .. } => {
                for (name, ranks) in wrong {
                    self.restarts.replays.amend(&name, |incident| blame(incident, &ranks, &hosts));
                }
            }
            Review::GivenUp { warning, repeated } => {
                if self.speaks() {
                    self.actions.push(Action::Warn(warning));
                }
                if let Some(name) = repeated {
                    self.config.restarts_used = self.config.restarts_used.saturating_sub(1);
                    let changed = self.restarts.replays.close(&name, Replay::Recurred);
                    self.rewrite(changed.into_iter().collect());
                }
            }
        }
        if is_own {
            self.ask();
        }
    }

    /// The open fault and its incident's file name, if it is a `diverged`.
    pub(super) fn open_divergence(&self) -> Option<(String, Divergence)> {
        let alarm = &self.attempt.fault.as_ref()?.alarm;
        let Cause::Diverged(divergence) = &alarm.claim.cause else { return None };
        Some((alarm.file_name(), divergence.clone()))
    }
}

fn blame(incident: &mut Incident, wrong: &RankSet, hosts: &Cohorts<String>) {
    if incident.culprits != *wrong {
        let were = wrong.verb("was", "were");
        incident.summary += &format!("; the replay shows that {wrong} {were} wrong");
        incident.blame(wrong, hosts);
    }
}
