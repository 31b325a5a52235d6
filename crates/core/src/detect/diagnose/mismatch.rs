//! Ranks that disagree on one call.

use std::collections::BTreeSet;

use crate::protocol::view::{History, JobView, Trait};
use crate::types::call::{CallPosition, Channel, Route, Signature, UNNUMBERED, digest_gap};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::{Cohorts, RankSet};

fn is_on_gpu(view: &JobView, channel: Channel) -> bool {
    view.group(channel).is_some_and(|group| group.on_gpu)
}

/// The places up to which two ranks' calls may differ. Their histories settle it.
pub fn suspects(view: &JobView, in_fault: bool) -> Vec<CallPosition> {
    let comparable = |position: &CallPosition| {
        position.seq != UNNUMBERED
            && view.channels.get(&position.channel).is_some_and(|channel| !channel.opaque)
    };
    let stalled = || view.waits.keys().filter(|wait| wait.stalled);
    let leaving = view.with(Trait::Exiting) | &view.with(Trait::Ended);
    // A legal difference leaves a gap for good. While a channel moves, tallies look after those.
    let is_at_rest = |channel: Channel| {
        let has_lost_a_rank = match (channel.route, view.group(channel)) {
            (Route::Pair { from, to, .. }, _) => leaving.contains(from) || leaving.contains(to),
            (_, group) => group.is_some_and(|group| group.members.overlaps(&leaving)),
        };
        in_fault || has_lost_a_rank || stalled().any(|wait| wait.position.channel == channel)
    };
    let in_digests = view.channels.iter().flat_map(|(&channel, drawn)| {
        let pairs = drawn.digests.iter().zip(drawn.digests.iter().skip(1));
        let pairs = pairs.filter(|(a, b)| a.0 == b.0);
        let pairs =
            pairs.filter(move |(a, b)| digest_gap(a.1, b.1).is_none() || is_at_rest(channel));
        pairs.map(move |(a, _)| CallPosition { channel, seq: a.0 })
    });
    let in_waits = (stalled().zip(stalled().skip(1)))
        .filter(|(a, b)| a.position == b.position)
        .filter(|(a, b)| a.signature.conflicts(b.signature, is_on_gpu(view, a.position.channel)))
        .map(|(a, _)| a.position);
    // Digests from different places say nothing, and the job may end before the next tally.
    let last_check = view.with(Trait::Ended) == view.covered;
    let uneven = view.channels.iter().filter(|_| last_check).flat_map(|(&channel, drawn)| {
        drawn.issued.iter().rev().skip(1).map(move |(&seq, _)| CallPosition { channel, seq })
    });
    let all = view.doubts.iter().copied().chain(in_digests).chain(in_waits).chain(uneven);
    all.filter(comparable).collect()
}

pub struct Mismatch {
    pub claim: Claim,
    /// Every member has made the call, so the majority is final.
    pub all_voted: bool,
}

fn signature_at(history: &History, seq: u64) -> Option<Signature> {
    history.signatures.get(usize::try_from(seq.checked_sub(history.first)?).ok()?).copied()
}

/// The sides of the call at this place, if they conflict.
fn sides_at(view: &JobView, position: CallPosition) -> Option<Cohorts<Option<Signature>>> {
    let on_gpu = is_on_gpu(view, position.channel);
    let histories = view.histories.iter();
    let made = histories
        .filter_map(|(history, ranks)| Some((signature_at(history, position.seq)?, ranks)));
    let made: Vec<_> = made.collect();
    let any = |conflict: &dyn Fn(Signature, Signature) -> bool| {
        made.iter().any(|(ours, _)| made.iter().any(|(theirs, _)| conflict(*ours, *theirs)))
    };
    let in_data = any(&|ours, theirs| ours.data_conflicts(theirs, on_gpu));
    if !in_data && !any(&Signature::commits_conflict) {
        return None;
    }
    let mut sides = Cohorts::default();
    for (signature, ranks) in made {
        let side = match signature.commits {
            _ if in_data => Signature { commits: None, ..signature },
            None => continue,
            commits => Signature { commits, ..Signature::bare(signature.op) },
        };
        sides.add(Some(side), ranks);
    }
    Some(sides)
}

fn splits_at(view: &JobView, position: CallPosition) -> Option<Claim> {
    let members = &view.group(position.channel)?.members;
    let (ranks, sum) = view.splits.get(&position.seq)?;
    if *ranks != members.len() || sum.is_zero() {
        return None;
    }
    let ends = sum.ends(members);
    let known: RankSet = ends.into_iter().flatten().collect();
    let culprits = if known.is_empty() { members.clone() } else { known };
    Some(Claim { culprits, cause: Cause::SplitsMismatch { position, ends } })
}

/// Finds the first call that differs in the histories that lead up to `asked`.
pub fn find(view: &JobView, asked: CallPosition) -> Option<Mismatch> {
    let voters = match asked.channel.route {
        Route::All => view.group(asked.channel)?.members.clone(),
        _ => RankSet::default(),
    };
    let found = |position, culprits, sides: Cohorts<_>| Mismatch {
        all_voted: voters.is_subset(&sides.ranks()),
        claim: Claim { culprits, cause: Cause::Mismatch { position, sides } },
    };
    let histories = &view.histories;
    let places = histories
        .iter()
        .flat_map(|(history, _)| (history.first..=u64::MAX).take(history.signatures.len()));
    let places: BTreeSet<_> = match histories.len() {
        0 | 1 => view.splits.keys().copied().collect(),
        _ => places.collect(),
    };
    for position in places.into_iter().map(|seq| CallPosition { seq, ..asked }) {
        if let Some(sides) = sides_at(view, position) {
            return Some(found(position, sides.minority(), sides));
        }
        if let Some(claim) = splits_at(view, position) {
            return Some(Mismatch { claim, all_voted: true });
        }
    }
    let digests = histories.iter().filter_map(|(history, ranks)| Some((history.digest?, ranks)));
    let mut by_digest = Cohorts::default();
    for (digest, ranks) in digests {
        let mut known = by_digest.iter().map(|(known, _)| *known);
        let alike = known.find(|known| digest_gap(*known, digest).is_some());
        drop(known);
        by_digest.add(alike.unwrap_or(digest), ranks);
    }
    let mut sides = Cohorts::default();
    sides.add(None, &by_digest.ranks());
    (by_digest.len() > 1).then(|| found(asked, by_digest.minority(), sides))
}

/// Finds the first call of `new_group` in which a listed member passed another list, or two groups
/// of several ranks got one name.
pub fn in_new_group(view: &JobView) -> Option<Mismatch> {
    let formations = &view.formations;
    formations.groups.chunk_by(|one, other| one.0 == other.0).find_map(|namesakes| {
        let name = namesakes[0].0;
        let passed = formations.known.matching(|(first, last)| (first..=last).contains(&&name));
        let listed: RankSet = namesakes.iter().map(|(_, listed, _)| listed).collect();
        let callers: RankSet = namesakes.iter().map(|(_, _, callers)| callers).collect();
        let dissenters = (&listed & &passed) - &callers;
        if namesakes.len() == 1 && dissenters.is_empty() {
            return None;
        }
        let lists =
            namesakes.iter().map(|(_, listed, callers)| (Some(listed.clone()), callers.clone()));
        let mut sides: Vec<_> = lists.chain([(None, dissenters)]).collect();
        sides.retain(|(_, ranks)| !ranks.is_empty());
        sides.sort_by_key(|(_, ranks)| ranks.first());
        let mut votes = Cohorts::default();
        sides.iter().enumerate().for_each(|(side, (_, ranks))| votes.add(side, ranks));
        let claim =
            Claim { culprits: votes.minority(), cause: Cause::GroupMismatch { name, sides } };
        Some(Mismatch { claim, all_voted: listed.is_subset(&votes.ranks()) })
    })
}
