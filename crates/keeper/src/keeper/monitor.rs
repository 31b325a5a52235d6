//! What the keeper does for the history and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::node::history::{Entry, Milestone};
use rankwatch_core::protocol::census::{Census, Vitals};
use rankwatch_core::types::call::Progress;
use rankwatch_core::types::ranks::Rank;
use rankwatch_history::{Folders, Record};

use super::state_dir::Turn;
use super::{Keeper, News};
use crate::reporting::history::{self, Destination};
use crate::reporting::metrics::Metrics;
use crate::reporting::metrics_server;
use crate::reporting::reporter::Task;
use crate::sys::or_log::OrLog;

/// How long a scrape waits for the other keepers, before it gets what they said last.
const CENSUS_TIMEOUT: Duration = Duration::from_millis(500);
/// However often the scrapes come.
const CENSUS_INTERVAL: Duration = Duration::from_secs(1);
/// How often a job asks for its hosts, until all have answered.
const HOSTS_INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_SAMPLE: Duration = Duration::from_millis(10);
const SAMPLE_SPREAD_MICROS: u32 = 30_000;

pub(super) enum MonitorNews {
    Scrape(Sender<Metrics>),
    Warning(String),
    EarlierSave(f64),
}

#[derive(Default)]
pub(super) struct Monitor {
    report_dir: PathBuf,
    has_had_trouble: bool,
    has_recorded_hosts: bool,
    /// Of `--metrics`, until this keeper serves there.
    address: Option<String>,
    sampler: Option<Sampler>,
    scrapes: Vec<(Time, Sender<Metrics>)>,
    census_at: Option<Time>,
    waits: BTreeMap<Rank, f64>,
}

/// Measures the time in collectives by looking at random moments. The moments at which a keeper
/// wakes anyway would not do, as they follow the script's commits.
#[derive(Default)]
struct Sampler {
    last: Time,
    next: Time,
    waited: f64,
}

impl Monitor {
    pub fn new(report_dir: PathBuf, metrics: Option<String>) -> Self {
        let sampler = metrics.is_some().then(Sampler::default);
        Self { report_dir, address: metrics, sampler, ..Self::default() }
    }

    /// How long the keeper may sleep.
    pub fn longest_sleep(&self, now: Time) -> Duration {
        self.sampler.as_ref().map_or(Duration::MAX, |sampler| sampler.next.saturating_sub(now))
    }
}

impl Keeper {
    pub(super) fn tend_monitor(&mut self) {
        self.sample_waiting();
        let waited = self.monitor.sampler.as_ref().map_or(0.0, |sampler| sampler.waited);
        let (pid, standby) = (self.worker.unreaped().map(Pid::as_raw), self.standbys.held());
        self.node.note_vitals(Vitals { pid, waited, standby });
        self.pager.lock().tell_if_due();
        if !self.node.is_surely_rank_0() {
            return;
        }
        if let Some(address) = self.monitor.address.take() {
            let (ask, warn) = (self.news_sender(), self.news_sender());
            let ask = move |reply| ask(News::Monitor(MonitorNews::Scrape(reply)));
            let warn = move |text| warn(News::Monitor(MonitorNews::Warning(text)));
            metrics_server::open(address, ask, warn).or_log("serve the metrics");
        }
        if self.monitor.scrapes.first().is_some_and(|(at, _)| self.now >= *at + CENSUS_TIMEOUT) {
            self.answer_scrapes();
        }
        // A commit has passed through every keeper, so the links are there.
        if !self.monitor.has_recorded_hosts && self.node.has_counted_a_commit() {
            self.ask_for_census(HOSTS_INTERVAL);
        }
    }

    fn sample_waiting(&mut self) {
        let now = self.now;
        let Some(sampler) = self.monitor.sampler.as_mut().filter(|sampler| now >= sampler.next)
        else {
            return;
        };
        let mut open = self.node.journal.unfinished().filter(|open| !open.status.cancelled);
        if self.worker.unreaped().is_some()
            && open.any(|open| open.status.blocked || open.status.progress == Progress::Running)
        {
            sampler.waited += (now - sampler.last).as_secs_f64();
        }
        let spread = getrandom::u32().unwrap_or(0) % SAMPLE_SPREAD_MICROS;
        sampler.last = now;
        sampler.next = now + SHORTEST_SAMPLE + Duration::from_micros(spread.into());
    }

    /// Says whether one is on its way.
    fn ask_for_census(&mut self, interval: Duration) -> bool {
        let is_due = self.monitor.census_at.is_none_or(|at| self.now >= at + interval);
        let has_asked = is_due && self.node.ask_for_census();
        if has_asked {
            self.monitor.census_at = Some(self.now);
        }
        has_asked
    }

    pub(super) fn hear_monitor(&mut self, news: MonitorNews) {
        match news {
            MonitorNews::Scrape(reply) => {
                self.monitor.scrapes.push((self.now, reply));
                if !self.ask_for_census(CENSUS_INTERVAL) {
                    self.answer_scrapes();
                }
            }
            MonitorNews::Warning(text) => self.reporter.submit(Task::Warn(text)),
            MonitorNews::EarlierSave(unix_time) => self.node.note_earlier_save(unix_time),
        }
    }

    pub(super) fn take_census(&mut self, census: Census) {
        let waits = census.ranks.iter().map(|(rank, (_, vitals))| (*rank, vitals.waited));
        self.monitor.waits.extend(waits);
        self.answer_scrapes();
        if census.ranks.len() == self.node.world_size() as usize
            && !std::mem::replace(&mut self.monitor.has_recorded_hosts, true)
        {
            let hosts: BTreeSet<_> = census.ranks.into_values().map(|(host, _)| host).collect();
            self.node.record(Milestone::Hosts(hosts.into_iter().collect()));
        }
    }

    fn answer_scrapes(&mut self) {
        for (_, reply) in self.monitor.scrapes.drain(..) {
            let metrics =
                Metrics { figures: self.node.figures(), waits: self.monitor.waits.clone() };
            reply.send(metrics).or_log("pass the metrics on");
        }
    }

    pub(super) fn record(&mut self, entry: Entry) {
        let is_first_resume = matches!(entry.milestone, Milestone::Resume)
            && entry.attempt == self.node.first_attempt();
        if is_first_resume && entry.commit != Some(0) {
            self.look_for_the_earlier_save();
        }
        let folders =
            Folders { reports: &self.monitor.report_dir, state: self.state_dir.as_deref() };
        let record = Box::new(Record::new(entry, &folders));
        self.monitor.has_had_trouble |= record.is_trouble();
        self.reporter.submit(Task::Record(record, self.destination()));
    }

    /// A job writes nothing to a state folder that may be another job's.
    fn destination(&self) -> Option<Destination> {
        let Some(folder) = self.state_dir.clone() else {
            let folder = self.monitor.report_dir.clone();
            return Some(Destination { folder, may_create: self.monitor.has_had_trouble });
        };
        let may_write = match self.turn {
            Turn::Decided(ref decision) => decision.is_ok(),
            Turn::NotAsked | Turn::Awaited => self.monitor.has_had_trouble,
        };
        may_write.then_some(Destination { folder, may_create: true })
    }

    fn look_for_the_earlier_save(&self) {
        let Some(folder) = self.state_dir.clone() else { return };
        let post = self.news_sender();
        let look = move || {
            let found = history::time_of_latest_save(&folder);
            found.map(|unix_time| post(News::Monitor(MonitorNews::EarlierSave(unix_time))))
        };
        std::thread::Builder::new().spawn(look).or_log("look for the last save");
    }
}
