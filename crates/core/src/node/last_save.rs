//! The save with which a job ends.
//!
//! A keeper that has started its worker makes it after the workers have gone, and holds the
//! launcher back meanwhile. A sidecar cannot do that, so its worker waits as it exits.

use crate::Time;
use crate::protocol::peer_message::Message;
use crate::protocol::view::Trait;
use crate::protocol::worker_message::ToWorker;
use crate::types::cause::Exit;
use crate::types::commit::CommitId;
use crate::types::ranks::Rank;
use crate::types::timers;

use super::Node;

#[derive(Default)]
pub(super) struct LastSave {
    /// On rank 0: no further commit can come.
    pub is_due: bool,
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
}

impl Node {
    /// Called on rank 0 once no further commit can come. Says whether the job must wait.
    pub(super) fn save_for_good(&mut self) -> bool {
        self.attempt.last_save.is_due = true;
        self.order_last_save();
        self.saves.under_way().is_some()
    }

    pub(super) fn order_last_save(&mut self) {
        let Some(good) = self.good_commit_id().filter(|_| self.has_unsaved_commit()) else {
            return;
        };
        match self.saves.under_way() {
            Some(commit_id) if commit_id == good => self.attempt.last_save.tried = Some(good),
            // To begin again could leave the job with neither save.
            Some(_) if self.is_on_short_notice() => {}
            _ if self.attempt.last_save.tried != Some(good) || self.saves.wants_retry() => {
                self.attempt.last_save.tried = Some(good);
                self.order_save();
            }
            _ => self.give_up_last_save(None, good),
        }
    }

    pub(super) fn is_saving_after_failure(&self) -> bool {
        let is_last = self.attempt.last_save.is_due || self.is_on_notice();
        is_last && (self.attempt.fault.is_some() || self.attempt.last_save.failing)
    }

    /// Whether the state folder would lack the script's last commit if the job ended now.
    pub(super) fn loses_progress(&self) -> bool {
        self.has_unsaved_commit() || (self.config.saves && self.commits.paused)
    }

    pub(super) fn want_last_save(
        &mut self,
        from: Option<Rank>,
        commit_id: CommitId,
        failing: bool,
    ) {
        if self.attempt.last_save.wanted < Some(commit_id) {
            (self.attempt.last_save.wanted, self.attempt.last_save.failing) =
                (Some(commit_id), failing);
            self.flood(from, &Message::LastSaveWanted { commit_id, failing });
            if self.rank == 0 {
                self.save_for_good();
            }
        }
    }

    pub(super) fn give_up_last_save(&mut self, from: Option<Rank>, commit_id: CommitId) {
        if self.attempt.last_save.failed < Some(commit_id) {
            self.attempt.last_save.failed = Some(commit_id);
            self.flood(from, &Message::LastSaveFailed(commit_id));
        }
    }

    pub(super) fn hold_exit(&mut self) {
        if self.config.sidecar {
            self.attempt.last_save.exit_held_since.get_or_insert(self.now);
        }
    }

    fn has_undecided_commit(&self) -> bool {
        self.commits.is_copying() || !self.draw_commits().votes.is_empty()
    }

    pub(super) fn release_exit_if_due(&mut self) {
        // A save needs every keeper, and only its neighbours miss one.
        if let Some(wanted) = self.attempt.last_save.wanted
            && self.links.missed(self.now, self.config.unreachable) > 0
        {
            self.give_up_last_save(None, wanted);
        }
        let Some(since) = self.attempt.last_save.exit_held_since else { return };
        let may_count = self.config.saves && self.attempt.fault.is_none() && !self.commits.paused;
        if may_count
            && self.has_undecided_commit()
            && self.since(since) < timers::LAST_COMMIT_TIMEOUT
        {
            return;
        }
        let failing = self.worker_traits().contains(&Trait::Failing);
        if let Some(good) = self.good_commit_id().filter(|_| self.has_unsaved_commit()) {
            self.want_last_save(None, good, failing);
            if self.attempt.last_save.failed < Some(good) {
                return;
            }
        }
        self.attempt.last_save.exit_held_since = None;
        let saved = !self.loses_progress();
        self.attempt.last_save.is_made_to_fail = !saved && !failing;
        self.tell(ToWorker::MayExit { saved });
    }

    /// A worker that exits with 1 only because the save has failed is to blame for nothing.
    pub(super) fn own_exit(&self, exit: Exit) -> Exit {
        if self.attempt.last_save.is_made_to_fail && exit == Exit::Status(1) {
            Exit::SUCCESS
        } else {
            exit
        }
    }
}
