//! What the leader has before it when a query comes back.

use std::time::Duration;

use crate::Time;
use crate::protocol::peer_message::{Alarm, Fate, Question};
use crate::protocol::view::JobView;
use crate::types::config::JobConfig;
use crate::types::idle::StallLimits;

/// A query and its circumstances.
pub struct Case<'a> {
    pub now: Time,
    pub config: &'a JobConfig,
    pub world_size: u32,
    /// Whether any other keeper could still turn up.
    pub expects_others: bool,
    pub stall_limits: StallLimits,
    pub question: Question,
    pub view: &'a JobView,
    pub fault: Option<OpenCase<'a>>,
}

pub struct OpenCase<'a> {
    pub alarm: &'a Alarm,
    pub age: Duration,
    /// The verdict is out, so its kind stays.
    pub announced: bool,
    pub fate: Fate,
}
