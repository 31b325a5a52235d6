//! How a job stops that has been given notice.

use crate::protocol::peer_message::Message;
use crate::protocol::worker_message::ToWorker;
use crate::types::duration::{Limit, spent};
use crate::types::ranks::Rank;
use crate::types::timers;

use super::Node;

impl Node {
    /// Whether SIGKILL is to be expected.
    pub fn is_on_notice(&self) -> bool {
        self.saves.preempted_at.is_some()
            || self.saves.notice_at.is_some_and(|at| self.since(at) < timers::SIGTERM_WINDOW)
    }

    /// Whether it may come at any moment.
    pub(super) fn is_on_short_notice(&self) -> bool {
        self.is_on_notice() && !self.config.has_long_notice()
    }

    pub(super) fn take_notice(&mut self) {
        if !self.is_on_notice() {
            self.saves.notice_at = Some(self.now);
            self.saves.is_urgent = self.is_on_short_notice();
        }
    }

    pub(super) fn preempt(&mut self, from: Option<Rank>) {
        if self.saves.preempted_at.is_none() {
            self.take_notice();
            self.saves.preempted_at = Some(self.now);
            self.flood(from, &Message::Preempt);
            self.tell(ToWorker::Preempt);
        }
    }

    pub(super) fn stop_at_commit(&mut self) {
        self.saves.stopped = true;
        if self.rank == 0 {
            self.save_for_good();
        }
    }

    /// Whether a preempted worker has had its time to reach a commit, or to exit from there.
    pub(super) fn preemption_is_overdue(&self) -> bool {
        let grace = self.config.grace;
        let limit: Limit = if self.saves.stopped { grace } else { self.config.time_to_save() };
        self.saves.preempted_at.is_some_and(|at| spent(limit, self.since(at)))
    }
}
