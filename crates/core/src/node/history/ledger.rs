//! Puts each second of a job down to one cause.

use serde::{Deserialize, Serialize};

/// A keeper wakes many times a second, so after this long it was suspended with its job.
const SUSPENDED: f64 = 10.0;

/// Seconds by cause, which add up to the job's age. All but `uncommitted` only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spent {
    pub goodput: f64,
    pub start: f64,
    pub detection: f64,
    pub restart: f64,
    pub redone: f64,
    pub commit: f64,
    pub between_jobs: f64,
    /// Since the last commit. What happens next decides whether it was of use.
    pub uncommitted: f64,
}

impl Spent {
    pub fn badput(&self) -> [(&'static str, f64); 6] {
        [
            ("start", self.start),
            ("detection", self.detection),
            ("restart", self.restart),
            ("redone", self.redone),
            ("commit", self.commit),
            ("between_jobs", self.between_jobs),
        ]
    }

    pub fn total(&self) -> f64 {
        self.goodput + self.uncommitted + self.badput().iter().map(|(_, time)| time).sum::<f64>()
    }

    /// Decides on the time since the last commit.
    pub fn settle(&mut self, was_of_use: bool) {
        let cause = if was_of_use { &mut self.goodput } else { &mut self.redone };
        *cause += std::mem::take(&mut self.uncommitted);
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Starting,
    Training,
    /// By a verdict, and the workers are still the same.
    Halted,
    Restarting,
}

#[derive(Default)]
pub(in crate::node) struct Ledger {
    spent: Spent,
    stage: Stage,
    has_restarted: bool,
    read_at: Option<f64>,
    /// How long the script has been in `commit()` since the last commit counted.
    held_up: f64,
}

impl Ledger {
    pub fn spent(&self) -> Spent {
        self.spent
    }

    /// `is_over` says that the script is done, and the job is saving its last commit and leaving.
    pub fn advance(&mut self, unix_time: f64, is_over: bool) {
        let passed = (unix_time - self.read_at.replace(unix_time).unwrap_or(unix_time)).max(0.0);
        let cause = match self.stage {
            _ if passed >= SUSPENDED => &mut self.spent.between_jobs,
            Stage::Starting => &mut self.spent.start,
            Stage::Halted | Stage::Restarting => &mut self.spent.restart,
            Stage::Training if is_over => &mut self.spent.commit,
            Stage::Training => &mut self.spent.uncommitted,
        };
        *cause += passed;
    }

    /// A script that makes no `State` trains from its first collective on.
    pub fn note_collective(&mut self) {
        if matches!(self.stage, Stage::Starting | Stage::Restarting) {
            self.stage = Stage::Training;
        }
    }

    /// The script has its `State`, so all before was only preparation.
    pub fn resume(&mut self) {
        let cause =
            if self.has_restarted { &mut self.spent.restart } else { &mut self.spent.start };
        *cause += std::mem::take(&mut self.spent.uncommitted);
        if self.stage != Stage::Halted {
            self.stage = Stage::Training;
        }
    }

    pub fn hold_up(&mut self, seconds: f64) {
        self.held_up += seconds;
    }

    pub fn commit(&mut self) {
        let cost = self.take_uncommitted(self.held_up);
        // A commit can count before the script is back from it.
        self.held_up -= cost;
        self.spent.commit += cost;
        self.spent.settle(true);
    }

    /// A fault has gone on for this long before its verdict.
    pub fn detect(&mut self, seconds: f64) {
        self.spent.detection += self.take_uncommitted(seconds);
    }

    pub fn halt(&mut self) {
        self.stage = Stage::Halted;
    }

    /// The same workers go on, if they were halted.
    pub fn recover(&mut self) {
        if self.stage == Stage::Halted {
            self.stage = Stage::Training;
        }
    }

    /// The workers have ended, and any others begin anew.
    pub fn end_attempt(&mut self, was_of_use: bool) {
        self.spent.settle(was_of_use);
        (self.stage, self.has_restarted, self.held_up) = (Stage::Restarting, true, 0.0);
    }

    fn take_uncommitted(&mut self, most: f64) -> f64 {
        let taken = most.min(self.spent.uncommitted);
        self.spent.uncommitted -= taken;
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_second_of_a_job_with_a_restart_has_one_cause() {
        let (mut ledger, mut now) = (Ledger::default(), 100.0);
        let mut after = |seconds: f64, happens: fn(&mut Ledger)| {
            now += seconds;
            ledger.advance(now, false);
            happens(&mut ledger);
        };
        after(0.0, |_| {});
        after(3.0, Ledger::note_collective);
        after(2.0, Ledger::resume);
        after(4.0, |ledger| ledger.hold_up(0.5));
        after(0.0, Ledger::commit);
        after(600.0, |_| {});
        after(9.0, |ledger| ledger.detect(8.0));
        after(0.0, Ledger::halt);
        after(1.0, Ledger::note_collective);
        after(1.0, |ledger| ledger.end_attempt(false));
        after(1.0, Ledger::note_collective);
        after(1.0, Ledger::resume);
        after(-50.0, |_| {});
        after(2.0, |ledger| ledger.end_attempt(true));
        let expected = Spent {
            goodput: 5.5,
            start: 5.0,
            detection: 8.0,
            restart: 4.0,
            redone: 1.0,
            commit: 0.5,
            between_jobs: 600.0,
            uncommitted: 0.0,
        };
        assert_eq!(ledger.spent(), expected);
    }
}
