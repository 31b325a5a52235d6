//! How long a rank has done nothing at all, and how long all ranks may.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::types::duration::Limit;
use crate::types::stack::Stack;
use crate::types::timers;

/// A window is this part of the time without progress.
const WINDOWS: u32 = 16;

/// How far a worker has come. Its idle time starts afresh whenever any of this changes.
#[derive(Default, PartialEq, Eq)]
pub struct Milestones {
    pub latest_call: u64,
    /// Time spent waiting in a call is not idle time once that call has ended.
    pub oldest_open_call: Option<u64>,
    pub commits: u64,
    pub phase_entered_at: Option<Time>,
    pub exiting: bool,
}

/// Measures nothing while a worker makes progress.
#[derive(Default)]
pub struct IdleWatch {
    milestones: Milestones,
    progressed_at: Time,
    measured_at: Option<Time>,
    /// The first and the last moment of the idle windows that lead up to now.
    idle: Option<(Time, Time)>,
    /// When the worker was last seen at work that takes time and uses nothing.
    slow_work_at: Time,
}

impl IdleWatch {
    /// Whether the worker's activity is to be measured now.
    pub fn is_due(&mut self, now: Time, milestones: Milestones) -> bool {
        if milestones != self.milestones {
            *self = Self { milestones, progressed_at: now, ..Self::default() };
        }
        let window = (now.saturating_sub(self.progressed_at) / WINDOWS)
            .clamp(timers::MIN_USAGE_WINDOW, timers::MAX_USAGE_WINDOW);
        now >= self
            .measured_at
            .map_or(self.progressed_at + timers::MIN_USAGE_WINDOW / 2, |at| at + window)
    }

    pub fn note(&mut self, now: Time, busy: bool) {
        let start = self.measured_at.replace(now).filter(|_| !busy);
        self.idle = start.map(|start| (self.idle.map_or(start, |(first, _)| first), now));
    }

    pub fn note_work(&mut self) {
        self.idle = None;
    }

    pub fn note_slow_work(&mut self, now: Time) {
        self.slow_work_at = now;
    }

    pub fn idle_for(&self) -> Option<Duration> {
        self.idle.map(|(first, last)| last - first)
    }

    /// The idle time since any slow work.
    pub fn at_rest_for(&self) -> Duration {
        let Some((first, last)) = self.idle else { return Duration::ZERO };
        last.saturating_sub(first.max(self.slow_work_at))
    }

    pub fn progressed_at(&self) -> Time {
        self.progressed_at
    }
}

/// For how long one rank or many have only waited in a call, or done nothing at all.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Standstill {
    pub lasted: Duration,
    /// Some rank has begun to train, so the script's start is over.
    pub is_under_way: bool,
}

impl Standstill {
    pub fn merge(self, other: Self) -> Self {
        Self {
            lasted: self.lasted.min(other.lasted),
            is_under_way: self.is_under_way || other.is_under_way,
        }
    }
}

/// Of one rank or many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Idleness {
    pub shortest: Duration,
    /// How many times its timeout a phase has lasted, at most.
    pub overrun: u32,
}

impl Idleness {
    pub fn merge(self, other: Self) -> Self {
        Self {
            shortest: self.shortest.min(other.shortest),
            overrun: self.overrun.max(other.overrun),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct StallLimits {
    /// For ranks that are in no phase with a timeout.
    pub idle: Limit,
    /// The lines of earlier stalls. The wait there may only be long, so each doubles its limit.
    pub earlier: Vec<Stack>,
}

impl StallLimits {
    pub fn are_spent(&self, idleness: Idleness, place: &Stack) -> bool {
        let is_here = |earlier: &&Stack| earlier.iter().any(|line| place.contains(line));
        let factor = 1u32 << self.earlier.iter().filter(is_here).count().min(16);
        idleness.overrun >= factor
            || self.idle.is_some_and(|limit| idleness.shortest >= limit.saturating_mul(factor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::stack::Frame;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn only_whole_idle_windows_since_the_last_progress_count() {
        let mut watch = IdleWatch::default();
        let mut idle_at = |second, call, busy| {
            if watch
                .is_due(seconds(second), Milestones { latest_call: call, ..Milestones::default() })
            {
                watch.note(seconds(second), busy);
            }
            watch.idle_for().map(|time| time.as_secs())
        };
        let steps =
            [(1, false), (1, false), (1, false), (1, false), (1, true), (1, false), (2, false)];
        let found: Vec<_> =
            (1..).zip(steps).map(|(at, (call, busy))| idle_at(at, call, busy)).collect();
        assert_eq!(found, [None, None, Some(1), Some(2), None, Some(1), None]);
    }

    #[test]
    fn a_stall_that_comes_back_at_its_line_gets_twice_the_time() {
        let [here, there] = [7, 9].map(|line| vec![Frame::new("train.py", line, "main")]);
        let limits = StallLimits { idle: Some(seconds(10)), earlier: vec![here.clone(); 2] };
        let idle = |count, overrun| Idleness { shortest: seconds(count), overrun };
        assert!(limits.are_spent(idle(10, 0), &there) && limits.are_spent(idle(1, 1), &there));
        assert!(!limits.are_spent(idle(39, 3), &here));
        assert!(limits.are_spent(idle(40, 0), &here) && limits.are_spent(idle(1, 4), &here));
    }
}
