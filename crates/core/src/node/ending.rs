//! Ends a worker that has had its time, and then the keeper.

use crate::protocol::peer_message::Message;
use crate::types::cause::Exit;
use crate::types::config::Policy;
use crate::types::duration::spent;
use crate::types::timers;

use super::{Action, Node, Outcome, SIGTERM, Stage};

impl Node {
    pub fn stage(&self) -> Stage {
        let leaving = self.attempt.worker.exiting || self.attempt.worker.exit.is_some();
        if !(leaving || self.attempt.ending_since.is_some() || self.is_stopping()) {
            Stage::Running
        } else if self.commits.good().is_some() {
            Stage::Saving
        } else {
            Stage::Ending
        }
    }

    pub(super) fn lose_launcher(&mut self) {
        self.told_to_stop_at = Some(self.now);
        self.orphaned_at = Some(self.now);
    }

    pub(super) fn end_worker_if_due(&mut self) {
        let worker = &self.attempt.worker;
        if worker.reaped_at.is_some() || worker.killed {
            return;
        }
        let policy = self.config.policy;
        let (evidence_taken, callbacks_done) = match &self.attempt.fault {
            Some(fault) => (fault.is_complete() && policy.intervenes(), fault.callbacks_done),
            None => (false, false),
        };
        let ending = self.attempt.ending_since.filter(|_| policy.intervenes());
        let grace_over = ending.is_some_and(|since| spent(self.config.grace, self.since(since)));
        let last_chance =
            self.config.grace.map_or(timers::KILL_DELAY, |grace| grace.min(timers::KILL_DELAY));
        let kill = (evidence_taken && worker.frozen)
            || (evidence_taken && policy == Policy::Kill && (callbacks_done || grace_over))
            || self.preemption.is_overdue(self.now, &self.config)
            || self.attempt.stopped_at.is_some_and(|at| spent(self.config.grace, self.since(at)))
            || worker.terminated_at.is_some_and(|at| self.since(at) >= last_chance);
        if kill {
            self.attempt.worker.killed = true;
            self.actions.push(Action::Kill);
        } else if worker.terminated_at.is_none()
            && ((grace_over && evidence_taken) || self.orphaned_at.is_some())
        {
            self.attempt.worker.terminated_at = Some(self.now);
            self.actions.push(Action::Terminate);
        }
    }

    pub(super) fn finish_if_due(&mut self) {
        let (Some(exit), Some(reaped_at)) =
            (self.attempt.worker.exit, self.attempt.worker.reaped_at)
        else {
            return;
        };
        let reported = self.attempt.worker.held.is_none()
            && self.attempt.fault.as_ref().is_none_or(|fault| fault.is_complete());
        // A keeper that is told to stop once its worker has gone is not wanted any more.
        let dismissed =
            self.told_to_stop_at.is_some_and(|at| at > reaped_at) || self.orphaned_at.is_some();
        let observes = !self.config.policy.intervenes();
        // The last save needs every keeper.
        let launcher_decides = observes && self.attempt.fault.is_some() && exit != Exit::SUCCESS;
        let needed = self.has_unsaved_commit() && !launcher_decides;
        let hasty = (dismissed || observes) && !needed;
        if !(self.attempt.over
            || (hasty && (reported || self.since(reaped_at) >= timers::VERDICT_TIMEOUT)))
        {
            return;
        }
        // The savers of keepers that the launcher has killed go on, and need this rank's part.
        let is_saving = self.is_on_notice() && self.saves.slot().is_some();
        if is_saving && !spent(self.config.grace, self.since(reaped_at)) {
            return;
        }
        self.warn_of_missing_links();
        if exit == Exit::SUCCESS && self.attempt.fault.is_none() {
            self.warn_of_nothing_to_save();
        }
        self.flood(None, &Message::Goodbye);
        let failure = self
            .attempt
            .fault
            .as_ref()
            .filter(|_| self.config.policy.intervenes() || exit != Exit::SUCCESS);
        let incident =
            failure.and_then(|fault| Some((fault.alarm.file_name(), fault.incident.clone()?)));
        let ours = self.attempt.worker.killed
            || (self.attempt.worker.terminated_at.is_some() && exit == Exit::Signal(SIGTERM));
        self.attempt.finished = true;
        let preempted = self.preemption.has_begun() && exit != Exit::SUCCESS;
        let unsaved = self.loses_progress();
        if unsaved
            && exit == Exit::SUCCESS
            && incident.is_none()
            && self.rank == 0
            && !self.config.sidecar
        {
            let text = "the job has failed, because its last commit is not saved";
            self.actions.push(Action::Say(text.to_owned()));
        }
        if let Some(lag @ 1..) = self.host_lag().filter(|_| self.config.saves && self.rank == 0) {
            let commits =
                if lag == 1 { "commit was".into() } else { format!("{lag} commits were") };
            let text = format!("the last {commits} only in GPU memory, and cannot be saved");
            self.actions.push(Action::Say(text));
        }
        let exit = match incident {
            Some(_) if exit == Exit::SUCCESS || ours => Exit::Status(1),
            None if unsaved && (preempted || exit == Exit::SUCCESS) => Exit::Status(1),
            None if preempted => Exit::PREEMPTED,
            _ => exit,
        };
        if exit == Exit::PREEMPTED && preempted && self.rank == 0 {
            let saved = self.commits.good().is_some();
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
