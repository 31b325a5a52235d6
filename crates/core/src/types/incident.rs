//! The incident file. Fields may be added, with a default; none is ever removed or changed.

use serde::{Deserialize, Serialize};

use crate::types::cause::Origin;
use crate::types::ranks::{Cohorts, RankSet};
use crate::types::stack::{self, Stack};
use crate::types::text::printable;

/// The newest format that this version writes and reads.
pub const FORMAT: u64 = 1;
const ANNOUNCED_COHORTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub format: u64,
    pub job: String,
    pub attempt: u32,
    /// Counts the faults of one attempt from 0.
    #[serde(default)]
    pub fault: u32,
    /// Seconds since 1970.
    pub time: f64,
    pub world_size: u32,
    pub policy: String,
    pub kind: String,
    pub culprits: RankSet,
    pub culprit_hosts: Vec<String>,
    pub summary: String,
    /// For `cuda_error`.
    #[serde(default)]
    pub origin: Option<Origin>,
    /// Further findings, a sentence each.
    #[serde(default)]
    pub details: Vec<String>,
    /// The whole text of the culprit's exception or of the backend's error.
    #[serde(default)]
    pub error: Option<String>,
    /// How many commits counted before the fault, over the whole run.
    #[serde(default)]
    pub commit: Option<u64>,
    /// Only incidents of earlier versions have none.
    #[serde(default)]
    pub outcome: Option<Outcome>,
    #[serde(default)]
    pub replay: Option<Replay>,
    pub cohorts: Vec<Cohort>,
}

/// What follows from a fault, as it stands at the verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Restarting,
    Ended,
    /// The script decides.
    Continuing,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Restarting => "restarting",
            Self::Ended => "ended",
            Self::Continuing => "continuing",
        }
    }
}

/// What has come of running the failed step again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Replay {
    Passed,
    Recurred,
}

impl Replay {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Recurred => "recurred",
        }
    }
}

/// The ranks that are doing the same thing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cohort {
    pub ranks: RankSet,
    pub doing: String,
    pub stack: Stack,
    /// The last calls of the cohort's lowest rank, oldest first.
    #[serde(default)]
    pub calls: Vec<ShownCall>,
    /// Stacks of the data-loader workers that the cohort waits for.
    #[serde(default)]
    pub loaders: Vec<Stack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShownCall {
    /// Reads "all_reduce #41".
    pub call: String,
    pub signature: String,
    /// `done`, `running`, `queued`, `failed` or `differs`.
    pub state: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("is cut off: it ends in the middle of its JSON")]
    CutOff,
    #[error("is not a rankwatch incident ({0})")]
    Foreign(String),
    #[error("has format {0}, and this rankwatch reads up to format {FORMAT}: upgrade rankwatch")]
    Newer(u64),
}

pub fn file_name(job: &str, attempt: u32, fault: u32) -> String {
    format!("{job}-attempt{attempt}-fault{fault}.json")
}

impl Incident {
    /// Names culprits that have been found since the alarm.
    pub fn blame(&mut self, culprits: &RankSet, hosts: &Cohorts<String>) {
        self.culprits = culprits.clone();
        let hosts = hosts.iter().filter(|(_, ranks)| ranks.overlaps(culprits));
        self.culprit_hosts = hosts.map(|(host, _)| host.clone()).collect();
        self.cohorts.sort_by_key(|cohort| !cohort.ranks.overlaps(culprits));
    }

    /// The few lines that a host prints when the verdict is in.
    pub fn announcement(&self) -> Vec<String> {
        let hosts = match self.culprit_hosts.as_slice() {
            [] => String::new(),
            [host] => format!(" [on {host}]"),
            hosts => format!(" [on {} hosts]", hosts.len()),
        };
        let others = self.cohorts.iter().filter(|cohort| !cohort.ranks.overlaps(&self.culprits));
        let others = others.take(ANNOUNCED_COHORTS).map(|cohort| {
            format!("{}{}: {}", cohort.ranks, stack::at(&cohort.stack), cohort.doing)
        });
        let rest = self.details.iter().cloned().chain(others).map(|line| format!("  {line}"));
        let verdict = format!("{}: {}{hosts}", self.kind, self.summary);
        [verdict].into_iter().chain(rest).map(|line| printable(&line)).collect()
    }

    /// Adds what one more rank found by itself, before the keepers had met.
    pub fn absorb(&mut self, other: &Self) {
        self.commit = self.commit.max(other.commit);
        self.replay = other.replay.or(self.replay);
        let Some(own) = other.cohorts.first() else { return };
        let first = self.cohorts.first().filter(|cohort| cohort.ranks.overlaps(&self.culprits));
        let place = |cohort: &Cohort| stack::at(&cohort.stack);
        if self.kind == other.kind && first.is_some_and(|cohort| place(cohort) == place(own)) {
            let before = self.culprits.to_string();
            self.culprits |= &other.culprits;
            self.summary = self.summary.replacen(&before, &self.culprits.to_string(), 1);
        }
        self.cohorts.iter_mut().for_each(|cohort| cohort.ranks = &cohort.ranks - &own.ranks);
        match self
            .cohorts
            .iter_mut()
            .find(|cohort| (&cohort.doing, &cohort.stack) == (&own.doing, &own.stack))
        {
            Some(same) => same.ranks |= &own.ranks,
            None => self.cohorts.push(own.clone()),
        }
        self.cohorts.retain(|cohort| !cohort.ranks.is_empty());
        self.cohorts
            .sort_by_key(|cohort| (!cohort.ranks.overlaps(&self.culprits), cohort.ranks.first()));
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let explain = |error: serde_json::Error| match error.is_eof() {
            true => Unreadable::CutOff,
            false => Unreadable::Foreign(error.to_string()),
        };
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice::<Header>(bytes).map_err(explain)?.format {
            0 => Err(Unreadable::Foreign("there is no format 0".to_owned())),
            FORMAT => serde_json::from_slice(bytes).map_err(explain),
            newer => Err(Unreadable::Newer(newer)),
        }
    }
}
