//! Whom a wait is waiting for.

use crate::protocol::view::{JobView, Stance, Trait, Wait, Waiters};
use crate::types::call::{CallPosition, Channel, Op, Route, Signature, UNNUMBERED};
use crate::types::ranks::{Rank, RankSet};

/// The waits in one channel, in the order of their places.
pub fn waits_in(view: &JobView, channel: Channel) -> impl Iterator<Item = (&Wait, &Waiters)> {
    let lowest = Wait {
        position: CallPosition { channel, seq: 0 },
        signature: Signature::bare(Op::AllReduce),
        stance: Stance::Posted,
        blocked: false,
        stalled: false,
    };
    view.waits.range(lowest..).take_while(move |(wait, _)| wait.position.channel == channel)
}

/// The ranks whose call a wait needs. For a receive from any source, one of them is enough.
pub fn partners(view: &JobView, wait: &Wait) -> RankSet {
    let members =
        || view.group(wait.position.channel).map(|group| group.members.clone()).unwrap_or_default();
    match wait.position.channel.route {
        Route::All => members(),
        Route::Pair { to, .. } if wait.signature.op == Op::Send => RankSet::one(to),
        Route::Pair { from, .. } => RankSet::one(from),
        Route::AnySource { to, .. } => members() - &RankSet::one(to),
    }
}

pub fn is_on_gpu(view: &JobView, wait: &Wait) -> bool {
    view.group(wait.position.channel).is_some_and(|group| group.on_gpu)
}

/// The members that are through with a collective.
pub fn finished(view: &JobView, wait: &Wait) -> RankSet {
    let CallPosition { channel, seq } = wait.position;
    let open = waits_in(view, channel).filter(|(other, _)| other.position.seq <= seq);
    let open: RankSet = open.map(|(_, waiters)| &waiters.ranks).collect();
    let issued =
        view.channels.get(&channel).map(|known| known.issued.matching(|issued| *issued >= seq));
    issued.unwrap_or_default() - &open
}

/// The ranks that will make no further call in this wait's group.
pub fn departed(view: &JobView, wait: &Wait) -> RankSet {
    let destroyed =
        view.groups.get(&wait.position.channel.group).map(|known| known.destroyed.ranks());
    view.with(Trait::Ended) | &destroyed.unwrap_or_default()
}

/// The open sends or receives that would meet this one.
fn counterparts<'a>(view: &'a JobView, wait: &Wait) -> Vec<(&'a Wait, &'a Waiters)> {
    let group = wait.position.channel.group;
    let pair = |from: Rank, to, tag| Route::Pair { from, to, tag };
    let routes = match wait.position.channel.route {
        Route::All => vec![],
        route @ Route::Pair { to, tag, .. } => vec![route, Route::AnySource { to, tag }],
        Route::AnySource { to, tag } => {
            partners(view, wait).iter().map(|from| pair(from, to, tag)).collect()
        }
    };
    let nearby = routes.into_iter().flat_map(|route| waits_in(view, Channel { group, route }));
    let meets = |other: &Wait| other.signature.op != wait.signature.op;
    nearby.filter(|(other, _)| meets(other) && other.stance != Stance::Failed).collect()
}

/// Whether places in this wait's channel mean the same on every rank.
pub fn is_numbered(view: &JobView, wait: &Wait) -> bool {
    let opaque = view.channels.get(&wait.position.channel).is_some_and(|channel| channel.opaque);
    wait.position.seq != UNNUMBERED && !opaque
}

/// The partners that have not made the matching call.
pub fn absent(view: &JobView, wait: &Wait) -> RankSet {
    let CallPosition { channel, seq } = wait.position;
    let mut arrived = RankSet::default();
    if channel.route == Route::All && seq == UNNUMBERED {
        // Nothing is known of what a graph replay waits for.
        return arrived;
    }
    let counted = channel.route == Route::All || is_numbered(view, wait);
    if counted && let Some(channel) = view.channels.get(&channel) {
        arrived = channel.issued.matching(|issued| *issued >= seq);
    }
    for (other, waiters) in counterparts(view, wait) {
        // A posted call stays open after its transfer, so where there are counts, they decide.
        if !counted || other.position.channel != channel {
            arrived |= &waiters.ranks;
        }
    }
    match channel.route {
        Route::AnySource { .. } if !arrived.is_empty() => RankSet::default(),
        _ => partners(view, wait) - &arrived,
    }
}

/// The partners that seem to be there by a posted call, which an earlier one may have used up.
pub fn doubtful(view: &JobView, wait: &Wait) -> RankSet {
    let by_count =
        |other: &Wait| other.position.channel == wait.position.channel && is_numbered(view, wait);
    let mut others = counterparts(view, wait);
    others.retain(|(other, _)| other.stance == Stance::Posted && !by_count(other));
    if others.is_empty() { RankSet::default() } else { partners(view, wait) }
}

/// The partners that have made the matching call but not started it, with what they are in.
pub fn held_up<'a>(view: &'a JobView, wait: &Wait) -> Vec<(&'a Wait, &'a Waiters)> {
    let queued = |other: &Wait| matches!(other.stance, Stance::Queued { .. });
    if wait.position.channel.route != Route::All {
        let mut others = counterparts(view, wait);
        others.retain(|(other, _)| queued(other));
        return others;
    }
    let earlier = waits_in(view, wait.position.channel).filter(|(other, _)| {
        other.position.seq < wait.position.seq
            || (other.position.seq == wait.position.seq && queued(other))
    });
    earlier.collect()
}

/// The partners that have not started the matching call, for either reason.
pub fn missing(view: &JobView, wait: &Wait) -> RankSet {
    let held_up: RankSet = held_up(view, wait).iter().map(|(_, waiters)| &waiters.ranks).collect();
    absent(view, wait) | &held_up
}
