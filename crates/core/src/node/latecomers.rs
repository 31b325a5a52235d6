//! The ranks on this host that have not reached `init_process_group`, and so have no links.

use std::time::Duration;

use crate::Time;
use crate::protocol::view::{Activity, JobView};
use crate::types::call::Op;
use crate::types::ranks::Rank;
use crate::types::stack::Stack;
use crate::types::timers;

use super::{Action, Node};

#[derive(Default)]
pub(super) struct Latecomers {
    pub found: Vec<(Rank, Stack)>,
    /// When the wait for them began, or they were last looked for.
    sought_at: Option<Time>,
}

impl Node {
    pub(super) fn find_latecomers_if_due(&mut self) {
        if self.attempt.fault.is_some() {
            return;
        }
        let first_open = self.journal.unfinished().next().map(|open| open.call);
        let Some(call) = first_open.filter(|call| call.signature.op == Op::InitProcessGroup) else {
            self.attempt.worker.latecomers = Latecomers::default();
            return;
        };
        let limits = self.config.warn_after.into_iter().chain(call.limit).map(|limit| limit / 3);
        let pause = limits
            .fold(timers::MAX_LATECOMER_INTERVAL, Duration::min)
            .max(timers::MIN_LATECOMER_INTERVAL);
        let sought_at = *self.attempt.worker.latecomers.sought_at.get_or_insert(self.now);
        if self.since(sought_at) >= pause && self.speaks() {
            self.attempt.worker.latecomers.sought_at = Some(self.now);
            self.actions.push(Action::FindLatecomers);
        }
    }

    pub(super) fn draw_latecomers(&self, view: &mut JobView) {
        for (rank, stack) in &self.attempt.worker.latecomers.found {
            let activity =
                Activity { doing: "before init_process_group".to_owned(), stack: stack.clone() };
            view.latecomers.entry(activity).or_default().insert(*rank);
        }
    }
}
