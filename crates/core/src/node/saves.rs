//! When the last good commit goes to disk, and how a preempted job stops.
//!
//! Rank 0 orders a save, and each keeper starts a saver. The save has succeeded when rank 0's
//! saver has, and has failed when any saver has.

use std::time::Duration;

use crate::Time;
use crate::commit::{Mark, Resolution, Slot};
use crate::duration::{Limit, show, spent};
use crate::mesh_message::{Message, SaveOrder};
use crate::ranks::Rank;
use crate::worker_message::ToWorker;

use super::{Action, Node};

/// A file system that hangs must not keep the job from ending.
const LONGEST_SAVE: Duration = Duration::from_secs(3600);
/// A script that has made no `State` by then probably has none.
const LONGEST_SET_UP: Duration = Duration::from_secs(1800);

struct Save {
    order: SaveOrder,
    begun_at: Time,
    /// The slot that this rank's saver reads.
    slot: Option<Slot>,
    /// With the error, if it failed.
    ended: Option<Option<String>>,
}

#[derive(Default)]
pub(super) struct Saves {
    latest: Option<Save>,
    saved: Option<Mark>,
    /// The commit that is being saved as the job's last.
    closing: Option<Mark>,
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

    fn running(&self) -> Option<&Save> {
        self.latest.as_ref().filter(|save| save.ended.is_none())
    }
}

impl Node {
    /// Whether there is a good commit that belongs on disk and is not there.
    pub(super) fn has_unsaved_commit(&self) -> bool {
        let good = self.commits.good.map(|(count, _)| count.mark);
        self.terms.saves && good > self.saves.saved
    }

    fn order_save(&mut self) {
        let Some((count, _)) = self.commits.good else { return };
        let number = self.saves.latest.as_ref().map_or(0, |save| save.order.number + 1);
        self.begin_save(None, SaveOrder { number, count });
    }

    pub(super) fn save_if_due(&mut self) {
        if self.me.rank != 0 {
            return;
        }
        if let Some(save) = self.saves.running() {
            if self.since(save.begun_at) >= LONGEST_SAVE {
                self.saver_ends(Some(format!("it has not ended in {}", show(LONGEST_SAVE))));
            }
            return;
        }
        let since = self.since(self.saves.latest.as_ref().map_or(Time::ZERO, |it| it.begun_at));
        let calm = self.saves.preempted_at.is_none() && self.saves.closing.is_none();
        if calm && self.has_unsaved_commit() && spent(self.terms.save_every, since) {
            self.order_save();
        } else if self.now >= LONGEST_SET_UP && self.journal.recent().next().is_some() {
            self.warn_of_nothing_to_save();
        }
    }

    pub(super) fn warn_of_nothing_to_save(&mut self) {
        let is_idle = self.me.rank == 0 && self.terms.saves && !self.commits.in_use;
        if is_idle && self.warned.insert("nothing to save".to_owned()) {
            let text = "the script has made no rankwatch.State, so nothing is saved to --state-dir";
            self.actions.push(Action::Warn(text.to_owned()));
        }
    }

    /// Called on rank 0 once no further commit can come. Says whether the job must wait.
    pub(super) fn save_for_good(&mut self) -> bool {
        let good = self.commits.good.map(|(count, _)| count.mark);
        let under_way = self.saves.running().is_some_and(|it| Some(it.order.count.mark) == good);
        let tried = std::mem::replace(&mut self.saves.closing, good) == good;
        if self.has_unsaved_commit() && !tried && !under_way {
            self.order_save();
        }
        self.saves.running().is_some()
    }

    pub(super) fn begin_save(&mut self, from: Option<Rank>, order: SaveOrder) {
        if self.saves.latest.as_ref().is_some_and(|save| save.order.number >= order.number) {
            return;
        }
        self.saves.latest = Some(Save { order, begun_at: self.now, slot: None, ended: None });
        self.flood(from, &Message::Save(order));
        self.accept(order.count);
        let slot = self.commits.good.filter(|it| it.0.mark == order.count.mark).map(|it| it.1);
        self.saves.latest.iter_mut().for_each(|save| save.slot = slot);
        match slot {
            Some(slot) => {
                let after_failure = self.fault.is_some() && self.saves.closing.is_some();
                self.actions.push(Action::Save { slot, number: order.number, after_failure });
            }
            None => self.saver_ends(Some("it no longer holds that commit".to_owned())),
        }
    }

    pub(super) fn saver_ends(&mut self, error: Option<String>) {
        let Some(save) = self.saves.latest.as_mut().filter(|it| it.ended.is_none()) else { return };
        let (me, number) = (self.me.rank, save.order.number);
        save.slot = None;
        if me == 0 || error.is_some() {
            self.end_save(None, number, error.map(|error| format!("on rank {me}, {error}")));
        }
    }

    pub(super) fn end_save(&mut self, from: Option<Rank>, number: u32, error: Option<String>) {
        let Some(save) = self.saves.latest.as_mut().filter(|it| it.order.number == number) else {
            return;
        };
        // A saver that is cut short can fail after rank 0 has published the save.
        if save.ended.as_ref().is_some_and(|ended| ended.is_none() || error.is_some()) {
            return;
        }
        (save.ended, save.slot) = (Some(error.clone()), None);
        let (mark, took) = (save.order.count.mark, self.now.saturating_sub(save.begun_at));
        let is_last = save.order.count.resolution == Resolution::Last;
        self.actions.push(Action::StopSaving);
        if is_last && std::mem::take(&mut self.saves.holds_worker) {
            self.release_worker(Resolution::Last);
        }
        self.flood(from, &Message::Saved { number, error: error.clone() });
        if self.worker.reaped_at.is_some() {
            self.ask();
        }
        let warning = match (error, self.terms.time_to_save()) {
            (Some(error), _) => {
                format!("the state was not saved, and the previous save stands: {error}")
            }
            (None, allowed) => {
                self.saves.saved = Some(mark);
                let calm = self.worker.exit.is_none() && self.saves.preempted_at.is_none();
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

    pub(super) fn preempt(&mut self, from: Option<Rank>) {
        if self.saves.preempted_at.is_none() {
            self.saves.preempted_at = Some(self.now);
            self.flood(from, &Message::Preempt);
            self.tell(ToWorker::Preempt);
        }
    }

    pub(super) fn stop_at_commit(&mut self) {
        self.saves.stopped = true;
        if self.me.rank == 0 {
            self.save_for_good();
        }
    }

    /// Whether a preempted worker has had its time to reach a commit, or to exit from there.
    pub(super) fn preemption_is_overdue(&self) -> bool {
        let grace = self.terms.grace;
        let limit: Limit = if self.saves.stopped { grace } else { self.terms.time_to_save() };
        self.saves.preempted_at.is_some_and(|at| spent(limit, self.since(at)))
    }
}
