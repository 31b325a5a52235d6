//! Ends a worker that has had its time, and then the keeper.

use std::time::Duration;

use crate::protocol::peer_message::Message;
use crate::types::cause::Exit;
use crate::types::config::Policy;
use crate::types::duration::spent;

use super::{Action, Node, Outcome, SIGTERM, Stage};

/// The time between SIGTERM and SIGKILL, unless the grace is shorter.
const LAST_CHANCE: Duration = Duration::from_secs(5);
/// How long a keeper that may not hold the launcher back waits for a verdict.
const HASTE: Duration = Duration::from_secs(2);

impl Node {
    pub fn stage(&self) -> Stage {
        let leaving = self.worker.exiting || self.worker.exit.is_some();
        if !(leaving || self.ending_since.is_some() || self.is_stopping()) {
            Stage::Running
        } else if self.commits.good.is_some() {
            Stage::Saving
        } else {
            Stage::Ending
        }
    }

    pub(super) fn lose_launcher(&mut self) {
        self.worker.told_to_stop_at = Some(self.now);
        self.worker.orphaned_at = Some(self.now);
    }

    pub(super) fn end_worker_if_due(&mut self) {
        let worker = &self.worker;
        if worker.reaped_at.is_some() || worker.killed {
            return;
        }
        let policy = self.config.policy;
        let (evidence_taken, callbacks_done) = match &self.fault {
            Some(fault) => (fault.complete && policy.intervenes(), fault.callbacks_done),
            None => (false, false),
        };
        let ending = self.ending_since.filter(|_| policy.intervenes());
        let grace_over = ending.is_some_and(|since| spent(self.config.grace, self.since(since)));
        let last_chance = self.config.grace.map_or(LAST_CHANCE, |grace| grace.min(LAST_CHANCE));
        let kill = (evidence_taken && worker.frozen)
            || (evidence_taken && policy == Policy::Kill && (callbacks_done || grace_over))
            || self.preemption_is_overdue()
            || worker.terminated_at.is_some_and(|at| self.since(at) >= last_chance);
        if kill {
            self.worker.killed = true;
            self.actions.push(Action::Kill);
        } else if worker.terminated_at.is_none()
            && ((grace_over && evidence_taken) || worker.orphaned_at.is_some())
        {
            self.worker.terminated_at = Some(self.now);
            self.actions.push(Action::Terminate);
        }
    }

    pub(super) fn finish_if_due(&mut self) {
        let (Some(exit), Some(reaped_at)) = (self.worker.exit, self.worker.reaped_at) else {
            return;
        };
        let reported =
            self.worker.held.is_none() && self.fault.as_ref().is_none_or(|it| it.complete);
        // A keeper that is told to stop once its worker has gone is not wanted any more.
        let dismissed = self.worker.told_to_stop_at.is_some_and(|at| at > reaped_at)
            || self.worker.orphaned_at.is_some();
        let observes = !self.config.policy.intervenes();
        // The last save needs every keeper.
        let launcher_decides = observes && self.fault.is_some() && exit != Exit::SUCCESS;
        let needed = self.has_unsaved_commit() && !launcher_decides;
        let hasty = (dismissed || observes) && !needed;
        if !(self.over || (hasty && (reported || self.since(reaped_at) >= HASTE))) {
            return;
        }
        // The savers of keepers that the launcher has killed go on, and need this rank's part.
        let is_saving = self.is_on_notice() && self.saves.slot().is_some();
        if is_saving && !spent(self.config.grace, self.since(reaped_at)) {
            return;
        }
        self.warn_of_missing_links();
        if exit == Exit::SUCCESS && self.fault.is_none() {
            self.warn_of_nothing_to_save();
        }
        self.flood(None, &Message::Goodbye);
        let failure = self
            .fault
            .as_ref()
            .filter(|_| self.config.policy.intervenes() || exit != Exit::SUCCESS);
        let incident = failure.and_then(|it| Some((it.alarm.file_name(), it.incident.clone()?)));
        let ours = self.worker.killed
            || (self.worker.terminated_at.is_some() && exit == Exit::Signal(SIGTERM));
        self.finished = true;
        let preempted = self.saves.preempted_at.is_some() && exit != Exit::SUCCESS;
        let unsaved = self.loses_progress();
        if unsaved
            && exit == Exit::SUCCESS
            && incident.is_none()
            && self.me.rank == 0
            && !self.config.sidecar
        {
            let text = "the job has failed, because its last commit is not saved";
            self.actions.push(Action::Say(text.to_owned()));
        }
        let exit = match incident {
            Some(_) if exit == Exit::SUCCESS || ours => Exit::Status(1),
            None if unsaved && (preempted || exit == Exit::SUCCESS) => Exit::Status(1),
            None if preempted => Exit::PREEMPTED,
            _ => exit,
        };
        if exit == Exit::PREEMPTED && preempted && self.me.rank == 0 {
            let saved = self.commits.good.is_some();
            let how = if saved { "the last commit is saved" } else { "no commit was new" };
            self.actions.push(Action::Say(format!("preempted: {how}")));
        }
        self.actions.push(Action::Finish(Outcome {
            exit,
            sweep: failure.is_some() || exit != Exit::SUCCESS || self.is_stopping(),
            unsaved,
            incident,
        }));
    }
}
