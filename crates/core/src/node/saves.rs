//! Orders saves and passes their news on: the regular ones, the last one, and that at a preemption.

use crate::protocol::peer_message::{Message, SaveError, SaveOrder};
use crate::protocol::view::Trait;
use crate::protocol::worker_message::ToWorker;
use crate::recovery::LastSaveStep;
use crate::types::commit::{CommitId, Resolution};
use crate::types::duration::{show, spent};
use crate::types::ranks::{Rank, RankSet};
use crate::types::timers;

use super::{Action, Node, SaveTask};

impl Node {
    /// Whether there is a good commit that belongs on disk and is not there.
    pub(super) fn has_unsaved_commit(&self) -> bool {
        self.config.saves && self.commits.good_id() > self.saves.saved()
    }

    /// The end of a sentence about a save that is missed. Only this job's own saves are known here.
    pub(super) fn what_stands(&self) -> &'static str {
        if self.saves.saved().is_some() { ", and the previous save stands" } else { "" }
    }

    fn order_save(&mut self) {
        let Some(count) = self.commits.good() else { return };
        let order = self.saves.order(count);
        self.begin_save(None, order);
    }

    pub(super) fn save_if_due(&mut self) {
        let is_for_the_lost = self.attempt.last_save.is_for_the_lost();
        if (self.rank == 0 || is_for_the_lost) && self.saves.has_timed_out(self.now) {
            self.fail_save(format!("it has not ended in {}", show(timers::SAVE_TIMEOUT)));
        }
        if self.rank != 0 || is_for_the_lost {
            return;
        }
        if self.attempt.last_save.is_due() {
            return self.order_last_save();
        }
        if self.saves.under_way().is_some() {
            return;
        }
        let since = self.saves.age(self.now);
        let is_time = !self.preemption.has_begun() && spent(self.config.save_every, since);
        let is_due = is_time || self.saves.is_urgent() || self.saves.wants_retry();
        if is_due && self.has_unsaved_commit() {
            self.order_save();
        } else if self.now >= timers::NO_STATE_WARNING_DELAY
            && self.journal.recent().next().is_some()
        {
            self.warn_of_nothing_to_save();
        }
    }

    pub(super) fn warn_of_nothing_to_save(&mut self) {
        let is_idle = self.rank == 0 && self.config.saves && !self.commits.are_in_use();
        if is_idle && self.warned.insert("nothing to save".to_owned()) {
            let text = "the script has made no rankwatch.State, so nothing is saved to --state-dir";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }

    pub(super) fn begin_save(&mut self, from: Option<Rank>, order: SaveOrder) {
        if !self.saves.begin(self.now, &order) {
            return;
        }
        self.flood(from, &Message::Save(order.clone()));
        let SaveOrder { number, count, lost, .. } = order;
        // The other side of a partition has ordered it, and saves for this rank itself.
        if lost.contains(self.rank) {
            return self.actions.push(Action::StopSaving);
        }
        self.attempt.last_save.set_for_the_lost(!lost.is_empty());
        self.accept(count);
        let commit_id = count.commit_id;
        self.saves.read_from(self.slot_of(commit_id));
        let Some(slot) = self.saves.slot() else {
            return self.fail_save("it no longer holds that commit".to_owned());
        };
        self.actions.push(Action::Save(SaveTask {
            number,
            leader: (RankSet::all(self.world_size) - &lost).first().unwrap_or_default(),
            commit_id,
            slot,
            also_for: &self.held_of(commit_id) & &lost,
            after_failure: !lost.is_empty() || self.is_saving_after_failure(),
        }));
    }

    fn fail_save(&mut self, text: String) {
        self.saver_ends(self.rank, Some(SaveError { text, lost_saver: false }));
    }

    pub(super) fn saver_ends(&mut self, rank: Rank, error: Option<SaveError>) {
        let Some(number) = self.saves.number() else { return };
        if rank == self.rank {
            self.saves.read_from(None);
        }
        if rank == 0 || error.is_some() {
            let error = error.map(|error| SaveError {
                text: format!("on rank {rank}, {}", error.text),
                ..error
            });
            self.end_save(None, number, error);
        }
    }

    pub(super) fn end_save(&mut self, from: Option<Rank>, number: u32, error: Option<SaveError>) {
        let Some(ended) = self.saves.end(self.now, number, error.clone()) else { return };
        self.actions.push(Action::StopSaving);
        if ended.releases_worker {
            self.release_worker(Resolution::Last);
        }
        self.flood(from, &Message::Saved { number, error: error.clone() });
        if self.attempt.worker.reaped_at.is_some() || self.attempt.last_save.is_for_the_lost() {
            self.ask();
        }
        let warning = match (error, self.config.time_to_save()) {
            (Some(error), _) if self.saves.wants_retry() => {
                format!("the save begins again: {}", error.text)
            }
            (Some(error), _) => {
                format!("the state was not saved{}: {}", self.what_stands(), error.text)
            }
            (None, allowed) => {
                let calm = !self.attempt.worker.exiting && !self.preemption.has_begun();
                let Some(allowed) = allowed.filter(|allowed| calm && ended.took > *allowed) else {
                    return;
                };
                if !self.warned.insert("slow saves".to_owned()) {
                    return;
                }
                format!(
                    "a save took {}, and a preempted job may have only {} for it: give it more \
                     time in the launcher and with --grace, or choose a faster --state-dir",
                    show(ended.took),
                    show(allowed)
                )
            }
        };
        if self.speaks() {
            self.actions.push(Action::Warn(warning));
        }
    }

    /// What a neighbour may have missed while its link was down.
    pub(super) fn news_of_saves(&self) -> Vec<Message> {
        let preempt = self.preemption.has_begun().then_some(Message::Preempt);
        let request = self.attempt.request.pending().map(Message::RestartWanted);
        self.saves.news().into_iter().chain(preempt).chain(request).collect()
    }

    /// Called on rank 0 once no further commit can come. Says whether the job must wait.
    pub(super) fn save_for_good(&mut self) -> bool {
        self.attempt.last_save.make_due();
        self.order_last_save();
        self.saves.under_way().is_some()
    }

    fn order_last_save(&mut self) {
        let is_due = self.has_unsaved_commit() && !self.attempt.last_save.is_for_the_lost();
        let Some(good) = self.commits.good_id().filter(|_| is_due) else { return };
        let on_short_notice = self.is_on_short_notice();
        match self.attempt.last_save.step(good, &self.saves, on_short_notice) {
            LastSaveStep::Wait => {}
            LastSaveStep::Save => self.order_save(),
            LastSaveStep::GiveUp => self.give_up_last_save(None, good),
        }
    }

    fn is_saving_after_failure(&self) -> bool {
        let is_last = self.attempt.last_save.is_due() || self.is_on_notice();
        is_last
            && (self.attempt.fault.is_some()
                || self.attempt.last_save.is_wanted_by_a_failing_worker())
    }

    /// Whether the state folder would lack the script's last commit if the job ended now.
    pub(super) fn loses_progress(&self) -> bool {
        let is_behind = self.commits.are_paused() || self.is_ahead_on_gpu();
        self.has_unsaved_commit() || (self.config.saves && is_behind)
    }

    pub(super) fn want_last_save(
        &mut self,
        from: Option<Rank>,
        commit_id: CommitId,
        failing: bool,
    ) {
        if self.attempt.last_save.want(commit_id, failing) {
            self.flood(from, &Message::LastSaveWanted { commit_id, failing });
            if self.rank == 0 {
                self.save_for_good();
            }
        }
    }

    pub(super) fn give_up_last_save(&mut self, from: Option<Rank>, commit_id: CommitId) {
        if self.attempt.last_save.give_up(commit_id) {
            self.flood(from, &Message::LastSaveFailed(commit_id));
        }
    }

    pub(super) fn hold_exit(&mut self) {
        if self.config.sidecar {
            self.attempt.last_save.hold_exit(self.now);
        }
    }

    pub(super) fn release_exit_if_due(&mut self) {
        // Without copies a save needs every keeper, and only its neighbours miss one.
        if let Some(wanted) = self.attempt.last_save.wanted()
            && !self.copies.are_in_use()
            && self.links.missed(self.now, self.config.unreachable) > 0
        {
            self.give_up_last_save(None, wanted);
        }
        let Some(since) = self.attempt.last_save.exit_held_since() else { return };
        let may_count =
            self.config.saves && self.attempt.fault.is_none() && !self.commits.are_paused();
        if may_count
            && self.commits.is_undecided()
            && self.since(since) < timers::LAST_COMMIT_TIMEOUT
        {
            return;
        }
        let failing = self.worker_traits().contains(&Trait::Failing);
        if let Some(good) = self.commits.good_id().filter(|_| self.has_unsaved_commit()) {
            self.want_last_save(None, good, failing);
            if !self.attempt.last_save.is_given_up(good) {
                return;
            }
        }
        let saved = !self.loses_progress();
        self.attempt.last_save.release_exit(saved, failing);
        self.tell(ToWorker::MayExit { saved });
    }

    /// Whether SIGKILL is to be expected.
    pub fn is_on_notice(&self) -> bool {
        self.preemption.expects_sigkill(self.now)
    }

    /// Whether it may come at any moment.
    fn is_on_short_notice(&self) -> bool {
        self.is_on_notice() && !self.config.has_long_notice()
    }

    pub(super) fn note_sigterm(&mut self) {
        if self.preemption.note_sigterm(self.now) {
            self.saves.set_urgent(self.is_on_short_notice());
        }
    }

    pub(super) fn preempt(&mut self, from: Option<Rank>) {
        if !self.preemption.has_begun() {
            self.note_sigterm();
            self.preemption.begin(self.now);
            self.flood(from, &Message::Preempt);
            self.tell(ToWorker::Preempt);
        }
    }

    pub(super) fn stop_at_commit(&mut self) {
        if self.stop_on_request() || self.stop_to_grow() {
            return;
        }
        self.preemption.reach_commit();
        if self.rank == 0 {
            self.save_for_good();
        }
    }
}
