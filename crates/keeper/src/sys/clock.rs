//! A clock that stands still while this process is not running.

use std::time::{Duration, Instant, SystemTime};

use rankwatch_core::Time;

/// The keeper wakes far more often than this, so a longer gap means that it was stopped or starved.
const LONGEST_STEP: Duration = Duration::from_millis(250);

pub struct Clock {
    read_at: Instant,
    now: Time,
}

impl Clock {
    pub fn start() -> Self {
        Self { read_at: Instant::now(), now: Time::ZERO }
    }

    pub fn read(&mut self) -> Time {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.now += (self.read_at - before).min(LONGEST_STEP);
        self.now
    }
}

pub fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
