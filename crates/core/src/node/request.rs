//! `rankwatch restart`: stops the workers at a commit, and tells the user what comes of it.

use crate::protocol::peer_message::{Decision, Message};
use crate::protocol::restart::{Edit, RestartNews, RestartRequest};
use crate::protocol::worker_message::ToWorker;
use crate::types::duration::show;
use crate::types::incident::Outcome;
use crate::types::ranks::Rank;
use crate::types::timers;

use super::hosts::Grouping;
use super::{Action, Node};

impl Node {
    /// After [`RestartNews::Accepted`], more comes as [`Action::RestartNews`].
    pub fn ask_to_restart(&mut self, resume_anyway: bool) -> RestartNews {
        if let Some(why) = self.why_never_on_request() {
            return RestartNews::Refused(why.to_owned());
        }
        if let Some(why) = self.why_not_yet_on_request() {
            return RestartNews::NotYet(why.to_owned());
        }
        self.asked_to_restart_in = Some(self.restarts.round());
        self.hear_request(None, self.attempt.request.next(resume_anyway));
        RestartNews::Accepted
    }

    fn why_never_on_request(&self) -> Option<&'static str> {
        if self.config.sidecar {
            Some("rankwatch did not start its workers: use `rankwatch run` or `exec SCRIPT`")
        } else if !self.config.policy.intervenes() {
            Some("it runs under --policy observe")
        } else if self.is_stopping() {
            Some("it has been told to stop")
        } else if !self.commits.are_in_use() {
            Some(
                "its script has made no rankwatch.State so far, so all its work would be lost. The \
                 callbacks make one only with --restarts or --state-dir",
            )
        } else {
            None
        }
    }

    fn why_not_yet_on_request(&self) -> Option<&'static str> {
        match &self.attempt.fault {
            _ if self.attempt.grouping != Grouping::Steady => Some("it is changing its hosts"),
            Some(_) if self.untried_edit().is_some() => None,
            Some(_) => Some("it has a fault"),
            None => (!self.attempt.request.can_be_met).then_some("its workers are starting"),
        }
    }

    pub(super) fn hear_request(&mut self, from: Option<Rank>, request: RestartRequest) {
        if self.attempt.request.note(request) {
            self.flood(from, &Message::RestartWanted(request));
            self.tell(ToWorker::Restart(Some(request.number)));
            if self.attempt.worker.reaped_at.is_some() {
                self.ask();
            }
        }
    }

    /// A rank that refuses stops at no commit, so no other rank does.
    pub(super) fn refuse_request(&mut self, from: Option<Rank>, number: u32, why: String) {
        if !self.attempt.request.refuse(number) {
            return;
        }
        self.flood(from, &Message::RestartRefused { number, why: why.clone() });
        if self.attempt.request.pending().is_none() {
            self.tell(ToWorker::Restart(None));
            if self.speaks() {
                self.actions.push(Action::Warn(format!("the job is not restarted: {why}")));
            }
            self.tell_the_user(RestartNews::Refused(why));
        }
    }

    /// Says whether the commit at which all workers stop is for a restart.
    pub(super) fn stop_on_request(&mut self) -> bool {
        let restarts = !self.preemption.has_begun() && self.attempt.request.reach_commit();
        if restarts {
            self.attempt.stopped_at = Some(self.now);
            // The new script may take the host down with it.
            self.saves.set_urgent(true);
        }
        restarts
    }

    pub(super) fn untried_edit(&self) -> Option<Edit> {
        self.restarts.edit.filter(|edit| Some(edit.commit_id) == self.commits.newest_id())
    }

    /// Whether the workers' end will be followed by a restart that uses none of `--restarts`.
    pub(super) fn restarts_on_request(&self) -> bool {
        let is_mended = self.attempt.fault.is_some() && self.untried_edit().is_some();
        self.attempt.request.pending().is_some()
            && (self.attempt.request.has_reached_commit() || is_mended)
    }

    /// On the leader, before any restart. One for a fault meets a pending request too.
    pub(super) fn note_edit(&mut self) {
        let (Some(request), Some(commit_id)) =
            (self.attempt.request.pending(), self.commits.newest_id())
        else {
            return;
        };
        let round = self.restarts_on_request().then(|| self.restarts.round() + 1);
        self.restarts.edit = Some(Edit { commit_id, resume_anyway: request.resume_anyway, round });
    }

    pub(super) fn has_restarted_on_request(&self) -> bool {
        self.restarts.edit.is_some_and(|edit| edit.round == Some(self.restarts.round()))
    }

    /// With no state folder, the end of the job would be that of all its work.
    fn would_lose_all_to_an_edit(&self) -> bool {
        !self.config.saves && self.untried_edit().is_some()
    }

    /// For a job that has failed for good. Says whether it waits for the script to be mended.
    pub(super) fn awaits_another_request(&self, decision: &mut Decision) -> bool {
        let waited = self.attempt.worker.reaped_at.map(|at| self.since(at)).unwrap_or_default();
        let waits = self.would_lose_all_to_an_edit() && waited < timers::MENDING_TIMEOUT;
        if waits {
            let attempt = self.config.attempt;
            decision.remark = Some(format!("Attempt {attempt} has made no commit. {}", waiting()));
        }
        waits
    }

    pub(super) fn follow_request(&mut self) {
        let Some(asked_in) = self.asked_to_restart_in else { return };
        if self.commits.newest_id().is_some_and(|good| good.round > asked_in) {
            return self.tell_the_user(RestartNews::Committed);
        }
        let fault = self.attempt.fault.as_ref().filter(|fault| fault.is_announced());
        if let Some(incident) = fault.and_then(|fault| fault.incident.as_ref())
            && self.restarts.round() > asked_in
        {
            let follows = match incident.outcome {
                Some(Outcome::Restarting) => "The job tries again.".to_owned(),
                Some(Outcome::Continuing) => "The script decides what comes next.".to_owned(),
                _ if self.would_lose_all_to_an_edit() => waiting(),
                _ => "The job ends, and leaves its last commit in --state-dir.".to_owned(),
            };
            let text = format!("{}\n{follows}", incident.summary);
            self.tell_the_user(RestartNews::Failed(text));
        }
    }

    pub(super) fn tell_the_user(&mut self, news: RestartNews) {
        if self.asked_to_restart_in.is_some() {
            self.asked_to_restart_in.take_if(|_| news.is_final());
            self.actions.push(Action::RestartNews(news));
        }
    }
}

fn waiting() -> String {
    format!(
        "With no --state-dir the last commit is only in memory, so the job waits {} for you to \
         mend the script and run `rankwatch restart` again.",
        show(timers::MENDING_TIMEOUT)
    )
}
