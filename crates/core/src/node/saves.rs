//! When the last good commit goes to disk.
//!
//! Rank 0 orders a save, and each keeper starts a saver. The save has succeeded when rank 0's
//! saver has, and has failed when any saver has.

use crate::Time;
use crate::protocol::peer_message::{Message, SaveError, SaveOrder};
use crate::types::commit::{CommitId, Resolution, Slot};
use crate::types::duration::{show, spent};
use crate::types::ranks::Rank;
use crate::types::timers;

use super::{Action, Node};

const MOST_RETRIES: u8 = 2;

struct Save {
    order: SaveOrder,
    begun_at: Time,
    /// The slot that this rank's saver reads.
    slot: Option<Slot>,
    /// With the error, if it failed.
    ended: Option<Option<SaveError>>,
}

impl Save {
    fn is_to_be_retried(&self) -> bool {
        let lost_saver = matches!(&self.ended, Some(Some(error)) if error.lost_saver);
        lost_saver && self.order.retries < MOST_RETRIES
    }
}

#[derive(Default)]
pub(super) struct Saves {
    latest: Option<Save>,
    saved: Option<CommitId>,
    /// When SIGTERM came, to this keeper or to any worker.
    pub notice_at: Option<Time>,
    /// The last commit is to be saved without a wait for the next.
    pub is_urgent: bool,
    pub preempted_at: Option<Time>,
    /// The worker has been told to stop at a commit.
    pub stopped: bool,
    /// But it only hears that once the commit is saved.
    pub holds_worker: bool,
}

impl Saves {
    pub fn slot(&self) -> Option<Slot> {
        self.latest.as_ref()?.slot
    }

    /// The commit that is being saved.
    pub fn under_way(&self) -> Option<CommitId> {
        self.running().map(|save| save.order.count.commit_id)
    }

    pub fn wants_retry(&self) -> bool {
        self.latest.as_ref().is_some_and(Save::is_to_be_retried)
    }

    fn running(&self) -> Option<&Save> {
        self.latest.as_ref().filter(|save| save.ended.is_none())
    }
}

impl Node {
    pub(super) fn good_commit_id(&self) -> Option<CommitId> {
        self.commits.good.map(|(count, _)| count.commit_id)
    }

    /// Whether there is a good commit that belongs on disk and is not there.
    pub(super) fn has_unsaved_commit(&self) -> bool {
        self.config.saves && self.good_commit_id() > self.saves.saved
    }

    /// The end of a sentence about a save that is missed. Only this job's own saves are known here.
    pub(super) fn what_stands(&self) -> &'static str {
        if self.saves.saved.is_some() { ", and the previous save stands" } else { "" }
    }

    pub(super) fn order_save(&mut self) {
        let Some((count, _)) = self.commits.good else { return };
        let latest = self.saves.latest.as_ref();
        let number = latest.map_or(0, |save| save.order.number + 1);
        let retried = latest.filter(|save| save.is_to_be_retried());
        let retries = retried.map_or(0, |save| save.order.retries + 1);
        self.saves.is_urgent = false;
        self.begin_save(None, SaveOrder { number, count, retries });
    }

    pub(super) fn save_if_due(&mut self) {
        if self.rank != 0 {
            return;
        }
        if self
            .saves
            .running()
            .is_some_and(|save| self.since(save.begun_at) >= timers::SAVE_TIMEOUT)
        {
            self.fail_save(format!("it has not ended in {}", show(timers::SAVE_TIMEOUT)));
        }
        if self.attempt.last_save.is_due {
            return self.order_last_save();
        }
        if self.saves.running().is_some() {
            return;
        }
        let since = self.since(self.saves.latest.as_ref().map_or(Time::ZERO, |it| it.begun_at));
        let is_time = self.saves.preempted_at.is_none() && spent(self.config.save_every, since);
        let is_due = is_time || self.saves.is_urgent || self.saves.wants_retry();
        if is_due && self.has_unsaved_commit() {
            self.order_save();
        } else if self.now >= timers::NO_STATE_WARNING_DELAY
            && self.journal.recent().next().is_some()
        {
            self.warn_of_nothing_to_save();
        }
    }

    pub(super) fn warn_of_nothing_to_save(&mut self) {
        let is_idle = self.rank == 0 && self.config.saves && !self.commits.in_use;
        if is_idle && self.warned.insert("nothing to save".to_owned()) {
            let text = "the script has made no rankwatch.State, so nothing is saved to --state-dir";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }

    pub(super) fn begin_save(&mut self, from: Option<Rank>, order: SaveOrder) {
        if self.saves.latest.as_ref().is_some_and(|save| save.order.number >= order.number) {
            return;
        }
        self.saves.latest = Some(Save { order, begun_at: self.now, slot: None, ended: None });
        self.flood(from, &Message::Save(order));
        self.accept(order.count);
        let slot =
            self.commits.good.filter(|it| it.0.commit_id == order.count.commit_id).map(|it| it.1);
        self.saves.latest.iter_mut().for_each(|save| save.slot = slot);
        match slot {
            Some(slot) => {
                let after_failure = self.is_saving_after_failure();
                self.actions.push(Action::Save { slot, number: order.number, after_failure });
            }
            None => self.fail_save("it no longer holds that commit".to_owned()),
        }
    }

    fn fail_save(&mut self, text: String) {
        self.saver_ends(Some(SaveError { text, lost_saver: false }));
    }

    pub(super) fn saver_ends(&mut self, error: Option<SaveError>) {
        let Some(save) = self.saves.latest.as_mut().filter(|it| it.ended.is_none()) else { return };
        let (me, number) = (self.rank, save.order.number);
        save.slot = None;
        if me == 0 || error.is_some() {
            let error = error
                .map(|error| SaveError { text: format!("on rank {me}, {}", error.text), ..error });
            self.end_save(None, number, error);
        }
    }

    pub(super) fn end_save(&mut self, from: Option<Rank>, number: u32, error: Option<SaveError>) {
        let Some(save) = self.saves.latest.as_mut().filter(|it| it.order.number == number) else {
            return;
        };
        // A saver that is cut short can fail after rank 0 has published the save.
        if save.ended.as_ref().is_some_and(|ended| ended.is_none() || error.is_some()) {
            return;
        }
        (save.ended, save.slot) = (Some(error.clone()), None);
        let (commit_id, took) =
            (save.order.count.commit_id, self.now.saturating_sub(save.begun_at));
        let is_last = save.order.count.resolution == Resolution::Last && !save.is_to_be_retried();
        self.actions.push(Action::StopSaving);
        if is_last && std::mem::take(&mut self.saves.holds_worker) {
            self.release_worker(Resolution::Last);
        }
        self.flood(from, &Message::Saved { number, error: error.clone() });
        if self.attempt.worker.reaped_at.is_some() {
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
                self.saves.saved = Some(commit_id);
                let calm = !self.attempt.worker.exiting && self.saves.preempted_at.is_none();
                let Some(allowed) = allowed.filter(|it| calm && took > *it) else { return };
                if !self.warned.insert("slow saves".to_owned()) {
                    return;
                }
                format!(
                    "a save took {}, and a preempted job may have only {} for it: give it more \
                     time in the launcher and with --grace, or choose a faster --state-dir",
                    show(took),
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
        let save = self.saves.latest.as_ref().map(|save| match &save.ended {
            Some(error) => Message::Saved { number: save.order.number, error: error.clone() },
            None => Message::Save(save.order),
        });
        save.into_iter().chain(self.saves.preempted_at.map(|_| Message::Preempt)).collect()
    }
}
