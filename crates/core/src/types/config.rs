//! The policy and limits under which a job runs. Rank 0's hold for all.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::duration::Limit;
use crate::types::timers;

/// What happens to the workers when there is a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Policy {
    /// Cancel collectives and raise `Fault`.
    #[default]
    Raise,
    /// As `Raise`, and the job is ending from that moment.
    Teardown,
    /// End the workers, with no exception.
    Kill,
    /// Only report.
    Observe,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Raise => "raise",
            Self::Teardown => "teardown",
            Self::Kill => "kill",
            Self::Observe => "observe",
        }
    }

    /// Whether collectives are cancelled and `Fault` is raised.
    pub fn raises(self) -> bool {
        matches!(self, Self::Raise | Self::Teardown)
    }

    /// Whether rankwatch takes timeouts and backend errors over from torch.
    pub fn intervenes(self) -> bool {
        self != Self::Observe
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a policy: choose raise, teardown, kill or observe")]
pub struct BadPolicy(String);

impl FromStr for Policy {
    type Err = BadPolicy;

    fn from_str(text: &str) -> Result<Self, BadPolicy> {
        [Self::Raise, Self::Teardown, Self::Kill, Self::Observe]
            .into_iter()
            .find(|policy| policy.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| BadPolicy(text.to_owned()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobConfig {
    pub job: String,
    pub attempt: u32,
    /// When the job began, since 1970. The node sets it.
    pub started_millis: u64,
    pub policy: Policy,
    /// Replaces each group's own timeout, if given.
    pub timeout: Option<Limit>,
    /// A rank that is stuck gets a learned limit, and one that works keeps the group's own.
    pub auto_timeout: bool,
    pub warn_after: Limit,
    pub unresponsive: Limit,
    pub unreachable: Limit,
    pub grace: Limit,
    pub restarts: u32,
    /// How many of them are used, also by earlier groupings of hosts. The node keeps it up to date.
    pub restarts_used: u32,
    pub max_skips: u32,
    /// The next workers run the script up to its State before a fault.
    pub standby_script: bool,
    /// The launcher can go on with other hosts.
    pub elastic: bool,
    /// There is a state folder.
    pub saves: bool,
    pub save_every: Limit,
    pub keep_saves: u32,
    pub resume_anyway: bool,
    /// How long the launcher lets a job live after SIGTERM, if that is known.
    pub notice: Limit,
    /// And whether nothing is likely to end the job sooner, as what runs the launcher might.
    pub notice_is_certain: bool,
    /// Keepers run beside their workers, which can outlive them.
    pub sidecar: bool,
}

impl JobConfig {
    /// A preempted job has this long to reach a commit, and as long again to save it.
    pub fn time_to_save(&self) -> Limit {
        self.grace.into_iter().chain(self.notice).min().map(|time| time / 2)
    }

    /// Whether a preempted job can count on the time to reach a commit before it saves.
    pub fn has_long_notice(&self) -> bool {
        self.notice_is_certain && self.notice.is_none_or(|notice| notice >= timers::LONG_NOTICE)
    }
}

impl Default for JobConfig {
    fn default() -> Self {
        Self {
            job: String::new(),
            attempt: 0,
            started_millis: 0,
            policy: Policy::default(),
            timeout: None,
            auto_timeout: false,
            warn_after: Some(Duration::from_secs(30)),
            unresponsive: Some(Duration::from_secs(30)),
            unreachable: Some(Duration::from_secs(10)),
            grace: Some(Duration::from_secs(30)),
            restarts: 0,
            restarts_used: 0,
            max_skips: 0,
            standby_script: false,
            elastic: false,
            saves: false,
            save_every: Some(Duration::from_secs(600)),
            keep_saves: 3,
            resume_anyway: false,
            notice: None,
            notice_is_certain: false,
            sidecar: false,
        }
    }
}
