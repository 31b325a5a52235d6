//! What follows once every worker has ended: a warm restart, the last save, or the job's end.

use crate::protocol::peer_message::{Decision, RegroupReason};
use crate::protocol::replay::RestartPlan;
use crate::protocol::restart::RestartNews;
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::{ToWorker, WorkerConfig};
use crate::types::commit::{Count, Slot};
use crate::types::ranks::Rank;

use super::hosts::Grouping;
use super::{Action, Node};

impl Node {
    pub(super) fn has_restarts_left(&self) -> bool {
        self.restarts.are_left(&self.config)
    }

    /// Whether a restart may yet come, and is not under way.
    pub fn may_restart(&self) -> bool {
        self.has_restarts_left() && self.attempt.fault.is_none() && !self.attempt.worker.exiting
    }

    pub(super) fn covers_all(&self, view: &JobView) -> bool {
        view.covered.len() == u64::from(self.world_size)
    }

    /// The attempt with which the launcher started this keeper.
    pub fn first_attempt(&self) -> u32 {
        self.config.attempt - self.restarts.round()
    }

    /// The first message for a new worker.
    pub fn welcome(&mut self, state_dir: Option<Vec<u8>>) -> ToWorker {
        let next = self.claim_free_slot();
        ToWorker::Welcome(self.worker_config(state_dir, next))
    }

    pub(super) fn worker_config(&self, state_dir: Option<Vec<u8>>, next: Slot) -> WorkerConfig {
        let edit = self.untried_edit();
        let (round, config) = (self.restarts.round(), &self.config);
        WorkerConfig {
            report_dir: self.identity.report_dir.clone(),
            policy: config.policy,
            sidecar: config.sidecar,
            followed: (config.restarts > 0 || config.elastic) && !config.sidecar,
            round,
            epoch: (round > 0).then(|| format!("{}.{}", config.job, config.attempt)),
            state_dir,
            time_to_save: config.time_to_save(),
            resume: self.commits.newest().map(|(_, slot)| slot),
            resume_anyway: config.resume_anyway || edit.is_some_and(|edit| edit.resume_anyway),
            checks_settings: edit.is_some(),
            spares_gpu_memory: self.restarts.spares_gpu_memory(),
            replay: self.replay_config(),
            next,
            is_elastic: config.elastic,
            is_standby: false,
            wants_standby: self.wants_standby(),
            store_port: None,
        }
    }

    /// May take back a decision that the job is over. Says whether the job restarts.
    pub(super) fn decide_on_restart(&mut self, view: &JobView, decision: &mut Decision) -> bool {
        let stopping = !view.with(Trait::Stopping).is_empty();
        if self.awaits_checks(view, decision) {
            decision.over = false;
            return false;
        }
        let failed = decision.fault.as_ref().is_some_and(|fault| fault.incident.is_some());
        if !self.covers_all(view) {
            self.decide_on_loss(view, failed && !stopping, decision);
            return false;
        }
        if let Some(reason) = self.reason_to_regroup(view, failed) {
            let is_allowed = reason == RegroupReason::Growing || self.has_restarts_left();
            if is_allowed && self.may_regroup(view) {
                self.ask_to_regroup(view, reason, decision);
            } else {
                decision.over = !self.save_for_good();
            }
            return false;
        }
        if !stopping && self.restarts_on_request() {
            decision.over = false;
            return true;
        }
        if !stopping && self.was_short_of_gpu_memory(view, decision) {
            self.restarts.set_spares_gpu_memory(true);
            decision.over = false;
            decision.remark = Some(self.why_gpu_memory_is_spared(view));
            return true;
        }
        let failure = decision.fault.as_mut().filter(|_| !stopping && self.config.restarts > 0);
        let failure =
            failure.and_then(|fault| Some((&fault.alarm.claim, fault.incident.as_mut()?)));
        if let Some((claim, incident)) = failure {
            let Err(remark) = self.restarts.allow(claim, view, &mut self.config) else {
                decision.over = false;
                return true;
            };
            incident.details.push(remark.clone());
            decision.remark = Some(remark);
        }
        let is_held = failed && !stopping && self.awaits_another_request(decision);
        decision.over = !is_held && !self.save_for_good();
        false
    }

    /// Why these hosts cannot simply restart, although all answer.
    fn reason_to_regroup(&self, view: &JobView, failed: bool) -> Option<RegroupReason> {
        if !view.with(Trait::Unhealthy).is_empty() {
            Some(RegroupReason::Unhealthy)
        } else if !failed && self.attempt.stopped_at.is_some() && !self.restarts_on_request() {
            Some(RegroupReason::Growing)
        } else if failed && self.suspects(view).is_some() {
            Some(RegroupReason::Swap)
        } else {
            (!Self::is_steady(view)).then_some(RegroupReason::Lost)
        }
    }

    pub(super) fn was_short_of_gpu_memory(&self, view: &JobView, decision: &Decision) -> bool {
        let claims = decision.fault.iter().map(|fault| &fault.alarm.claim);
        let may_restart = self.config.policy.intervenes() && !self.config.sidecar;
        let has_run_out = !view.with(Trait::HeldGpuMemory).is_empty()
            && claims.chain(&view.claims).any(|claim| claim.cause.is_gpu_out_of_memory());
        may_restart
            && !self.restarts.spares_gpu_memory()
            && (has_run_out || !view.with(Trait::LostGpuSlot).is_empty())
    }

    fn why_gpu_memory_is_spared(&self, view: &JobView) -> String {
        let why = match view.with(Trait::LostGpuSlot).is_empty() {
            true => "The GPU ran out of memory while rankwatch held some for commits or standbys",
            false => "A commit has not lasted in the GPU memory that rankwatch held for it",
        };
        let back = self.host_lag().filter(|lag| *lag > 0);
        let back = back.map(|lag| format!(", from the hosts' commit, which is {lag} behind"));
        let back = back.unwrap_or_default();
        format!("{why}, so the job restarts without that{back}. This uses no restart.")
    }

    pub(super) fn hear_restart(
        &mut self,
        from: Rank,
        round: u32,
        good: Vec<Count>,
        spares_gpu_memory: bool,
        plan: RestartPlan,
    ) {
        let is_ready =
            self.attempt.worker.reaped_at.is_some() && self.attempt.grouping < Grouping::Asked;
        if round > self.restarts.round() && is_ready {
            good.into_iter().for_each(|count| self.accept(count));
            self.restarts.set_spares_gpu_memory(spares_gpu_memory);
            self.restarts.adopt(plan, &mut self.config);
            self.begin_round();
        }
        self.restarts.note_round_of(from, round);
    }

    /// On the leader.
    pub(super) fn restart(&mut self, view: &JobView) {
        self.note_edit();
        self.choose_standbys(view);
        self.begin_round();
    }

    fn begin_round(&mut self) {
        self.drop_pending_commit();
        self.commits.restart(!self.restarts.spares_gpu_memory());
        self.config.attempt += 1;
        self.restarts.begin_round(self.links.connected());
        if let Some(news) = self.restarts.news(self.commits.counts(), &self.config) {
            self.flood(None, &news);
        }
        self.announce_restart();
        self.stragglers.drop_suspicion();
        self.tell_the_user(RestartNews::Restarting(self.commit_count()));
        self.actions.push(Action::Restart { takes_standby: self.restarts.takes_standbys });
        self.begin_attempt();
    }

    fn announce_restart(&mut self) {
        let is_free = self.restarts.spares_gpu_memory() && self.warned.insert("spared".to_owned());
        if is_free || !self.speaks() {
            return;
        }
        let restart = match self.has_restarted_on_request() {
            true => "restart on request".to_owned(),
            false => self.restarts.describe(&self.config),
        };
        let from = if self.commits.good().is_some() { ", from the last commit" } else { "" };
        self.actions.push(Action::Say(format!("{restart}{from}")));
        if !self.commits.are_in_use() && self.warned.insert("no State".to_owned()) {
            let text = "no rankwatch.State is in use, so the script runs again from the top. \
                        Unless it loads its own checkpoints, it can overwrite them.";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }
}
