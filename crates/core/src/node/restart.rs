//! What follows once every worker has ended: a warm restart, the last save, or the job's end.

use std::collections::BTreeSet;

use crate::Time;
use crate::protocol::peer_message::{Decision, Message};
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::{ToWorker, WorkerConfig};
use crate::types::cause::{Cause, Claim};
use crate::types::commit::Count;
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::Stack;
use crate::types::timers;

use super::{Action, Node};

/// A job that fails in the same way this many times in a row is not started again.
const MOST_REPEATS: u32 = 3;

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
    /// One of the restarts was made for that, and is not counted against the limit.
    spares_gpu_memory: bool,
    /// The lines of the stalls so far.
    pub stalls: Vec<Stack>,
}

impl Restarts {
    fn used(&self) -> u32 {
        self.round.saturating_sub(self.spares_gpu_memory.into())
    }
}

impl Node {
    pub(super) fn has_restarts_left(&self) -> bool {
        self.restarts.used() < self.config.restarts && self.config.policy.intervenes()
    }

    pub(super) fn covers_all(&self, view: &JobView) -> bool {
        view.covered.len() == u64::from(self.world_size)
    }

    /// The attempt with which the launcher started this keeper.
    pub fn first_attempt(&self) -> u32 {
        self.config.attempt - self.restarts.round
    }

    /// The first message for a new worker.
    pub fn welcome(&mut self, state_dir: Option<Vec<u8>>) -> ToWorker {
        let (round, config) = (self.restarts.round, &self.config);
        let worker_config = WorkerConfig {
            report_dir: self.identity.report_dir.clone(),
            policy: config.policy,
            sidecar: config.sidecar,
            followed: config.restarts > 0 && !config.sidecar,
            round,
            epoch: (round > 0).then(|| format!("{}.{}", config.job, config.attempt)),
            state_dir,
            time_to_save: config.time_to_save(),
            resume: self.commits.good.map(|(_, slot)| slot),
            resume_anyway: config.resume_anyway,
            spares_gpu_memory: self.restarts.spares_gpu_memory,
            next: self.claim_free_slot(),
        };
        ToWorker::Welcome(worker_config)
    }

    /// Called with a decision that says that the job is over, which this may take back. Says whether
    /// the job restarts.
    pub(super) fn rule_on_sequel(&mut self, view: &JobView, decision: &mut Decision) -> bool {
        let stopping = !view.with(Trait::Stopping).is_empty();
        if !stopping && self.covers_all(view) && self.was_short_of_gpu_memory(view, decision) {
            (self.restarts.spares_gpu_memory, decision.over) = (true, false);
            let remark = "The GPU ran out of memory while rankwatch held some for commits, so the \
                          job restarts without that. This uses no restart.";
            decision.remark = Some(remark.to_owned());
            return true;
        }
        let failure = decision.fault.as_mut().filter(|_| !stopping && self.config.restarts > 0);
        let failure = failure.and_then(|it| Some((&it.alarm.claim, it.incident.as_mut()?)));
        let wants_restart = failure.is_some() && self.has_restarts_left();
        if !self.covers_all(view) {
            if wants_restart || self.has_unsaved_commit() {
                decision.over = !self.awaits_stragglers(view);
                let missing = RankSet::all(self.world_size) - &view.covered;
                let saved = self.what_stands();
                let remark = format!("no keeper answers for {missing}, so the job ends{saved}");
                decision.remark = (decision.over && self.joined).then_some(remark);
            }
            return false;
        }
        self.restarts.incomplete_since = None;
        if let Some((claim, incident)) = failure {
            let repeats = self.repeats_of(claim, view);
            let remark = match &repeats {
                _ if wants_restart && !view.with(Trait::Unfixable).is_empty() => {
                    "The job is not restarted: this error would come back.".to_owned()
                }
                Some(((Cause::NonFinite { .. }, ..), MOST_REPEATS..)) if wants_restart => format!(
                    "The job is not restarted again: the step after the same commit was not \
                     finite {MOST_REPEATS} times in a row."
                ),
                Some(((_, calls, _), MOST_REPEATS..)) if wants_restart => format!(
                    "The job is not restarted again: the same exception came after the same \
                     number of collectives ({calls}) {MOST_REPEATS} times in a row."
                ),
                _ if wants_restart => {
                    (self.restarts.repeated, decision.over) = (repeats, false);
                    if let Cause::Stall { place, .. } = &claim.cause {
                        self.restarts.stalls.push(place.clone());
                    }
                    return true;
                }
                _ => format!("No restart is left of the {} allowed.", self.config.restarts),
            };
            incident.details.push(remark.clone());
            decision.remark = Some(remark);
        }
        decision.over = !self.save_for_good();
        false
    }

    fn awaits_stragglers(&mut self, view: &JobView) -> bool {
        let since = *self.restarts.incomplete_since.get_or_insert(self.now);
        let unknown = RankSet::all(self.world_size) - &view.covered - &view.lost.ranks();
        let timeout = self.config.unreachable.unwrap_or(timers::RESTART_KEEPER_TIMEOUT);
        self.joined && !unknown.is_empty() && self.since(since) < timeout
    }

    fn was_short_of_gpu_memory(&self, view: &JobView, decision: &Decision) -> bool {
        let claims = decision.fault.iter().map(|fault| &fault.alarm.claim);
        let may_restart = self.config.policy.intervenes() && !self.config.sidecar;
        may_restart
            && !self.restarts.spares_gpu_memory
            && !view.with(Trait::HeldGpuMemory).is_empty()
            && claims.chain(&view.claims).any(|claim| claim.cause.is_gpu_out_of_memory())
    }

    /// The failure, if the script itself brings it about, and how often in a row it has happened.
    fn repeats_of(&self, claim: &Claim, view: &JobView) -> Option<(Failure, u32)> {
        let calls = match (&claim.cause, claim.culprits.first()) {
            (Cause::Exception(_), Some(culprit)) => view.collectives_of(culprit),
            (Cause::NonFinite { .. }, _) => 0,
            _ => return None,
        };
        let failure = (claim.cause.clone(), calls, self.commits.counted);
        let before = self.restarts.repeated.as_ref().filter(|((cause, calls, counted), _)| {
            let same_text = match (cause, &claim.cause) {
                (Cause::Exception(then), Cause::Exception(now)) => then.text == now.text,
                _ => true,
            };
            same_text
                && cause.same_reason(&failure.0)
                && (*calls, *counted) == (failure.1, failure.2)
        });
        Some((failure, before.map_or(1, |(_, times)| times + 1)))
    }

    pub(super) fn news_of_restart(&self) -> Option<Message> {
        let (round, good) = (self.restarts.round, self.commits.good.map(|(count, _)| count));
        let spares_gpu_memory = self.restarts.spares_gpu_memory;
        (round > 0).then_some(Message::Restart { round, good, spares_gpu_memory })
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

    pub(super) fn hear_restart(
        &mut self,
        from: Rank,
        round: u32,
        good: Option<Count>,
        spares_gpu_memory: bool,
    ) {
        if round > self.restarts.round && self.attempt.worker.reaped_at.is_some() {
            good.into_iter().for_each(|count| self.accept(count));
            self.restarts.spares_gpu_memory = spares_gpu_memory;
            self.restart();
        }
        if round == self.restarts.round {
            self.restarts.behind.remove(&from);
        }
    }

    pub(super) fn restart(&mut self) {
        self.drop_pending_commit();
        self.config.attempt += 1;
        self.restarts.round += 1;
        self.restarts.behind = self.links.connected().collect();
        self.news_of_restart().into_iter().for_each(|news| self.flood(None, &news));
        self.announce_restart();
        self.actions.push(Action::Restart);
        self.begin_attempt();
    }

    fn announce_restart(&mut self) {
        let is_free = self.restarts.spares_gpu_memory && self.warned.insert("spared".to_owned());
        if is_free || !self.speaks() {
            return;
        }
        let (round, allowed) = (self.restarts.used(), self.config.restarts);
        let from = if self.commits.good.is_some() { ", from the last commit" } else { "" };
        self.actions.push(Action::Say(format!("restart {round} of {allowed}{from}")));
        if !self.commits.in_use && self.warned.insert("no State".to_owned()) {
            let text = "no rankwatch.State is in use, so the script runs again from the top. \
                        Unless it loads its own checkpoints, it can overwrite them.";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }
}
