//! Proves that some ranks wait in a cycle that nothing can break.
//!
//! It starts from every stalled call and strikes out those that could still be met, until none
//! can be struck out. What is left waits only on itself.

use std::collections::BTreeMap;

use crate::protocol::view::{JobView, Stance, Wait};
use crate::types::call::{CallPosition, Op, Route};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::{Cohorts, RankSet};

use super::arrival::{
    absent, departed, finished, held_up, is_numbered, is_on_gpu, missing, partners,
};

/// The calls that can never end, with the ranks that wait in them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cycle(BTreeMap<Wait, RankSet>);

impl Cycle {
    fn ranks_in(&self, position: CallPosition) -> RankSet {
        self.0
            .iter()
            .filter(|(wait, _)| wait.position == position)
            .map(|(_, ranks)| ranks)
            .collect()
    }

    /// The ranks of `waiters` whose queued call is behind one that never ends.
    fn stuck_behind(&self, wait: &Wait, waiters: &RankSet) -> RankSet {
        match wait.stance {
            Stance::Queued { behind: Some(position) } => self.ranks_in(position) & waiters,
            _ => RankSet::default(),
        }
    }

    /// The ranks with a thread that never returns.
    fn blocked(&self, view: &JobView) -> RankSet {
        let mut blocked = RankSet::default();
        for (wait, waiters) in view.waits.iter().filter(|(wait, _)| wait.blocked) {
            blocked |= &self.stuck_behind(wait, &waiters.ranks);
            if let Some(ranks) = self.0.get(wait) {
                blocked |= ranks;
            }
        }
        blocked
    }

    /// The partners that never start the matching call, given those that never make a new one.
    fn never_coming(&self, view: &JobView, wait: &Wait, silent: &RankSet) -> RankSet {
        let mut never = absent(view, wait) & &(departed(view, wait) | silent);
        for (other, waiters) in held_up(view, wait) {
            never |= &self.stuck_behind(other, &waiters.ranks);
            // NCCL runs a group's calls one at a time.
            if let Some(ranks) = self.0.get(other).filter(|_| is_on_gpu(view, wait)) {
                never |= ranks;
            }
        }
        never
    }

    /// Leaves out the ranks that only wait for the cycle.
    fn trim(&mut self, view: &JobView) {
        loop {
            let mut needed = RankSet::default();
            self.0.keys().for_each(|wait| needed |= &missing(view, wait));
            let before = self.clone();
            self.0.values_mut().for_each(|ranks| *ranks = &*ranks & &needed);
            self.0.retain(|_, ranks| !ranks.is_empty());
            if *self == before {
                return;
            }
        }
    }

    /// Whether a call in the cycle has partners that are not part of it.
    pub fn awaits_others(&self, view: &JobView) -> bool {
        let in_cycle: RankSet = self.0.values().collect();
        self.0.keys().any(|wait| !partners(view, wait).is_subset(&in_cycle))
    }

    pub fn claim(&self, view: &JobView) -> Claim {
        let mut by_call = Cohorts::default();
        let mut steps = Vec::new();
        let in_cycle: RankSet = self.0.values().collect();
        self.0
            .iter()
            .for_each(|(wait, ranks)| by_call.add((wait.position, wait.signature.op), ranks));
        for (&(position, op), ranks) in by_call.iter() {
            let wait =
                self.0.keys().find(|wait| (wait.position, wait.signature.op) == (position, op));
            let awaited = |wait| missing(view, wait) & &(departed(view, wait) | &in_cycle);
            let awaited = wait.map(awaited).unwrap_or_default();
            steps.push((view.describe(position, op), ranks.clone(), awaited));
        }
        steps.sort_by_key(|(_, ranks, _)| ranks.first());
        Claim { culprits: by_call.minority(), cause: Cause::Deadlock(steps) }
    }
}

/// Of `waiters`, those that cannot finish without the ranks in `never`.
fn doomed(view: &JobView, wait: &Wait, waiters: &RankSet, never: &RankSet) -> RankSet {
    let partners = partners(view, wait);
    let root = wait.signature.root.map(RankSet::one).unwrap_or_default();
    let all_if = |condition: bool| if condition { waiters.clone() } else { RankSet::default() };
    // A rank of a rooted call may be served by some members and not need the others. It is
    // stuck for certain only if no member is left with which it could be exchanging data.
    let last_one = || (&partners - never - &finished(view, wait)).len() == 1;
    let others_started = || missing(view, wait).is_subset(never);
    let on_gpu = is_on_gpu(view, wait);
    match (wait.position.channel.route, wait.signature.op) {
        _ if never.is_empty() => RankSet::default(),
        (Route::AnySource { .. }, _) => all_if(partners.is_subset(never)),
        // NCCL connects the members in their first call.
        _ if wait.position.seq == 1 && on_gpu => waiters.clone(),
        _ if root.overlaps(never) => waiters.clone(),
        // These pass through every member in turn, and what fits the buffers does not stall.
        (_, Op::Reduce) if others_started() => waiters.clone(),
        (_, Op::Broadcast) if on_gpu && others_started() => waiters.clone(),
        (_, Op::Broadcast | Op::Scatter) => all_if(last_one()),
        (_, Op::Reduce | Op::Gather) if !last_one() => waiters & &root,
        _ => waiters.clone(),
    }
}

/// Finds a cycle, given the ranks in which a blocked thread is the only one that makes calls.
pub fn find(view: &JobView, alone: &RankSet) -> Option<Cycle> {
    let provable = |wait: &Wait| {
        let known = wait.position.channel.route != Route::All || is_numbered(view, wait);
        // Gloo buffers nothing, so a call that is still in its queue needs its partners too.
        let queued = matches!(wait.stance, Stance::Queued { .. }) && !is_on_gpu(view, wait);
        let awaits_partners = wait.stance == Stance::Running || (queued && wait.blocked);
        wait.stalled && awaits_partners && known && !wait.signature.op.forms_a_group()
    };
    let stalled = view.waits.iter().filter(|(wait, _)| provable(wait));
    let mut cycle = Cycle(stalled.map(|(wait, waiters)| (*wait, waiters.ranks.clone())).collect());
    loop {
        let silent = cycle.blocked(view) & alone;
        let remaining = cycle.0.iter().filter_map(|(wait, waiters)| {
            let never = cycle.never_coming(view, wait, &silent);
            let doomed = doomed(view, wait, waiters, &never);
            (!doomed.is_empty()).then_some((*wait, doomed))
        });
        let remaining = Cycle(remaining.collect());
        if remaining == cycle {
            break;
        }
        cycle = remaining;
    }
    cycle.trim(view);
    (!cycle.0.is_empty()).then_some(cycle)
}
