//! What follows once every worker has ended: a warm restart, the last save, or the job's end.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::cause::{Cause, Claim};
use crate::commit::Count;
use crate::mesh_message::{Message, Ruling};
use crate::picture::{Picture, Trait};
use crate::ranks::{Rank, RankSet};
use crate::worker_message::{Commission, ToWorker};

use super::{Action, Node};

/// A job that fails in the same way this many times in a row is not started again.
const MOST_REPEATS: u32 = 3;
/// How long a keeper that does not answer is waited for, if it never counts as unreachable.
const STRAGGLERS: Duration = Duration::from_secs(60);

/// An exception, the calls that its rank had made, and how many commits had counted.
type Failure = (Cause, u64, u64);

#[derive(Default)]
pub(super) struct Restarts {
    /// How many there have been.
    pub round: u32,
    /// Neighbours whose messages are still about the round before.
    behind: BTreeSet<Rank>,
    repeated: Option<(Failure, u32)>,
    incomplete_since: Option<Time>,
    spares_gpu_memory: bool,
}

impl Node {
    pub(super) fn has_restarts_left(&self) -> bool {
        self.restarts.round < self.terms.restarts && self.terms.policy.intervenes()
    }

    pub(super) fn covers_all(&self, picture: &Picture) -> bool {
        picture.covered.len() == u64::from(self.world_size)
    }

    /// The attempt with which the launcher started this keeper.
    pub fn first_attempt(&self) -> u32 {
        self.terms.attempt - self.restarts.round
    }

    /// The first message for a new worker.
    pub fn welcome(&mut self, state_dir: Option<Vec<u8>>) -> ToWorker {
        let (round, terms) = (self.restarts.round, &self.terms);
        let commission = Commission {
            report_dir: self.me.report_dir.clone(),
            policy: terms.policy,
            sidecar: terms.sidecar,
            followed: terms.restarts > 0 && !terms.sidecar,
            round,
            epoch: (round > 0).then(|| format!("{}.{}", terms.job, terms.attempt)),
            state_dir,
            time_to_save: terms.time_to_save(),
            resume: self.commits.good.map(|(_, slot)| slot),
            resume_anyway: terms.resume_anyway,
            spares_gpu_memory: self.restarts.spares_gpu_memory,
            next: self.claim_free_slot(),
        };
        ToWorker::Welcome(commission)
    }

    /// Called with a ruling that says that the job is over, which this may take back. Says whether
    /// the job restarts.
    pub(super) fn rule_on_sequel(&mut self, picture: &Picture, ruling: &mut Ruling) -> bool {
        let stopping = !picture.with(Trait::Stopping).is_empty();
        let failure = ruling.fault.as_mut().filter(|_| !stopping && self.terms.restarts > 0);
        let failure = failure.and_then(|it| Some((&it.alarm.claim, it.incident.as_mut()?)));
        let wants_restart = failure.is_some() && self.has_restarts_left();
        if !self.covers_all(picture) {
            if wants_restart || self.has_unsaved_commit() {
                ruling.over = !self.awaits_stragglers(picture);
                let missing = RankSet::all(self.world_size) - &picture.covered;
                let saved = if self.terms.saves { ", and the previous save stands" } else { "" };
                let remark = format!("no keeper answers for {missing}, so the job ends{saved}");
                ruling.remark = (ruling.over && self.joined).then_some(remark);
            }
            return false;
        }
        self.restarts.incomplete_since = None;
        if let Some((claim, incident)) = failure {
            let repeats = self.repeats_of(claim, picture);
            let remark = match &repeats {
                Some(((_, calls, _), MOST_REPEATS..)) if wants_restart => format!(
                    "The job is not restarted again: the same exception came after the same \
                     number of collectives ({calls}) {MOST_REPEATS} times in a row."
                ),
                _ if wants_restart => {
                    (self.restarts.repeated, ruling.over) = (repeats, false);
                    return true;
                }
                _ => format!("No restart is left of the {} allowed.", self.terms.restarts),
            };
            incident.details.push(remark.clone());
            ruling.remark = Some(remark);
        }
        ruling.over = !self.save_for_good();
        false
    }

    fn awaits_stragglers(&mut self, picture: &Picture) -> bool {
        let since = *self.restarts.incomplete_since.get_or_insert(self.now);
        let unknown = RankSet::all(self.world_size) - &picture.covered - &picture.lost.ranks();
        let patience = self.terms.unreachable.unwrap_or(STRAGGLERS);
        self.joined && !unknown.is_empty() && self.since(since) < patience
    }

    /// The failure, if it is an exception, and how often in a row it has happened.
    fn repeats_of(&self, claim: &Claim, picture: &Picture) -> Option<(Failure, u32)> {
        let (Cause::Exception(raised), Some(culprit)) = (&claim.cause, claim.culprits.first())
        else {
            return None;
        };
        let calls = picture.collectives_of(culprit);
        let failure = (claim.cause.clone(), calls, self.commits.counted);
        let before = self.restarts.repeated.as_ref().filter(|((cause, calls, counted), _)| {
            let same_text = matches!(cause, Cause::Exception(it) if it.text == raised.text);
            same_text
                && cause.same_reason(&failure.0)
                && (*calls, *counted) == (failure.1, failure.2)
        });
        Some((failure, before.map_or(1, |(_, times)| times + 1)))
    }

    pub(super) fn news_of_restart(&self) -> Option<Message> {
        let (round, good) = (self.restarts.round, self.commits.good.map(|(count, _)| count));
        (round > 0).then_some(Message::Restart { round, good })
    }

    /// Holds a new link's messages back until it has named its round.
    pub(super) fn doubt_round_of(&mut self, rank: Rank) {
        if self.restarts.round > 0 {
            self.restarts.behind.insert(rank);
        }
    }

    pub(super) fn is_from_an_earlier_round(&self, from: Rank, message: &Message) -> bool {
        self.restarts.behind.contains(&from) && !message.outlasts_a_restart()
    }

    pub(super) fn hear_restart(&mut self, from: Rank, round: u32, good: Option<Count>) {
        if round > self.restarts.round && self.worker.reaped_at.is_some() {
            good.into_iter().for_each(|count| self.accept(count));
            self.restart();
        }
        if round == self.restarts.round {
            self.restarts.behind.remove(&from);
        }
    }

    pub(super) fn restart(&mut self) {
        self.drop_pending_commit();
        self.terms.attempt += 1;
        self.restarts.round += 1;
        self.restarts.behind = self.links.connected().collect();
        self.news_of_restart().into_iter().for_each(|news| self.flood(None, &news));
        self.announce_restart();
        self.actions.push(Action::Restart);
        self.forget_worker();
    }

    fn announce_restart(&mut self) {
        if !self.speaks() {
            return;
        }
        let (round, allowed) = (self.restarts.round, self.terms.restarts);
        let from = if self.commits.good.is_some() { ", from the last commit" } else { "" };
        self.actions.push(Action::Say(format!("restart {round} of {allowed}{from}")));
        if !self.commits.in_use && self.warned.insert("no State".to_owned()) {
            let text = "no rankwatch.State is in use, so the script runs again from the top. \
                        Unless it loads its own checkpoints, it can overwrite them.";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }
}
