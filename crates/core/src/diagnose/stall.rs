//! Ranks that are all stuck, and none of them in a call.

use crate::idle::Idleness;
use crate::picture::{Picture, Stance, Trait};
use crate::ranks::RankSet;
use crate::stack::{Stack, leading};

pub fn stuck(picture: &Picture) -> RankSet {
    &picture.covered - &picture.with(Trait::Ended)
}

pub fn find(picture: &Picture) -> Option<Idleness> {
    let all_idle = stuck(picture).is_subset(&picture.with(Trait::Idle));
    let no_waits = picture.waits.keys().all(|wait| wait.stance == Stance::Posted);
    picture.idleness.filter(|_| all_idle && no_waits && picture.with(Trait::Exempt).is_empty())
}

/// The ranks to blame, and their lines. One that only waits for the others is not among them.
pub fn culprits(picture: &Picture) -> (RankSet, Stack) {
    let stuck = stuck(picture);
    let on_their_own = &stuck - &picture.with(Trait::Foreign);
    let culprits = if on_their_own.is_empty() { stuck } else { on_their_own };
    let scenes = picture.scenes.iter().filter(|(_, extras)| extras.ranks.overlaps(&culprits));
    let mut place: Stack = scenes.filter_map(|(scene, _)| leading(&scene.stack).cloned()).collect();
    place.sort();
    place.dedup();
    (culprits, place)
}
