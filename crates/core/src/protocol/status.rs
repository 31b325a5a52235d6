//! What `rankwatch status` shows of a running job.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::protocol::census::Held;
use crate::protocol::view::{JobView, Stance, Trait};
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::Stack;
use crate::types::timers;

const SAMPLES: usize = 160;
const FEWEST_SAMPLES: usize = 40;
/// One long wait, or one long stretch of work, is no wait ratio.
const SAMPLES_OF_ONE_STRETCH: u8 = 8;
/// A rank is late if it waits less than the usual rank by this many percent of the time.
const LATE_BY: u8 = 25;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub job: String,
    pub attempt: u32,
    pub world_size: u32,
    /// How many commits have counted over the whole run.
    pub commit: Option<u64>,
    /// In commits a second.
    pub commit_rate: Option<f64>,
    /// In seconds, as is `save_age`.
    pub commit_age: Option<f64>,
    pub save_age: Option<f64>,
    /// How many commits the hosts' memory is behind the GPUs'.
    pub host_lag: Option<u64>,
    /// How many commits the copies on other hosts are behind.
    pub copy_lag: Option<u64>,
    pub restarts_used: u32,
    pub restarts_allowed: u32,
    /// The ranks whose standby waits in its State, and the most that one holds.
    pub standbys: Option<Standbys>,
    /// The headline of the open fault.
    pub fault: Option<String>,
    /// The ranks that the others wait for, step after step.
    pub late: RankSet,
    pub cohorts: Vec<Cohort>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standbys {
    pub ranks: RankSet,
    pub most: Held,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cohort {
    pub ranks: RankSet,
    pub doing: String,
    /// The latest call of the cohort's lowest rank.
    pub collective: Option<String>,
    pub phase: Option<String>,
    /// The longest wait of these ranks, in seconds.
    pub wait: f64,
    pub stack: Stack,
    pub hosts: Vec<String>,
    pub workers: Vec<Worker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worker {
    pub rank: Rank,
    pub host: String,
    /// `None` once it has ended.
    pub pid: Option<i32>,
}

/// How much of its time a rank has lately spent waiting in calls. Ranks need no common clock to
/// compare that: the one that is always last is the one that hardly waits.
#[derive(Default)]
pub struct WaitRatio {
    samples: VecDeque<bool>,
    sampled_at: Time,
    stretch: ((u64, bool), u8),
}

impl WaitRatio {
    pub fn is_due(&self, now: Time) -> bool {
        now >= self.sampled_at + timers::WAIT_SAMPLE_INTERVAL
    }

    /// `call_id` names the latest call.
    pub fn sample(&mut self, now: Time, call_id: u64, waiting: bool) {
        self.sampled_at = now;
        if self.stretch.0 != (call_id, waiting) {
            self.stretch = ((call_id, waiting), 0);
        }
        if self.stretch.1 < SAMPLES_OF_ONE_STRETCH {
            self.stretch.1 += 1;
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(waiting);
        }
    }

    pub fn percent(&self) -> Option<u8> {
        let waiting = self.samples.iter().filter(|waiting| **waiting).count();
        (self.samples.len() >= FEWEST_SAMPLES).then(|| (waiting * 100 / self.samples.len()) as u8)
    }
}

pub fn standbys(view: &JobView) -> Option<Standbys> {
    let all = view.census.ranks.iter();
    let waiting = all.filter_map(|(rank, (_, vitals))| Some((*rank, vitals.standby?)));
    let (ranks, held): (Vec<_>, Vec<_>) = waiting.unzip();
    let host_memory = held.iter().map(|held| held.host_memory).max()?;
    let gpu_memory = held.iter().map(|held| held.gpu_memory).max()?;
    Some(Standbys { ranks: ranks.into_iter().collect(), most: Held { host_memory, gpu_memory } })
}

pub fn late(view: &JobView) -> RankSet {
    let (half, mut seen) = (view.wait_ratios.ranks().len() / 2, 0);
    let median = view.wait_ratios.iter().find(|(_, ranks)| {
        seen += ranks.len();
        seen > half
    });
    let median = median.map_or(0, |(percent, _)| *percent);
    view.wait_ratios.matching(|percent| percent.saturating_add(LATE_BY) <= median)
}

pub fn cohorts(view: &JobView, world_size: u32) -> Vec<Cohort> {
    let stopped = view.with(Trait::Stopped);
    let mut cohorts = Vec::new();
    for (activity, extras) in &view.activities {
        let collective = extras.calls.last().map(|shown| shown.call.clone());
        let cohort = |ranks: RankSet, doing: String, wait: f64| Cohort {
            ranks,
            doing,
            collective: collective.clone(),
            phase: extras.phase.clone(),
            wait,
            stack: activity.stack.clone(),
            ..Cohort::default()
        };
        // A rank that is stopped inside a call looks like those that wait for it there.
        let running = &extras.ranks - &stopped;
        let wait = longest_wait(view, &running);
        cohorts.push(cohort(running, activity.doing.clone(), wait));
        cohorts.push(cohort(&extras.ranks & &stopped, "stopped or frozen".to_owned(), 0.0));
    }
    let unseen = RankSet::all(world_size) - &view.covered;
    cohorts.push(Cohort { ranks: unseen, doing: "not heard from".to_owned(), ..Cohort::default() });
    cohorts.retain(|cohort| !cohort.ranks.is_empty());
    cohorts.sort_by_key(|cohort| cohort.ranks.first());
    cohorts.iter_mut().for_each(|cohort| locate(view, cohort));
    cohorts
}

fn longest_wait(view: &JobView, ranks: &RankSet) -> f64 {
    let waits = view
        .waits
        .iter()
        .filter(|(wait, waiters)| wait.stance != Stance::Posted && waiters.ranks.overlaps(ranks));
    waits.map(|(_, waiters)| waiters.longest).max().unwrap_or_default().as_secs_f64()
}

fn locate(view: &JobView, cohort: &mut Cohort) {
    for rank in cohort.ranks.iter() {
        if let Some((host, vitals)) = view.census.ranks.get(&rank) {
            cohort.workers.push(Worker { rank, host: host.clone(), pid: vitals.pid });
        }
    }
    let unheard = &cohort.ranks - &view.covered;
    let lost = view.lost.iter().filter(|(_, ranks)| ranks.overlaps(&unheard));
    let hosts = cohort.workers.iter().map(|worker| &worker.host);
    let hosts: BTreeSet<_> = hosts.chain(lost.map(|(loss, _)| &loss.host)).collect();
    cohort.hosts = hosts.into_iter().cloned().collect();
}
