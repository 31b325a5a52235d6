//! One line of a history. Events and fields may be added; none is ever removed or changed.

use std::path::Path;

use rankwatch_core::node::history::{Entry, Milestone, Spent};
use rankwatch_core::protocol::peer_message::RegroupReason;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::text::secrets::mask;
use serde::{Deserialize, Serialize};

/// The newest format that this version writes and reads.
pub const FORMAT: u64 = 1;
pub const FILE_NAME: &str = "history.jsonl";

/// The job's folders, as absolute paths.
pub struct Folders<'a> {
    pub reports: &'a Path,
    pub state: Option<&'a Path>,
}

/// Each line has the job's sums so far, so the loss of a line loses no time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub event: String,
    /// Seconds since 1970, as is `started`.
    pub time: f64,
    pub job: String,
    #[serde(default)]
    pub attempt: u32,
    pub started: f64,
    /// Whose keeper has written it.
    #[serde(default)]
    pub rank: Rank,
    pub commit: Option<u64>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub world_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_dir: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved_commit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<Vec<Rank>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts_used: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<Spent>,
}

impl Record {
    /// Masks the secrets in the job's texts.
    pub fn new(entry: Entry, folders: &Folders) -> Self {
        let Entry { time, job, attempt, started, rank, commit, spent, milestone } = entry;
        let (time, seconds) = (to_the_millisecond(time), spent.map(rounded));
        let common = Self {
            format: FORMAT,
            time,
            job,
            attempt,
            started,
            rank,
            commit,
            seconds,
            ..Self::default()
        };
        let text = |path: &Path| mask(&path.to_string_lossy());
        let report = |name: &str| Some(text(&folders.reports.join(name)));
        let (event, record) = match milestone {
            Milestone::Start { world_size } => {
                let state_dir = folders.state.map(text);
                ("start", Self { world_size: Some(world_size), state_dir, ..common })
            }
            Milestone::Resume => ("resume", common),
            Milestone::Progress => ("progress", common),
            Milestone::Hosts(hosts) => ("hosts", Self { hosts: Some(hosts), ..common }),
            Milestone::Save { commit } => ("save", Self { saved_commit: commit, ..common }),
            Milestone::Warning(text) => ("warning", Self { summary: Some(mask(&text)), ..common }),
            Milestone::Straggler(found) => {
                let straggler = Self {
                    summary: Some(mask(&found.summary)),
                    ranks: Some(vec![found.rank]),
                    hosts: Some(vec![found.host]),
                    cost: Some((f64::from(found.cost) * 1000.0).round() / 1000.0),
                    place: found.line.as_deref().map(mask),
                    ..common
                };
                ("straggler", straggler)
            }
            Milestone::Fault { name, incident } => {
                let fault = Self {
                    summary: Some(mask(&incident.summary)),
                    ranks: Some(incident.culprits.iter().collect()),
                    outcome: incident.outcome.map(|outcome| outcome.name().to_owned()),
                    replay: incident.replay.map(|replay| replay.name().to_owned()),
                    kind: Some(incident.kind),
                    hosts: Some(incident.culprit_hosts),
                    report: report(&name),
                    ..common
                };
                ("fault", fault)
            }
            Milestone::Outcome { name, outcome, replay } => {
                let outcome = outcome.map(|outcome| outcome.name().to_owned());
                let replay = replay.map(|replay| replay.name().to_owned());
                ("outcome", Self { outcome, replay, report: report(&name), ..common })
            }
            Milestone::Restart { is_on_request, restarts_used } => {
                let reason = Some(if is_on_request { "requested" } else { "fault" }.to_owned());
                ("restart", Self { reason, restarts_used: Some(restarts_used), ..common })
            }
            Milestone::Regroup { reason, leaving, hosts, restarts_used } => {
                let reason = match reason {
                    RegroupReason::Lost => "lost",
                    RegroupReason::Unhealthy => "unhealthy",
                    RegroupReason::Growing => "growing",
                    RegroupReason::Swap => "swap",
                };
                let regroup = Self {
                    reason: Some(reason.to_owned()),
                    ranks: Some(leaving.iter().collect()),
                    hosts: Some(hosts),
                    restarts_used: Some(restarts_used),
                    ..common
                };
                ("regroup", regroup)
            }
            Milestone::Preempt => ("preempt", common),
            Milestone::End { ending, exit } => {
                let status = match exit {
                    Exit::Status(status) => status,
                    Exit::Signal(signal) => 128 + signal,
                };
                ("end", Self { reason: Some(ending.to_owned()), status: Some(status), ..common })
            }
        };
        Self { event: event.to_owned(), ..record }
    }

    pub fn line(&self) -> serde_json::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        line.push(b'\n');
        Ok(line)
    }

    /// Whether the next one says all that this one does.
    pub fn is_routine(&self) -> bool {
        self.event == "progress"
    }

    /// Whether it is worth a file to a job that would leave none.
    pub fn is_trouble(&self) -> bool {
        self.event == "fault" || self.ranks.as_ref().is_some_and(|ranks| !ranks.is_empty())
    }

    /// The name of the incident's file. Hosts may keep it in different folders.
    pub fn report_name(&self) -> Option<&str> {
        self.report.as_ref()?.rsplit('/').next()
    }
}

pub fn to_the_millisecond(seconds: f64) -> f64 {
    (seconds * 1000.0).round() / 1000.0
}

pub fn rounded(spent: Spent) -> Spent {
    Spent {
        goodput: to_the_millisecond(spent.goodput),
        start: to_the_millisecond(spent.start),
        detection: to_the_millisecond(spent.detection),
        restart: to_the_millisecond(spent.restart),
        redone: to_the_millisecond(spent.redone),
        commit: to_the_millisecond(spent.commit),
        between_jobs: to_the_millisecond(spent.between_jobs),
        uncommitted: to_the_millisecond(spent.uncommitted),
    }
}
