//! What `rankwatch status` shows of a running job.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::protocol::view::{JobView, Stance};
use crate::types::config::JobConfig;
use crate::types::ranks::RankSet;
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
    /// The headline of the open fault.
    pub fault: Option<String>,
    /// The ranks that the others wait for, step after step.
    pub late: RankSet,
    pub cohorts: Vec<Cohort>,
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

fn late(view: &JobView) -> RankSet {
    let (half, mut seen) = (view.wait_ratios.ranks().len() / 2, 0);
    let median = view.wait_ratios.iter().find(|(_, ranks)| {
        seen += ranks.len();
        seen > half
    });
    let median = median.map_or(0, |(percent, _)| *percent);
    view.wait_ratios.matching(|percent| percent.saturating_add(LATE_BY) <= median)
}

pub fn of(view: &JobView, config: &JobConfig, world_size: u32, fault: Option<String>) -> Status {
    let cohorts = view.activities.iter().map(|(activity, extras)| {
        let waits = view.waits.iter().filter(|(wait, waiters)| {
            wait.stance != Stance::Posted && waiters.ranks.overlaps(&extras.ranks)
        });
        Cohort {
            ranks: extras.ranks.clone(),
            doing: activity.doing.clone(),
            collective: extras.calls.last().map(|shown| shown.call.clone()),
            phase: extras.phase.clone(),
            wait: waits.map(|(_, waiters)| waiters.longest).max().unwrap_or_default().as_secs_f64(),
            stack: activity.stack.clone(),
        }
    });
    let mut cohorts: Vec<_> = cohorts.collect();
    let unseen = RankSet::all(world_size) - &view.covered;
    if !unseen.is_empty() {
        let doing = "not heard from".to_owned();
        cohorts.push(Cohort { ranks: unseen, doing, ..Cohort::default() });
    }
    cohorts.sort_by_key(|cohort| cohort.ranks.first());
    let (job, attempt) = (config.job.clone(), config.attempt);
    Status { job, attempt, world_size, fault, late: late(view), cohorts }
}
