//! Keeps the job's accounts, and turns what has happened into entries of its history.
//!
//! It only watches the node's state and actions, at the end of each poll. Every keeper does the
//! sums, so that any can take over from rank 0's, which otherwise records for all.

mod entry;
mod ledger;
mod progress;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::protocol::census::Vitals;
use crate::protocol::peer_message::Regroup;
use crate::protocol::replay::ReplayNote;
use crate::protocol::worker_message::FromWorker;
use crate::types::cause::{Cause, Exit};
use crate::types::commit::{CommitId, Resolution};
use crate::types::incident::{Incident, Outcome, Replay};
use crate::types::timers;

use super::hosts::Grouping;
use super::{Action, Node};

pub use entry::{Entry, Milestone};
use ledger::Ledger;
pub use ledger::Spent;
use progress::Progress;

/// A replay's verdict is about one of the last few faults.
const REMEMBERED_FAULTS: usize = 8;

/// A fault, as the history has it so far.
struct Recorded {
    name: String,
    hosts: Vec<String>,
    outcome: Option<Outcome>,
    replay: Option<Replay>,
}

#[derive(Default)]
pub(super) struct History {
    pub ledger: Ledger,
    pub progress: Progress,
    pub vitals: Vitals,
    pub faults: BTreeMap<String, u64>,
    pub saved_at: Option<f64>,

    /// This keeper records in place of rank 0's, which is out of reach.
    has_taken_over: bool,
    has_recorded_start: bool,
    has_recorded_preemption: bool,
    has_just_resumed: bool,
    recorded_at: Time,
    counted: u64,
    saved: Option<CommitId>,
    /// The file name of the fault that has had its verdict, and no consequence yet.
    open_fault: Option<String>,
    /// The newest last.
    recorded: Vec<Recorded>,
}

impl History {
    pub fn hear_worker(&mut self, message: &FromWorker) {
        match message {
            FromWorker::Replay(ReplayNote::Resumed { .. }) => self.has_just_resumed = true,
            FromWorker::Commit(commit) => self.ledger.hold_up(commit.took.as_secs_f64()),
            _ => {}
        }
    }
}

/// For how long the job had stood still when that was found.
fn standstill(cause: &Cause) -> Duration {
    match cause {
        Cause::Unresponsive(time)
        | Cause::Unreachable(time)
        | Cause::Timeout { waited: time, .. }
        | Cause::Stall { idle: time, .. } => *time,
        _ => Duration::ZERO,
    }
}

impl Node {
    /// Until a worker joins, a keeper that no launcher has placed only guesses its rank.
    pub fn is_surely_rank_0(&self) -> bool {
        let is_alone = self.commits.are_in_use() || self.attempt.worker.exit.is_some();
        self.rank == 0 && (self.joined || self.world_size > 1 || is_alone)
    }

    pub fn has_counted_a_commit(&self) -> bool {
        self.commits.counted() > 0
    }

    /// Call it on every keeper that learns of the milestone. One of them records it.
    pub fn record(&mut self, milestone: Milestone) {
        if self.records() {
            self.record_here(milestone);
        }
    }

    fn records(&self) -> bool {
        self.history.has_recorded_start || self.history.has_taken_over
    }

    fn record_here(&mut self, milestone: Milestone) {
        self.history.recorded_at = self.now;
        let entry = Entry {
            time: self.unix_time,
            job: self.config.job.clone(),
            attempt: self.config.attempt,
            started: self.config.started_millis as f64 / 1000.0,
            rank: self.rank,
            commit: self.history.progress.commit(),
            spent: (self.config_agreed || self.records()).then(|| self.history.ledger.spent()),
            milestone,
        };
        self.actions.push(Action::Record(Box::new(entry)));
    }

    /// The lowest reachable rank decides on a fault.
    pub(super) fn note_who_decides(&mut self, is_own: bool) {
        let has_lost_a_neighbour = || {
            self.links.missed(self.now, self.config.unreachable) > 0
                || self.links.quiet(self.now).next().is_some()
        };
        self.history.has_taken_over = is_own && self.config_agreed && has_lost_a_neighbour();
    }

    pub(super) fn keep_history(&mut self) {
        let actions = std::mem::take(&mut self.actions);
        self.follow_the_job(actions.iter().any(|action| matches!(action, Action::Restart { .. })));
        for action in actions {
            // A report comes before its entry, which names the file. The keeper may not come back
            // from the others.
            let first = self.actions.len();
            let is_report = matches!(action, Action::Report { .. });
            self.follow_action(&action);
            self.actions.insert(if is_report { first } else { self.actions.len() }, action);
        }
    }

    fn follow_the_job(&mut self, has_restarted: bool) {
        if self.config.started_millis == 0 {
            self.config.started_millis = (self.unix_time * 1000.0) as u64;
        }
        let has_stopped = self.commits.good().is_some_and(|good| {
            good.resolution == Resolution::Last && good.commit_id.round == self.restarts.round()
        });
        let is_leaving = self.attempt.worker.exiting && self.commits.are_in_use();
        let is_over = (has_stopped || is_leaving) && self.attempt.fault.is_none();
        self.history.ledger.advance(self.unix_time, is_over);
        if !self.history.has_recorded_start && self.is_surely_rank_0() {
            self.history.has_recorded_start = true;
            self.record(Milestone::Start { world_size: self.world_size });
        }
        self.follow_training();
        if self.attempt.request.has_reached_commit() {
            self.history.ledger.halt();
        }
        self.follow_fault(has_restarted);
        if self.preemption.has_begun()
            && !std::mem::replace(&mut self.history.has_recorded_preemption, true)
        {
            self.record(Milestone::Preempt);
        }
        if let Some(saved) = self.saves.saved()
            && self.history.saved.replace(saved) != Some(saved)
        {
            self.history.saved_at = Some(self.unix_time);
            self.record(Milestone::Save { commit: self.history.progress.number_of(saved) });
        }
        // A job that vanishes is known to have run until its last entry.
        let pause = (self.history.recorded_at / 2)
            .clamp(timers::MIN_PROGRESS_INTERVAL, timers::MAX_PROGRESS_INTERVAL);
        if self.since(self.history.recorded_at) >= pause && !self.attempt.finished {
            self.record(Milestone::Progress);
        }
    }

    fn follow_training(&mut self) {
        if self.journal.recent().next().is_some() {
            self.history.ledger.note_collective();
        }
        let counted = self.commits.counted();
        let is_new = std::mem::replace(&mut self.history.counted, counted) < counted;
        if std::mem::take(&mut self.history.has_just_resumed) {
            self.history.ledger.resume();
            let commit = self.commit_count().unwrap_or(counted);
            self.history.progress.resume(commit.saturating_sub(is_new.into()));
            self.record(Milestone::Resume);
        }
        if let Some(commit_id) = self.commits.newest_id().filter(|_| is_new) {
            let commit = self.commit_count().unwrap_or(counted);
            self.history.progress.note_commit(commit_id, commit, self.unix_time);
            self.history.ledger.commit();
        }
    }

    fn follow_fault(&mut self, has_restarted: bool) {
        let Some(fault) = &self.attempt.fault else {
            // The script has formed a new group.
            if let Some(name) = self.history.open_fault.take_if(|_| !has_restarted) {
                self.history.ledger.recover();
                self.revise(&name, |fault| fault.outcome = Some(Outcome::Continuing));
            }
            return;
        };
        let name = || fault.alarm.file_name();
        if !fault.is_announced() || self.history.open_fault == Some(name()) {
            return;
        }
        self.history.open_fault = Some(name());
        let unnoticed = standstill(&fault.alarm.claim.cause) + self.since(fault.heard_at);
        self.history.ledger.detect(unnoticed.as_secs_f64());
        if self.config.policy.intervenes() {
            self.history.ledger.halt();
        }
    }

    fn follow_action(&mut self, action: &Action) {
        match action {
            Action::Warn(text) => self.record(Milestone::Warning(text.clone())),
            Action::Report { name, incident, announce: true, page } => {
                self.follow_verdict(name, incident, *page);
            }
            Action::Report { name, incident, .. } if incident.replay.is_some() => {
                self.revise(name, |fault| fault.replay = incident.replay);
            }
            Action::Restart { .. } => {
                self.end_attempt(false);
                self.conclude(Outcome::Restarting);
                self.history.open_fault = None;
                self.record(Milestone::Restart {
                    is_on_request: self.has_restarted_on_request(),
                    restarts_used: self.config.restarts_used,
                });
            }
            Action::Regroup(regroup) => self.follow_regrouping(regroup),
            Action::Finish(outcome) if self.attempt.grouping != Grouping::Asked => {
                self.follow_end(outcome.exit, outcome.incident.is_some() || outcome.unsaved);
            }
            _ => {}
        }
    }

    fn follow_verdict(&mut self, name: &str, incident: &Incident, pages: bool) {
        let history = &mut self.history;
        *history.faults.entry(incident.kind.clone()).or_default() += 1;
        history.recorded.drain(..history.recorded.len().saturating_sub(REMEMBERED_FAULTS));
        history.recorded.push(Recorded {
            name: name.to_owned(),
            hosts: incident.culprit_hosts.clone(),
            outcome: incident.outcome,
            replay: incident.replay,
        });
        if self.attempt.fault.is_none() {
            // Its consequence has come in the same poll.
            history.open_fault = Some(name.to_owned());
        }
        if pages {
            let (name, incident) = (name.to_owned(), Box::new(incident.clone()));
            self.record_here(Milestone::Fault { name, incident });
        }
    }

    fn follow_regrouping(&mut self, regroup: &Regroup) {
        self.end_attempt(false);
        self.conclude(Outcome::Restarting);
        let mut faults = self.history.recorded.iter();
        let fault = faults.rfind(|fault| Some(&fault.name) == self.history.open_fault.as_ref());
        let leaves = fault.filter(|_| !regroup.leaving.is_empty());
        self.record(Milestone::Regroup {
            reason: regroup.reason,
            leaving: regroup.leaving.clone(),
            hosts: leaves.map(|fault| fault.hosts.clone()).unwrap_or_default(),
            restarts_used: regroup.restarts_used,
        });
    }

    fn follow_end(&mut self, exit: Exit, has_failed: bool) {
        let ending = match exit {
            _ if has_failed => "failed",
            Exit::SUCCESS => "finished",
            Exit::PREEMPTED if self.preemption.has_begun() => "preempted",
            _ if self.is_stopping() => "stopped",
            _ => "failed",
        };
        self.end_attempt(exit == Exit::SUCCESS);
        if exit != Exit::SUCCESS {
            self.conclude(Outcome::Ended);
        }
        self.record(Milestone::End { ending, exit });
    }

    /// Without commits, nothing shows how much of a script's work is lost.
    fn end_attempt(&mut self, has_succeeded: bool) {
        self.history.ledger.end_attempt(has_succeeded || !self.commits.are_in_use());
    }

    fn conclude(&mut self, outcome: Outcome) {
        if let Some(name) = self.history.open_fault.clone() {
            self.revise(&name, |fault| fault.outcome = Some(outcome));
        }
    }

    fn revise(&mut self, name: &str, change: impl Fn(&mut Recorded)) {
        let Some(fault) = self.history.recorded.iter_mut().rfind(|fault| fault.name == name) else {
            return;
        };
        let before = (fault.outcome, fault.replay);
        change(fault);
        if (fault.outcome, fault.replay) != before {
            let (name, outcome, replay) = (name.to_owned(), fault.outcome, fault.replay);
            self.record(Milestone::Outcome { name, outcome, replay });
        }
    }
}
