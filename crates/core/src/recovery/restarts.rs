//! Whether a failed job starts again, and which neighbours have done so already.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::protocol::peer_message::Message;
use crate::protocol::replay::{RestartPlan, Skip};
use crate::protocol::restart::Edit;
use crate::protocol::view::{JobView, Trait};
use crate::recovery::replays::Replays;
use crate::types::cause::{Cause, Claim};
use crate::types::commit::Count;
use crate::types::config::JobConfig;
use crate::types::ranks::Rank;
use crate::types::stack::Stack;
use crate::types::timers;

/// A job is not started again once the same fault has come this many times.
pub const MOST_OCCURRENCES: u32 = 3;

/// What counts against the limit is in [`JobConfig::restarts_used`], which this keeps up to date.
#[derive(Default)]
pub struct Restarts {
    round: u32,
    /// Neighbours whose messages are still about the round before.
    behind: BTreeSet<Rank>,
    pub replays: Replays,
    /// The latest that `rankwatch restart` has brought.
    pub edit: Option<Edit>,
    /// The latest one has let the standbys take over.
    pub takes_standbys: bool,
    skips: Vec<Skip>,
    /// The last restart was made to leave a step out, and so used none.
    is_skipping: bool,
    calm: Option<Calm>,
    incomplete_since: Option<Time>,
    spares_gpu_memory: bool,
    stalls: Vec<Stack>,
}

/// The time with no fault that has not earned a restart back yet.
struct Calm {
    since: Time,
    /// How many had counted at the last look.
    commits: u64,
}

impl Restarts {
    /// How many there have been.
    pub fn round(&self) -> u32 {
        self.round
    }

    pub fn are_left(&self, config: &JobConfig) -> bool {
        config.restarts_used < config.restarts && config.policy.intervenes()
    }

    pub fn skips(&self) -> &[Skip] {
        &self.skips
    }

    /// The hour that earns a restart back begins anew. `commits` have counted so far.
    pub fn note_fault(&mut self, now: Time, commits: u64) {
        self.calm = Some(Calm { since: now, commits });
    }

    /// Only a commit ends an hour, so one without any earns nothing.
    pub fn give_back_if_due(&mut self, now: Time, commits: u64, config: &mut JobConfig) {
        let calm = self.calm.get_or_insert(Calm { since: now, commits });
        if std::mem::replace(&mut calm.commits, commits) == commits {
            return;
        }
        let hours = now.saturating_sub(calm.since).div_duration_f64(timers::RESTART_EARNED) as u32;
        if hours > 0 {
            calm.since += timers::RESTART_EARNED * hours;
            config.restarts_used = config.restarts_used.saturating_sub(1);
        }
    }

    /// Whether one restart was made to give the script all of the GPU's memory.
    pub fn spares_gpu_memory(&self) -> bool {
        self.spares_gpu_memory
    }

    pub fn set_spares_gpu_memory(&mut self, spares: bool) {
        self.spares_gpu_memory = spares;
    }

    /// The lines of the stalls so far.
    pub fn stalls(&self) -> &[Stack] {
        &self.stalls
    }

    /// Notes that a query has missed some keepers. Returns for how long that has been so.
    pub fn note_missing_keepers(&mut self, now: Time) -> Duration {
        now.saturating_sub(*self.incomplete_since.get_or_insert(now))
    }

    pub fn note_all_keepers(&mut self) {
        self.incomplete_since = None;
    }

    /// Allows a restart for the open fault, or says why there is none.
    pub fn allow(
        &mut self,
        claim: &Claim,
        view: &JobView,
        config: &mut JobConfig,
    ) -> Result<(), String> {
        let finding = self.replays.finding();
        if let Some(skip) = finding.and_then(|finding| finding.skip.clone()) {
            self.skips.push(skip);
            return Ok(());
        }
        if !self.are_left(config) {
            return Err(format!("No restart is left of the {} allowed.", config.restarts));
        }
        if !view.with(Trait::Unfixable).is_empty() {
            return Err("The job is not restarted: this error would come back.".to_owned());
        }
        if let Some(finding) = finding.filter(|finding| finding.times >= MOST_OCCURRENCES) {
            let same = |what| {
                let calls = finding.occurrence.progress.calls;
                format!("the same {what} came after the same number of collectives ({calls})")
            };
            let what = match claim.cause {
                Cause::NonFinite { .. } => "the step after the same commit was not finite".into(),
                Cause::Diverged(_) => "the same ranks diverged after the same commit".into(),
                Cause::Exception(_) => same("exception"),
                _ => same("fault"),
            };
            return Err(format!("The job is not restarted again: {what} {} times.", finding.times));
        }
        if let Cause::Stall { place, .. } = &claim.cause {
            self.stalls.push(place.clone());
        }
        config.restarts_used += 1;
        Ok(())
    }

    /// Takes over what the leader has allowed.
    pub fn adopt(&mut self, plan: RestartPlan, config: &mut JobConfig) {
        (self.skips, config.restarts_used) = (plan.skips, plan.restarts_used);
        (self.edit, self.takes_standbys) = (plan.edit, plan.takes_standbys);
    }

    pub fn begin_round(&mut self, neighbours: impl Iterator<Item = Rank>) {
        self.round += 1;
        self.behind = neighbours.collect();
        self.is_skipping = self.replays.finding().is_some_and(|finding| finding.skip.is_some());
        self.replays.begin();
    }

    /// Reads "restart 1 of 3".
    pub fn describe(&self, config: &JobConfig) -> String {
        match self.is_skipping {
            true => format!("skip {} of {}", self.skips.len(), config.max_skips),
            false => format!("restart {} of {}", config.restarts_used, config.restarts),
        }
    }

    pub fn news(&self, good: Vec<Count>, config: &JobConfig) -> Option<Message> {
        let (round, spares_gpu_memory) = (self.round, self.spares_gpu_memory);
        let plan = RestartPlan {
            restarts_used: config.restarts_used,
            edit: self.edit,
            takes_standbys: self.takes_standbys,
            skips: self.skips.clone(),
        };
        (round > 0).then_some(Message::Restart { round, good, spares_gpu_memory, plan })
    }

    /// Holds a new link's messages back until it has named its round.
    pub fn note_new_link(&mut self, rank: Rank) {
        if self.round > 0 {
            self.behind.insert(rank);
        }
    }

    pub fn note_round_of(&mut self, rank: Rank, round: u32) {
        if round == self.round {
            self.behind.remove(&rank);
        }
    }

    pub fn is_from_an_earlier_round(&self, from: Rank, message: &Message) -> bool {
        self.behind.contains(&from) && !message.outlasts_a_restart()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_hour_with_a_commit_and_no_fault_gives_one_restart_back() {
        let mut config = JobConfig { restarts: 9, restarts_used: 4, ..JobConfig::default() };
        let mut restarts = Restarts::default();
        let at = |minutes: u64| Time::from_secs(minutes * 60);
        restarts.note_fault(at(50), 0);
        let looks =
            [(100, 1), (115, 1), (130, 2), (169, 3), (170, 4), (900, 5), (990, 6), (2000, 7)];
        let used = looks.map(|(minutes, commits)| {
            restarts.give_back_if_due(at(minutes), commits, &mut config);
            config.restarts_used
        });
        assert_eq!(used, [4, 4, 3, 3, 2, 1, 0, 0]);
    }

    #[test]
    fn a_neighbour_is_not_heard_until_it_has_restarted_too() {
        let (mut restarts, ask) = (Restarts::default(), Message::Ask { after: 0 });
        restarts.begin_round([1].into_iter());
        restarts.note_round_of(1, 0);
        assert!(restarts.is_from_an_earlier_round(1, &ask));
        assert!(!restarts.is_from_an_earlier_round(1, &Message::Heartbeat));
        restarts.note_round_of(1, 1);
        assert!(!restarts.is_from_an_earlier_round(1, &ask));
    }
}
