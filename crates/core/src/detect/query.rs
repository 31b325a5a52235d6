//! One keeper's part in a query: an echo query id that merges views on its way back.
//!
//! The first neighbour to bring a query becomes the parent. The query goes on to all others, and
//! each of them either becomes a child, which replies with its merged view, or already has
//! the query, and then its own copy serves as the answer. So no keeper gets more messages than
//! it has links.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::protocol::peer_message::Question;
use crate::protocol::view::JobView;
use crate::types::ranks::Rank;
use crate::types::timers;

pub struct Query {
    /// `None` on the leader.
    pub parent: Option<Rank>,
    pub question: Question,
    pub started: Time,
    /// What the children have sent so far.
    pub view: JobView,
    deadline: Time,
    awaited: BTreeSet<Rank>,
}

impl Query {
    pub fn new(
        now: Time,
        parent: Option<Rank>,
        question: Question,
        budget: Duration,
        awaited: BTreeSet<Rank>,
    ) -> Self {
        let deadline = now + budget.min(timers::QUERY_TIMEOUT);
        Self { parent, question, started: now, view: JobView::default(), deadline, awaited }
    }

    /// The budget to pass on to the children.
    pub fn onward_budget(&self) -> Duration {
        (self.deadline - self.started).saturating_sub(timers::QUERY_HOP_MARGIN)
    }

    pub fn answered_by(&mut self, rank: Rank) {
        self.awaited.remove(&rank);
    }

    /// `ready` says whether this keeper's own view is worth sending yet.
    pub fn is_done(&self, now: Time, ready: bool) -> bool {
        (ready && self.awaited.is_empty()) || now >= self.deadline
    }
}
