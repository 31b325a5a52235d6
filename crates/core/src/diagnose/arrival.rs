//! Whom a wait is waiting for.

use crate::call::{Lane, Op, Route, Signature, Spot, UNNUMBERED};
use crate::picture::{Picture, Stance, Trait, Wait, Waiters};
use crate::ranks::{Rank, RankSet};

/// The waits in one lane, in the order of their places.
pub fn waits_in(picture: &Picture, lane: Lane) -> impl Iterator<Item = (&Wait, &Waiters)> {
    let lowest = Wait {
        spot: Spot { lane, seq: 0 },
        signature: Signature::bare(Op::AllReduce),
        stance: Stance::Posted,
        blocked: false,
        stalled: false,
    };
    picture.waits.range(lowest..).take_while(move |(wait, _)| wait.spot.lane == lane)
}

/// The ranks whose call a wait needs. For a receive from any source, one of them is enough.
pub fn partners(picture: &Picture, wait: &Wait) -> RankSet {
    let members = || picture.group(wait.spot.lane).map(|it| it.members.clone()).unwrap_or_default();
    match wait.spot.lane.route {
        Route::All => members(),
        Route::Pair { to, .. } if wait.signature.op == Op::Send => RankSet::one(to),
        Route::Pair { from, .. } => RankSet::one(from),
        Route::AnySource { to, .. } => members() - &RankSet::one(to),
    }
}

pub fn is_on_gpu(picture: &Picture, wait: &Wait) -> bool {
    picture.group(wait.spot.lane).is_some_and(|group| group.on_gpu)
}

/// The members that are through with a collective.
pub fn finished(picture: &Picture, wait: &Wait) -> RankSet {
    let Spot { lane, seq } = wait.spot;
    let open = waits_in(picture, lane).filter(|(other, _)| other.spot.seq <= seq);
    let open: RankSet = open.map(|(_, waiters)| &waiters.ranks).collect();
    let issued = picture.lanes.get(&lane).map(|it| it.issued.matching(|issued| *issued >= seq));
    issued.unwrap_or_default() - &open
}

/// The ranks that will make no further call in this wait's group.
pub fn departed(picture: &Picture, wait: &Wait) -> RankSet {
    let destroyed = picture.groups.get(&wait.spot.lane.group).map(|it| it.destroyed.ranks());
    picture.with(Trait::Ended) | &destroyed.unwrap_or_default()
}

/// The open sends or receives that would meet this one.
fn counterparts<'a>(picture: &'a Picture, wait: &Wait) -> Vec<(&'a Wait, &'a Waiters)> {
    let group = wait.spot.lane.group;
    let pair = |from: Rank, to, tag| Route::Pair { from, to, tag };
    let routes = match wait.spot.lane.route {
        Route::All => vec![],
        route @ Route::Pair { to, tag, .. } => vec![route, Route::AnySource { to, tag }],
        Route::AnySource { to, tag } => {
            partners(picture, wait).iter().map(|from| pair(from, to, tag)).collect()
        }
    };
    let nearby = routes.into_iter().flat_map(|route| waits_in(picture, Lane { group, route }));
    let meets = |other: &Wait| other.signature.op != wait.signature.op;
    nearby.filter(|(other, _)| meets(other) && other.stance != Stance::Failed).collect()
}

/// Whether places in this wait's lane mean the same on every rank.
pub fn is_numbered(picture: &Picture, wait: &Wait) -> bool {
    let opaque = picture.lanes.get(&wait.spot.lane).is_some_and(|lane| lane.opaque);
    wait.spot.seq != UNNUMBERED && !opaque
}

/// The partners that have not made the matching call.
pub fn absent(picture: &Picture, wait: &Wait) -> RankSet {
    let Spot { lane, seq } = wait.spot;
    let mut arrived = RankSet::default();
    if lane.route == Route::All && seq == UNNUMBERED {
        // Nothing is known of what a graph replay waits for.
        return arrived;
    }
    let counted = lane.route == Route::All || is_numbered(picture, wait);
    if counted && let Some(lane) = picture.lanes.get(&lane) {
        arrived = lane.issued.matching(|issued| *issued >= seq);
    }
    for (other, waiters) in counterparts(picture, wait) {
        // A posted call stays open after its transfer, so where there are counts, they decide.
        if !counted || other.spot.lane != lane {
            arrived |= &waiters.ranks;
        }
    }
    match lane.route {
        Route::AnySource { .. } if !arrived.is_empty() => RankSet::default(),
        _ => partners(picture, wait) - &arrived,
    }
}

/// The partners that seem to be there by a posted call, which an earlier one may have used up.
pub fn doubtful(picture: &Picture, wait: &Wait) -> RankSet {
    let by_count = |other: &Wait| other.spot.lane == wait.spot.lane && is_numbered(picture, wait);
    let mut others = counterparts(picture, wait);
    others.retain(|(other, _)| other.stance == Stance::Posted && !by_count(other));
    if others.is_empty() { RankSet::default() } else { partners(picture, wait) }
}

/// The partners that have made the matching call but not started it, with what they are in.
pub fn held_up<'a>(picture: &'a Picture, wait: &Wait) -> Vec<(&'a Wait, &'a Waiters)> {
    let queued = |other: &Wait| matches!(other.stance, Stance::Queued { .. });
    if wait.spot.lane.route != Route::All {
        let mut others = counterparts(picture, wait);
        others.retain(|(other, _)| queued(other));
        return others;
    }
    let earlier = waits_in(picture, wait.spot.lane).filter(|(other, _)| {
        other.spot.seq < wait.spot.seq || (other.spot.seq == wait.spot.seq && queued(other))
    });
    earlier.collect()
}

/// The partners that have not started the matching call, for either reason.
pub fn missing(picture: &Picture, wait: &Wait) -> RankSet {
    let held_up: RankSet = held_up(picture, wait).iter().map(|(_, it)| &it.ranks).collect();
    absent(picture, wait) | &held_up
}
