//! Whether a failed job starts again, and which neighbours have done so already.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::protocol::peer_message::Message;
use crate::protocol::view::{JobView, Trait};
use crate::types::cause::{Cause, Claim};
use crate::types::commit::Count;
use crate::types::config::JobConfig;
use crate::types::ranks::Rank;
use crate::types::stack::Stack;

/// A job that fails in the same way this many times in a row is not started again.
const MOST_REPEATS: u32 = 3;

/// A failure that the script itself brings about.
struct Failure {
    cause: Cause,
    /// How many calls the culprit had made.
    calls: u64,
    /// How many commits had counted.
    commits: u64,
    times_in_a_row: u32,
}

impl Failure {
    fn is_like(&self, other: &Self) -> bool {
        let same_text = match (&self.cause, &other.cause) {
            (Cause::Exception(ours), Cause::Exception(theirs)) => ours.text == theirs.text,
            _ => true,
        };
        same_text
            && self.cause.same_reason(&other.cause)
            && (self.calls, self.commits) == (other.calls, other.commits)
    }
}

#[derive(Default)]
pub struct Restarts {
    round: u32,
    /// Neighbours whose messages are still about the round before.
    behind: BTreeSet<Rank>,
    last_failure: Option<Failure>,
    incomplete_since: Option<Time>,
    spares_gpu_memory: bool,
    stalls: Vec<Stack>,
}

impl Restarts {
    /// How many there have been.
    pub fn round(&self) -> u32 {
        self.round
    }

    /// How many of them count against the limit.
    pub fn used(&self) -> u32 {
        self.round.saturating_sub(self.spares_gpu_memory.into())
    }

    pub fn are_left(&self, config: &JobConfig) -> bool {
        config.restarts_used + self.used() < config.restarts && config.policy.intervenes()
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

    /// Allows a restart for this failure, or says why there is none. `commits` have counted so far.
    pub fn allow(
        &mut self,
        claim: &Claim,
        view: &JobView,
        commits: u64,
        config: &JobConfig,
    ) -> Result<(), String> {
        if !self.are_left(config) {
            return Err(format!("No restart is left of the {} allowed.", config.restarts));
        }
        if !view.with(Trait::Unfixable).is_empty() {
            return Err("The job is not restarted: this error would come back.".to_owned());
        }
        match self.failure(claim, view, commits) {
            Some(Failure {
                cause: Cause::NonFinite { .. },
                times_in_a_row: MOST_REPEATS..,
                ..
            }) => Err(format!(
                "The job is not restarted again: the step after the same commit was not \
                 finite {MOST_REPEATS} times in a row."
            )),
            Some(Failure { calls, times_in_a_row: MOST_REPEATS.., .. }) => Err(format!(
                "The job is not restarted again: the same exception came after the same \
                 number of collectives ({calls}) {MOST_REPEATS} times in a row."
            )),
            failure => {
                self.last_failure = failure;
                if let Cause::Stall { place, .. } = &claim.cause {
                    self.stalls.push(place.clone());
                }
                Ok(())
            }
        }
    }

    fn failure(&self, claim: &Claim, view: &JobView, commits: u64) -> Option<Failure> {
        let calls = match (&claim.cause, claim.culprits.first()) {
            (Cause::Exception(_), Some(culprit)) => view.collectives_of(culprit),
            (Cause::NonFinite { .. }, _) => 0,
            _ => return None,
        };
        let mut failure = Failure { cause: claim.cause.clone(), calls, commits, times_in_a_row: 1 };
        let before = self.last_failure.as_ref().filter(|before| before.is_like(&failure));
        failure.times_in_a_row += before.map_or(0, |before| before.times_in_a_row);
        Some(failure)
    }

    pub fn begin_round(&mut self, neighbours: impl Iterator<Item = Rank>) {
        self.round += 1;
        self.behind = neighbours.collect();
    }

    pub fn news(&self, good: Option<Count>) -> Option<Message> {
        let (round, spares_gpu_memory) = (self.round, self.spares_gpu_memory);
        (round > 0).then_some(Message::Restart { round, good, spares_gpu_memory })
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
    use crate::types::ranks::RankSet;

    #[test]
    fn a_failure_that_repeats_ends_the_job_unless_a_commit_comes_between() {
        let config = JobConfig { restarts: 9, ..JobConfig::default() };
        let cause = Cause::NonFinite { what: "loss".to_owned(), sharded: false };
        let (claim, view) = (Claim { culprits: RankSet::default(), cause }, JobView::default());
        let mut restarts = Restarts::default();
        let allowed =
            [1, 1, 2, 2, 2].map(|commits| restarts.allow(&claim, &view, commits, &config).is_ok());
        assert_eq!(allowed, [true, true, true, true, false]);
    }

    #[test]
    fn the_restart_that_spares_gpu_memory_is_free() {
        let config = JobConfig { restarts: 1, ..JobConfig::default() };
        let mut restarts = Restarts::default();
        restarts.begin_round([].into_iter());
        assert!(!restarts.are_left(&config));
        restarts.set_spares_gpu_memory(true);
        assert!(restarts.are_left(&config));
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
