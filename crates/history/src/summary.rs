//! Adds the jobs of a history up.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rankwatch_core::node::history::Spent;
use rankwatch_core::types::ranks::Rank;
use serde::{Serialize, Serializer};

use crate::load::History;
use crate::record::{FORMAT, Record, rounded, to_the_millisecond};

/// What `--json` prints.
#[derive(Serialize)]
pub struct Summary<'a> {
    format: u64,
    pub elapsed: f64,
    pub goodput: f64,
    #[serde(serialize_with = "as_object")]
    pub badput: [(&'static str, f64); 6],
    /// The latest count of commits.
    pub commit: Option<u64>,
    pub jobs: Vec<Job<'a>>,
    pub faults: Vec<Fault<'a>>,
    /// How many faults were of each kind, and how many had a culprit on each host.
    pub kinds: BTreeMap<&'a str, u64>,
    pub hosts: BTreeMap<&'a str, u64>,
    pub host_changes: Vec<HostChange<'a>>,
    pub stragglers: Vec<Straggler<'a>>,
    /// When `rankwatch restart` restarted a job.
    pub requested_restarts: Vec<f64>,
    pub saves: u64,
    pub skipped_lines: u64,
}

/// One set of keepers, with its warm restarts.
#[derive(Serialize)]
pub struct Job<'a> {
    pub job: &'a str,
    pub started: f64,
    pub elapsed: f64,
    pub world_size: Option<u32>,
    /// `None` if it still runs, or has vanished.
    pub end: Option<&'a str>,
    /// Those that have the job's sums, oldest first.
    #[serde(skip)]
    pub records: Vec<&'a Record>,
}

#[derive(Serialize)]
pub struct Fault<'a> {
    pub time: f64,
    job: &'a str,
    attempt: u32,
    pub kind: &'a str,
    culprits: &'a [Rank],
    pub culprit_hosts: &'a [String],
    pub summary: &'a str,
    pub commit: Option<u64>,
    pub outcome: Option<&'a str>,
    replay: Option<&'a str>,
    pub report: &'a str,
}

#[derive(Serialize)]
pub struct HostChange<'a> {
    pub time: f64,
    pub left: Vec<&'a str>,
    pub joined: Vec<&'a str>,
}

#[derive(Serialize)]
pub struct Straggler<'a> {
    pub time: f64,
    job: &'a str,
    ranks: &'a [Rank],
    hosts: &'a [String],
    cost: Option<f64>,
    place: Option<&'a str>,
    pub summary: &'a str,
}

impl<'a> Straggler<'a> {
    fn of(record: &'a Record) -> Option<Self> {
        (record.event == "straggler").then(|| Self {
            time: record.time,
            job: &record.job,
            ranks: record.ranks.as_deref().unwrap_or_default(),
            hosts: record.hosts.as_deref().unwrap_or_default(),
            cost: record.cost,
            place: record.place.as_deref(),
            summary: record.summary.as_deref().unwrap_or_default(),
        })
    }
}

const REGROUPED: &str = "regrouped";

fn as_object<S: Serializer>(pairs: &[(&str, f64); 6], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

impl<'a> Summary<'a> {
    pub fn of(history: &'a History) -> Self {
        let (jobs, faults) = (jobs(&history.records), faults(&history.records));
        let spent = rounded(add_up(&jobs));
        let records = || jobs.iter().flat_map(|job| job.records.iter().copied());
        let blamed = faults.iter().flat_map(|fault| fault.culprit_hosts);
        Self {
            format: FORMAT,
            elapsed: to_the_millisecond(spent.total()),
            goodput: spent.goodput,
            badput: spent.badput(),
            commit: records().rev().find_map(|record| record.commit),
            kinds: tally(faults.iter().map(|fault| fault.kind)),
            hosts: tally(blamed.map(String::as_str)),
            host_changes: host_changes(records()),
            stragglers: records().filter_map(Straggler::of).collect(),
            requested_restarts: records()
                .filter(|record| record.reason.as_deref() == Some("requested"))
                .map(|record| record.time)
                .collect(),
            saves: records().filter(|record| record.event == "save").count() as u64,
            skipped_lines: history.skipped,
            jobs,
            faults,
        }
    }

    /// From when to when there is anything to show.
    pub fn span(&self) -> (f64, f64) {
        let jobs = self.jobs.iter().flat_map(|job| [job.started, job.started + job.elapsed]);
        let times = jobs.chain(self.faults.iter().map(|fault| fault.time));
        let span = times.map(|time| (time, time)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        span.unwrap_or_default()
    }
}

fn tally<'a>(names: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, u64> {
    let mut tally = BTreeMap::new();
    names.for_each(|name| *tally.entry(name).or_default() += 1);
    tally
}

fn spent(record: &Record) -> Spent {
    record.seconds.unwrap_or_default()
}

fn jobs(records: &[Record]) -> Vec<Job<'_>> {
    // The bits of positive numbers sort as the numbers do.
    let mut by_start: BTreeMap<(u64, &str), Vec<&Record>> = BTreeMap::new();
    for record in records.iter().filter(|record| record.seconds.is_some()) {
        by_start.entry((record.started.to_bits(), &record.job)).or_default().push(record);
    }
    let jobs = by_start.into_iter().map(|((started, job), mut records)| {
        // A host that was cut off ends by itself, while the others go on.
        if let Some(regroup) = records.iter().rfind(|record| record.event == "regroup") {
            let last = records.iter().rposition(|record| record.rank == regroup.rank);
            records.truncate(last.map_or(0, |last| last + 1));
        }
        let end = records.iter().rev().find_map(|record| match record.event.as_str() {
            "end" => record.reason.as_deref(),
            "regroup" => Some(REGROUPED),
            _ => None,
        });
        Job {
            job,
            started: f64::from_bits(started),
            elapsed: to_the_millisecond(records.last().map_or(0.0, |last| spent(last).total())),
            world_size: records.iter().find_map(|record| record.world_size),
            end,
            records,
        }
    });
    jobs.collect()
}

/// The goodput that the run still stands on, by the commits that it led to.
#[derive(Default)]
struct Work {
    /// From which commit to which, and in how many seconds.
    stretches: Vec<(u64, u64, f64)>,
}

impl Work {
    /// Returns the seconds that went into later commits, taking those of a stretch to be alike.
    fn go_back_to(&mut self, commit: u64) -> f64 {
        let mut lost = 0.0;
        while let Some((from, to, seconds)) = self.stretches.pop_if(|(_, to, _)| *to > commit) {
            lost += seconds;
            if from < commit {
                let kept = seconds * (commit - from) as f64 / (to - from) as f64;
                self.stretches.push((from, commit, kept));
                lost -= kept;
            }
        }
        lost
    }

    /// Returns the seconds of earlier work that this job does again.
    fn follow(&mut self, job: &Job) -> f64 {
        let (mut lost, mut before, mut goodput) = (0.0, None, 0.0);
        for record in &job.records {
            let Some(commit) = record.commit else { continue };
            lost += self.go_back_to(commit);
            let gained = (spent(record).goodput - goodput).max(0.0);
            self.stretches.push((before.unwrap_or(commit).min(commit), commit, gained));
            (before, goodput) = (Some(commit), goodput + gained);
        }
        lost
    }
}

/// Jobs that share a report folder may have nothing to do with each other.
fn continues(job: &Job, earlier: &Job) -> bool {
    let first_commit = job.records.iter().find_map(|record| record.commit);
    earlier.end == Some(REGROUPED)
        || earlier.job == job.job
        || first_commit > Some(0)
        || job.records.iter().any(|record| record.state_dir.is_some())
}

fn add_up(jobs: &[Job]) -> Spent {
    let (mut sum, mut work, mut undone) = (Spent::default(), Work::default(), 0.0);
    let mut busy_until = jobs.first().map_or(0.0, |first| first.started);
    for (index, job) in jobs.iter().enumerate() {
        let Some(last) = job.records.last() else { continue };
        let earlier = index.checked_sub(1).map(|before| &jobs[before]);
        let mut own = spent(last);
        let was_cut_short = jobs.get(index + 1).is_some_and(|next| continues(next, job));
        own.settle(!was_cut_short || last.commit.is_none());
        let gap = (job.started - busy_until).max(0.0);
        busy_until = busy_until.max(job.started + own.total());
        if earlier.is_some_and(|earlier| earlier.end == Some(REGROUPED)) {
            own.restart += gap + std::mem::take(&mut own.start);
        } else {
            own.between_jobs += gap;
        }
        if !earlier.is_some_and(|earlier| continues(job, earlier)) {
            work = Work::default();
        }
        undone += work.follow(job);
        sum.goodput += own.goodput;
        sum.start += own.start;
        sum.detection += own.detection;
        sum.restart += own.restart;
        sum.redone += own.redone;
        sum.commit += own.commit;
        sum.between_jobs += own.between_jobs;
    }
    let undone = sum.goodput.min(undone);
    Spent { goodput: sum.goodput - undone, redone: sum.redone + undone, ..sum }
}

fn faults(records: &[Record]) -> Vec<Fault<'_>> {
    let (mut faults, mut places) = (Vec::<Fault>::new(), HashMap::new());
    for record in records {
        let Some(name) = record.report_name() else { continue };
        let key = (name, record.started.to_bits());
        let (outcome, replay) = (record.outcome.as_deref(), record.replay.as_deref());
        match (record.event.as_str(), places.get(&key)) {
            ("fault", None) => {
                places.insert(key, faults.len());
                faults.push(Fault {
                    time: record.time,
                    job: &record.job,
                    attempt: record.attempt,
                    kind: record.kind.as_deref().unwrap_or("unknown"),
                    culprits: record.ranks.as_deref().unwrap_or_default(),
                    culprit_hosts: record.hosts.as_deref().unwrap_or_default(),
                    summary: record.summary.as_deref().unwrap_or_default(),
                    commit: record.commit,
                    outcome,
                    replay,
                    report: record.report.as_deref().unwrap_or_default(),
                });
            }
            ("outcome", Some(&place)) => {
                let fault: &mut Fault = &mut faults[place];
                (fault.outcome, fault.replay) = (outcome, replay);
            }
            _ => {}
        }
    }
    faults.sort_by(|a, b| a.time.total_cmp(&b.time));
    faults
}

fn host_changes<'a>(records: impl Iterator<Item = &'a Record>) -> Vec<HostChange<'a>> {
    let (mut changes, mut known) = (Vec::new(), None::<BTreeSet<&str>>);
    for record in records.filter(|record| record.event == "hosts") {
        let hosts: BTreeSet<_> = record.hosts.iter().flatten().map(String::as_str).collect();
        if let Some(before) = known.filter(|before| *before != hosts) {
            changes.push(HostChange {
                time: record.started,
                left: before.difference(&hosts).copied().collect(),
                joined: hosts.difference(&before).copied().collect(),
            });
        }
        known = Some(hosts);
    }
    changes
}
