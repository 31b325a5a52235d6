//! Hosts that are lost or added: the survivors' save, and the launcher's new grouping.

use crate::protocol::peer_message::{Decision, Fate, Message, Regroup, RegroupReason};
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::ToWorker;
use crate::types::ranks::{Rank, RankSet};
use crate::types::timers;

use super::{Action, Node};

/// How far an attempt has come towards other hosts.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grouping {
    #[default]
    Steady,
    /// The workers are to stop at a commit, so that a host can join.
    Growing,
    /// They have reached it.
    Stopped,
    /// The launcher has been asked. It ends this keeper, or refuses.
    Asked,
    Refused,
}

impl Grouping {
    pub fn shown(self) -> Option<Trait> {
        match self {
            Self::Steady | Self::Growing | Self::Stopped => None,
            Self::Asked => Some(Trait::Regrouping),
            Self::Refused => Some(Trait::Refused),
        }
    }
}

impl Node {
    pub(super) fn grow(&mut self, from: Option<Rank>) {
        let can = from.is_some() || (self.commits.good().is_some() && self.attempt.fault.is_none());
        if can && self.attempt.grouping == Grouping::Steady {
            self.attempt.grouping = Grouping::Growing;
            self.flood(from, &Message::Grow);
            self.tell(ToWorker::Grow);
        }
    }

    /// Says whether the commit at which all workers stop is for a host to join.
    pub(super) fn stop_to_grow(&mut self) -> bool {
        let grows = self.attempt.grouping == Grouping::Growing && !self.preemption.has_begun();
        if grows {
            self.attempt.grouping = Grouping::Stopped;
            self.attempt.stopped_at = Some(self.now);
        }
        grows
    }

    pub(super) fn follow_regroup(&mut self, regroup: Regroup) {
        if self.attempt.grouping < Grouping::Asked && self.attempt.worker.reaped_at.is_some() {
            self.attempt.grouping = Grouping::Asked;
            self.actions.push(Action::Regroup(regroup));
        }
    }

    pub(super) fn note_refusal_to_regroup(&mut self) {
        self.attempt.grouping = Grouping::Refused;
        self.ask();
    }

    /// Whether no launcher has been asked yet. After that, these keepers never restart.
    pub(super) fn is_steady(view: &JobView) -> bool {
        view.traits.matching(|found| matches!(found, Trait::Regrouping | Trait::Refused)).is_empty()
    }

    pub(super) fn may_regroup(&self, view: &JobView) -> bool {
        let hindered = [Trait::Refused, Trait::Stopping, Trait::Unfixable];
        self.config.elastic && view.traits.matching(|found| hindered.contains(found)).is_empty()
    }

    /// Makes the decision one for the launcher, in place of the job's end.
    pub(super) fn ask_to_regroup(
        &mut self,
        view: &JobView,
        reason: RegroupReason,
        decision: &mut Decision,
    ) {
        decision.over = false;
        let missing = RankSet::all(self.world_size) - &view.covered;
        decision.regroup = Some(Regroup {
            reason,
            leaving: missing | &view.with(Trait::Unhealthy),
            suspects: self
                .suspects(view)
                .filter(|_| reason == RegroupReason::Swap)
                .unwrap_or_default(),
            commit_id: view.commits.newest_whole(self.world_size),
            restarts_used: self.config.restarts_used + u32::from(reason != RegroupReason::Growing),
        });
    }

    /// Every worker that can be reached has ended, and some keepers do not answer.
    pub(super) fn decide_on_loss(&mut self, view: &JobView, failed: bool, decision: &mut Decision) {
        let wants_restart = (failed && self.has_restarts_left()) || !Self::is_steady(view);
        if !wants_restart && !self.has_unsaved_commit() {
            return;
        }
        if self.awaits_stragglers(view) {
            decision.over = false;
        } else if wants_restart && self.may_regroup(view) {
            self.ask_to_regroup(view, RegroupReason::Lost, decision);
        } else if self.save_for_the_lost(view) {
            decision.over = false;
        } else if self.joined {
            let missing = RankSet::all(self.world_size) - &view.covered;
            let saved = self.what_the_survivors_saved(view);
            decision.remark =
                Some(format!("no keeper answers for {missing}, so the job ends{saved}"));
        }
    }

    /// A launcher may end the survivors at any moment, so their save does not wait for the workers.
    pub(super) fn save_early_for_the_lost(&mut self, view: &JobView) {
        if self.covers_all(view) {
            self.restarts.note_all_keepers();
            return self.attempt.last_save.set_for_the_lost(false);
        }
        let wanted = self.attempt.last_save.wanted();
        let is_ending = self.attempt.fault.as_ref().is_some_and(|fault| fault.fate == Fate::Ending);
        let goes_on = self.may_regroup(view) && self.has_restarts_left();
        if (wanted.is_some() || (is_ending && !goes_on))
            && self.copies.are_in_use()
            && view.awaited().is_empty()
            && !self.awaits_stragglers(view)
            && !self.save_for_the_lost(view)
            && let Some(wanted) = wanted
        {
            self.give_up_last_save(None, wanted);
        }
    }

    /// Saves the newest commit of which the survivors hold every rank. Says whether that goes on.
    fn save_for_the_lost(&mut self, view: &JobView) -> bool {
        let whole = view.commits.newest_whole(self.world_size);
        let Some(commit_id) = whole.filter(|_| self.config.saves && whole > self.saves.saved())
        else {
            return false;
        };
        let lost = RankSet::all(self.world_size) - &view.covered;
        if let Some(order) = self.saves.order_for_the_lost(commit_id, &lost) {
            self.begin_save(None, order);
        }
        self.saves.is_under_way_for(&lost)
    }

    /// The end of a sentence.
    fn what_the_survivors_saved(&self, view: &JobView) -> String {
        let (whole, gone) =
            (view.commits.newest_whole(self.world_size), view.commits.gone(self.world_size));
        match whole {
            Some(_) if whole == self.saves.saved() && self.attempt.last_save.is_for_the_lost() => {
                ". The others have saved the last commit that was on two hosts".to_owned()
            }
            None if self.copies.are_in_use() && self.config.saves => {
                format!("{}: no host has the state of {gone}", self.what_stands())
            }
            _ => self.what_stands().to_owned(),
        }
    }

    fn awaits_stragglers(&mut self, view: &JobView) -> bool {
        let unknown = RankSet::all(self.world_size) - &view.covered - &view.lost.ranks();
        let waited = self.restarts.note_missing_keepers(self.now);
        let timeout = self.config.unreachable.unwrap_or(timers::RESTART_KEEPER_TIMEOUT);
        self.joined && !unknown.is_empty() && waited < timeout
    }
}
