//! The ranks on this host that have not reached `init_process_group`, and so have no links.

use std::time::Duration;

use crate::Time;
use crate::protocol::view::{Activity, JobView};
use crate::types::call::{Call, Op};
use crate::types::duration::Limit;
use crate::types::ranks::Rank;
use crate::types::stack::Stack;
use crate::types::timers;

#[derive(Default)]
pub(super) struct Latecomers {
    found: Vec<(Rank, Stack)>,
    /// When the wait for them began, or they were last looked for.
    sought_at: Option<Time>,
}

impl Latecomers {
    /// Whether to look for them now. `first_open` is this rank's oldest unfinished call.
    pub fn are_due(&mut self, now: Time, first_open: Option<Call>, warn_after: Limit) -> bool {
        let Some(call) = first_open.filter(|call| call.signature.op == Op::InitProcessGroup) else {
            *self = Self::default();
            return false;
        };
        let limits = warn_after.into_iter().chain(call.limit).map(|limit| limit / 3);
        let pause = limits
            .fold(timers::MAX_LATECOMER_INTERVAL, Duration::min)
            .max(timers::MIN_LATECOMER_INTERVAL);
        now.saturating_sub(*self.sought_at.get_or_insert(now)) >= pause
    }

    pub fn note_search(&mut self, now: Time) {
        self.sought_at = Some(now);
    }

    pub fn note_found(&mut self, found: Vec<(Rank, Stack)>) {
        self.found = found;
    }

    pub fn draw(&self, view: &mut JobView) {
        for (rank, stack) in &self.found {
            let activity =
                Activity { doing: "before init_process_group".to_owned(), stack: stack.clone() };
            view.latecomers.entry(activity).or_default().insert(*rank);
        }
    }
}
