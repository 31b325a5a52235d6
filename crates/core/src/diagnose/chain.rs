//! Follows waits through groups to the ranks that wait for nobody.

use crate::call::Spot;
use crate::picture::{Picture, Stance, Trait, Wait};
use crate::ranks::{Cohorts, RankSet};

use super::arrival::{missing, partners};

#[derive(Debug, Default)]
pub struct Chain {
    /// The ranks to blame. Empty where everyone has arrived and the call still does not end.
    pub late: RankSet,
    /// Ranks on the way that may take their time.
    pub excused: RankSet,
    /// The chain has no end.
    pub cycle: bool,
}

pub fn follow(picture: &Picture, start: &Wait) -> Chain {
    let excused = picture.with(Trait::Excused);
    let stopped = picture.with(Trait::Stopped);
    // A stopped rank holds up a call that it has already entered.
    let needed = |wait: &Wait| missing(picture, wait) | &(partners(picture, wait) & &stopped);
    let may_pass_blame = &picture.covered - &excused - &stopped;
    let mut onward: Vec<_> = (picture.waits.iter())
        .filter(|(wait, _)| wait.stalled && wait.stance == Stance::Running)
        .map(|(wait, waiters)| (wait, &waiters.ranks & &may_pass_blame))
        .collect();

    let mut reached = needed(start);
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
    let in_transfer = followed.iter().any(|(_, _, all_arrived)| *all_arrived);
    if chain.late.is_empty() && chain.excused.is_empty() && !in_transfer && !reached.is_empty() {
        chain.cycle = true;
        let mut by_call = Cohorts::<Spot>::default();
        let mut blocked = RankSet::default();
        for (wait, ranks, _) in &followed {
            by_call.add(wait.spot, &(ranks & &reached));
            if wait.blocked {
                blocked |= ranks;
            }
        }
        // A rank that only left a call open could go on, and does not.
        let free = &reached - &blocked;
        chain.late = if free.is_empty() || free == reached { by_call.minority() } else { free };
    }
    chain
}
