//! How much time a job has left after SIGTERM.

use crate::Time;
use crate::types::config::JobConfig;
use crate::types::duration::spent;
use crate::types::timers;

#[derive(Default)]
pub struct Preemption {
    /// When SIGTERM came, to this keeper or to any worker.
    sigterm_at: Option<Time>,
    /// When the job was ordered to stop at a commit.
    begun_at: Option<Time>,
    has_reached_commit: bool,
}

impl Preemption {
    pub fn has_begun(&self) -> bool {
        self.begun_at.is_some()
    }

    pub fn expects_sigkill(&self, now: Time) -> bool {
        self.has_begun() || self.sigterm_at.is_some_and(|at| now < at + timers::SIGTERM_WINDOW)
    }

    /// Says whether that is news.
    pub fn note_sigterm(&mut self, now: Time) -> bool {
        let is_news = !self.expects_sigkill(now);
        if is_news {
            self.sigterm_at = Some(now);
        }
        is_news
    }

    pub fn begin(&mut self, now: Time) {
        self.begun_at = Some(now);
    }

    pub fn reach_commit(&mut self) {
        self.has_reached_commit = true;
    }

    /// Whether the worker has had its time to reach a commit, or to exit from there.
    pub fn is_overdue(&self, now: Time, config: &JobConfig) -> bool {
        let limit = if self.has_reached_commit { config.grace } else { config.time_to_save() };
        self.begun_at.is_some_and(|at| spent(limit, now.saturating_sub(at)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sigterm_that_stops_nothing_is_forgotten() {
        let mut preemption = Preemption::default();
        assert!(preemption.note_sigterm(Time::ZERO));
        assert!(!preemption.note_sigterm(timers::SIGTERM_WINDOW / 2));
        assert!(!preemption.expects_sigkill(timers::SIGTERM_WINDOW));
    }

    #[test]
    fn half_of_the_grace_is_for_reaching_a_commit() {
        let config = JobConfig { grace: Some(Time::from_secs(30)), ..JobConfig::default() };
        let mut preemption = Preemption::default();
        preemption.begin(Time::ZERO);
        assert!(preemption.is_overdue(Time::from_secs(20), &config));
        preemption.reach_commit();
        assert!(!preemption.is_overdue(Time::from_secs(20), &config));
        assert!(preemption.is_overdue(Time::from_secs(31), &config));
    }
}
