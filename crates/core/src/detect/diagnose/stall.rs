//! Ranks that are all stuck, and none of them in a call.

use crate::protocol::view::{JobView, Stance, Trait};
use crate::types::idle::Idleness;
use crate::types::ranks::RankSet;
use crate::types::stack::{Stack, leading};

pub fn stuck(view: &JobView) -> RankSet {
    &view.covered - &view.with(Trait::Ended)
}

pub fn find(view: &JobView) -> Option<Idleness> {
    let all_idle = stuck(view).is_subset(&view.with(Trait::Idle));
    let no_waits = view.waits.keys().all(|wait| wait.stance == Stance::Posted);
    view.idleness.filter(|_| all_idle && no_waits && view.with(Trait::Exempt).is_empty())
}

/// The ranks to blame, and their lines. One that only waits for the others is not among them.
pub fn culprits(view: &JobView) -> (RankSet, Stack) {
    let stuck = stuck(view);
    let on_their_own = &stuck - &view.with(Trait::Foreign);
    let culprits = if on_their_own.is_empty() { stuck } else { on_their_own };
    let activities = view.activities.iter().filter(|(_, extras)| extras.ranks.overlaps(&culprits));
    let mut place: Stack =
        activities.filter_map(|(activity, _)| leading(&activity.stack).cloned()).collect();
    place.sort();
    place.dedup();
    (culprits, place)
}
