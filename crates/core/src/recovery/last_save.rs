//! The save with which a job ends.
//!
//! A keeper that has started its worker makes it after the workers have gone, and holds the
//! launcher back meanwhile. A sidecar cannot do that, so its worker waits as it exits.

use crate::Time;
use crate::types::cause::Exit;
use crate::types::commit::CommitId;

use super::saves::Saves;

#[derive(Debug, PartialEq, Eq)]
pub enum LastSaveStep {
    Wait,
    Save,
    GiveUp,
}

#[derive(Default)]
pub struct LastSave {
    /// On rank 0: no further commit can come.
    is_due: bool,
    /// The commit that has had its turn.
    tried: Option<CommitId>,
    failed: Option<CommitId>,
    /// The latest commit that an exiting worker waits for.
    wanted: Option<CommitId>,
    /// That worker exits with an error.
    failing: bool,
    /// Since when this keeper's worker waits to exit.
    exit_held_since: Option<Time>,
    /// It was to exit with success, and has been told that its last commit is not saved.
    is_made_to_fail: bool,
    /// The survivors of a loss have begun one, so no save that needs all keepers is ordered.
    is_for_the_lost: bool,
}

impl LastSave {
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    pub fn make_due(&mut self) {
        self.is_due = true;
    }

    pub fn is_for_the_lost(&self) -> bool {
        self.is_for_the_lost
    }

    pub fn set_for_the_lost(&mut self, is_for_the_lost: bool) {
        self.is_for_the_lost = is_for_the_lost;
    }

    /// What rank 0 does about the unsaved commit `good`.
    pub fn step(&mut self, good: CommitId, saves: &Saves, on_short_notice: bool) -> LastSaveStep {
        match saves.under_way() {
            Some(commit_id) if commit_id == good => {
                self.tried = Some(good);
                LastSaveStep::Wait
            }
            // To begin again could leave the job with neither save.
            Some(_) if on_short_notice => LastSaveStep::Wait,
            _ if self.tried != Some(good) || saves.wants_retry() => {
                self.tried = Some(good);
                LastSaveStep::Save
            }
            _ => LastSaveStep::GiveUp,
        }
    }

    pub fn wanted(&self) -> Option<CommitId> {
        self.wanted
    }

    pub fn is_wanted_by_a_failing_worker(&self) -> bool {
        self.failing
    }

    /// Says whether that is news.
    pub fn want(&mut self, commit_id: CommitId, failing: bool) -> bool {
        let is_news = self.wanted < Some(commit_id);
        if is_news {
            (self.wanted, self.failing) = (Some(commit_id), failing);
        }
        is_news
    }

    pub fn is_given_up(&self, commit_id: CommitId) -> bool {
        self.failed >= Some(commit_id)
    }

    /// Says whether that is news.
    pub fn give_up(&mut self, commit_id: CommitId) -> bool {
        let is_news = !self.is_given_up(commit_id);
        self.failed = self.failed.max(Some(commit_id));
        is_news
    }

    pub fn exit_held_since(&self) -> Option<Time> {
        self.exit_held_since
    }

    pub fn hold_exit(&mut self, now: Time) {
        self.exit_held_since.get_or_insert(now);
    }

    pub fn release_exit(&mut self, saved: bool, failing: bool) {
        (self.exit_held_since, self.is_made_to_fail) = (None, !saved && !failing);
    }

    /// A worker that exits with 1 only because the save has failed is to blame for nothing.
    pub fn own_exit(&self, exit: Exit) -> Exit {
        if self.is_made_to_fail && exit == Exit::Status(1) { Exit::SUCCESS } else { exit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::commit::{Count, Resolution};

    #[test]
    fn a_commit_has_one_turn_and_displaces_an_older_save_only_if_there_is_time() {
        let (mut last, mut saves) = (LastSave::default(), Saves::default());
        let older = CommitId::default();
        let good = CommitId { count: 1, ..older };
        let order = saves.order(Count::on_hosts(older, Resolution::Good));
        saves.begin(Time::ZERO, &order);
        assert_eq!(last.step(good, &saves, true), LastSaveStep::Wait);
        assert_eq!(last.step(good, &saves, false), LastSaveStep::Save);
        assert_eq!(last.step(good, &Saves::default(), false), LastSaveStep::GiveUp);
    }

    #[test]
    fn only_an_exit_that_the_failed_save_forced_is_excused() {
        let mut last = LastSave::default();
        last.release_exit(false, true);
        assert_eq!(last.own_exit(Exit::Status(1)), Exit::Status(1));
        last.release_exit(false, false);
        assert_eq!(last.own_exit(Exit::Status(1)), Exit::SUCCESS);
        assert_eq!(last.own_exit(Exit::Status(2)), Exit::Status(2));
    }
}
