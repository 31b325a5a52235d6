//! `--timeout auto`: the leader learns for how long the job stands still, and acts past that.
//!
//! The job stands still while each rank either waits in a call or does nothing at all. A rank that
//! works may be slow on purpose, so it is left to its group's own timeout.

use std::time::Duration;

use crate::detect::case::Case;
use crate::detect::diagnose::{chain, in_flight, left, stall};
use crate::detect::judge::{Conclusion, LOOK};
use crate::protocol::view::{JobView, Trait};
use crate::types::cause::{Cause, Claim};
use crate::types::idle::Standstill;
use crate::types::ranks::RankSet;
use crate::types::timers;

/// The limit is this many times the longest standstill that the job has come out of.
const MARGIN: u32 = 2;

/// Lasts for the job.
#[derive(Default)]
pub struct AutoTimeout {
    /// As of the last look. Only stacks tell a standstill from a slow checkpoint.
    current: Standstill,
    longest: Duration,
    /// A start has waits of its own, which must not lengthen the limit for every step.
    longest_at_start: Duration,
    has_seen_a_start: bool,
    /// The count of commits at the last fault that was raised here, and the limit then.
    raised: Option<(u64, Duration)>,
}

impl AutoTimeout {
    /// Adds to what the judge has made of a query. `commits` have counted so far.
    pub fn review(&mut self, case: &Case, commits: u64, conclusion: &mut Conclusion) {
        let view = case.view;
        let is_whole = view.covered.len() == u64::from(case.world_size);
        let Some(standstill) = view.standstill.filter(|_| is_whole) else { return };
        self.has_seen_a_start |= standstill.is_under_way;
        if case.fault.is_some() || conclusion.claim.is_some() {
            self.current = Standstill::default();
            return;
        }
        if standstill.lasted < self.current.lasted {
            self.learn();
        }
        let limit = self.limit(standstill.is_under_way, commits);
        let next_look = self.current.lasted + timers::STANDSTILL_LOOK_INTERVAL;
        if standstill.lasted < next_look.min(limit) {
            return;
        }
        let Some(claim) = find_stuck(view, standstill.lasted) else { return };
        if !case.question.look {
            conclusion.again.get_or_insert((Duration::ZERO, LOOK));
        } else if standstill.lasted < limit {
            self.current = standstill;
        } else {
            (self.current, self.raised) = (Standstill::default(), Some((commits, limit)));
            conclusion.claim = Some(in_flight::first_cause(view, claim));
        }
    }

    fn learn(&mut self) {
        let Standstill { lasted, is_under_way } = std::mem::take(&mut self.current);
        let longest = if is_under_way { &mut self.longest } else { &mut self.longest_at_start };
        *longest = lasted.max(*longest);
    }

    fn limit(&self, is_under_way: bool, commits: u64) -> Duration {
        let known = match (is_under_way, self.has_seen_a_start) {
            (true, _) => self.longest,
            (false, true) => self.longest.max(self.longest_at_start),
            (false, false) => return Duration::MAX,
        };
        // A replay that stands still again may only have a long wait, so it gets more time.
        let before = self.raised.filter(|(at, _)| *at == commits).map(|(_, limit)| limit);
        known.max(before.unwrap_or_default()).saturating_mul(MARGIN).max(timers::MIN_AUTO_TIMEOUT)
    }
}

/// Who is stuck, if every wait leads to ranks that are idle outside any call.
fn find_stuck(view: &JobView, lasted: Duration) -> Option<Claim> {
    let stalled = || view.waits.iter().filter(|(wait, _)| wait.stalled);
    let Some((wait, waiters)) = stalled().max_by_key(|(_, waiters)| waiters.longest) else {
        stall::find(view)?;
        let (culprits, place) = stall::culprits(view);
        return Some(Claim { culprits, cause: Cause::Stall { idle: lasted, place } });
    };
    let blocked: RankSet =
        stalled().filter(|(wait, _)| wait.blocked).map(|(_, waiters)| &waiters.ranks).collect();
    let at_rest = view.with(Trait::Idle) - &blocked;
    let late_for = |wait| {
        Some(chain::follow(view, wait).late)
            .filter(|late| !late.is_empty() && late.is_subset(&at_rest))
    };
    if !stalled().all(|(wait, _)| late_for(wait).is_some()) {
        return None;
    }
    let late = late_for(wait)?;
    let cause = Cause::Timeout {
        call: view.describe(wait.position, wait.signature.op),
        waiting: left::waiting_in(view, wait),
        waited: waiters.longest,
        late: late.clone(),
    };
    Some(Claim { culprits: late - &view.with(Trait::Foreign), cause })
}
