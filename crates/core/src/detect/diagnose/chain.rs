//! Follows waits through groups to the ranks that wait for nobody.

use crate::protocol::view::{JobView, Stance, Trait, Wait};
use crate::types::call::{CallPosition, GroupId, Route};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::{Cohorts, RankSet};

use super::arrival::{departed, doubtful, is_on_gpu, missing, partners};

#[derive(Debug, Default)]
pub struct Chain {
    /// The ranks to blame. Empty where everyone has arrived and the call still does not end.
    pub late: RankSet,
    /// Ranks on the way that may take their time.
    pub excused: RankSet,
    /// The chain has no end.
    pub cycle: bool,
}

pub fn follow(view: &JobView, start: &Wait) -> Chain {
    let excused = view.with(Trait::Excused);
    let stopped = view.with(Trait::Stopped);
    // A stopped rank holds up a call that it has already entered.
    let needed = |wait: &Wait| {
        let awaited = missing(view, wait) | &doubtful(view, wait);
        (awaited - &departed(view, wait)) | &(partners(view, wait) & &stopped)
    };
    let may_pass_blame = &view.covered - &excused - &stopped;
    let mut onward: Vec<_> = (view.waits.iter())
        .filter(|(wait, _)| wait.stalled && wait.stance == Stance::Running)
        .map(|(wait, waiters)| (wait, &waiters.ranks & &may_pass_blame))
        .collect();

    let mut reached = needed(start);
    if let (Stance::Queued { .. }, Some(own)) = (start.stance, view.waits.get(start)) {
        // A call that has not started waits for its own rank first.
        reached |= &own.ranks;
    }
    let mut followed = Vec::new();
    loop {
        let (next, rest): (Vec<_>, _) =
            onward.into_iter().partition(|(_, ranks)| ranks.overlaps(&reached));
        if next.is_empty() {
            break;
        }
        for (wait, ranks) in next {
            let needs = needed(wait);
            reached |= &needs;
            followed.push((wait, ranks, needs.is_empty()));
        }
        onward = rest;
    }

    let waiting: RankSet = followed.iter().map(|(_, ranks, _)| ranks).collect();
    let mut chain =
        Chain { late: &reached - &waiting - &excused, excused: &reached & &excused, cycle: false };
    if !chain.late.is_empty() || !chain.excused.is_empty() || reached.is_empty() {
        return chain;
    }

    // Every rank on the way has a call open. Some may be held up by something else as well.
    let reached_in = |test: &dyn Fn(&Wait) -> bool| {
        let waits = view.waits.iter().filter(|(wait, _)| wait.stalled && test(wait));
        waits.map(|(_, waiters)| &waiters.ranks).collect::<RankSet>() & &reached
    };
    let in_kernel =
        reached_in(&|wait| wait.stance == Stance::Queued { behind: None } && is_on_gpu(view, wait));
    let free = &reached - &reached_in(&|wait| wait.blocked);
    let in_transfer = followed.iter().any(|(_, _, all_arrived)| *all_arrived);
    if in_transfer {
        return chain;
    }
    if !in_kernel.is_empty() {
        chain.late = in_kernel;
    } else {
        chain.cycle = true;
        let mut by_call = Cohorts::<CallPosition>::default();
        followed
            .iter()
            .for_each(|(wait, ranks, _)| by_call.add(wait.position, &(ranks & &reached)));
        // A rank that only left a call open could go on, and does not.
        chain.late = if free.is_empty() || free == reached { by_call.minority() } else { free };
    }
    chain
}

/// The group of a call whose own timeout has run out, and who was late for it.
pub fn of_own_timeout(view: &JobView) -> Option<(GroupId, Claim)> {
    let (wait, waited, rank) = view.timed_out?;
    let (chain, waiting) = (follow(view, &wait), RankSet::one(rank));
    let mut late = (chain.late | &chain.excused) - &waiting;
    if late.is_empty() && wait.position.channel.route != Route::All {
        late = partners(view, &wait);
    }
    let (call, culprits) = (view.describe(wait.position, wait.signature.op), late.clone());
    let cause = Cause::Timeout { call, waiting, waited, late };
    Some((wait.position.channel.group, Claim { culprits, cause }))
}
