//! Ranks that disagree on one call.

use std::collections::BTreeSet;

use crate::call::{Route, Signature, Spot, UNNUMBERED};
use crate::cause::{Cause, Claim};
use crate::picture::{History, Picture, Trait};
use crate::ranks::{Cohorts, RankSet};

/// The places up to which two ranks' calls may differ. Their histories settle it.
pub fn suspects(picture: &Picture) -> Vec<Spot> {
    let comparable = |spot: &Spot| {
        spot.seq != UNNUMBERED && picture.lanes.get(&spot.lane).is_some_and(|lane| !lane.opaque)
    };
    let in_digests = picture.lanes.iter().flat_map(|(&lane, drawn)| {
        let pairs = drawn.digests.iter().zip(drawn.digests.iter().skip(1));
        pairs.filter(|(a, b)| a.0 == b.0).map(move |(a, _)| Spot { lane, seq: a.0 })
    });
    let stalled = || picture.waits.keys().filter(|wait| wait.stalled);
    let in_waits = (stalled().zip(stalled().skip(1)))
        .filter(|(a, b)| a.spot == b.spot && a.signature.conflicts(b.signature))
        .map(|(a, _)| a.spot);
    // Digests from different places say nothing, and the job may end before the next tally.
    let last_check = picture.with(Trait::Ended) == picture.covered;
    let uneven = picture.lanes.iter().filter(|_| last_check).flat_map(|(&lane, drawn)| {
        drawn.issued.iter().rev().skip(1).map(move |(&seq, _)| Spot { lane, seq })
    });
    let all = picture.disputed.into_iter().chain(in_digests).chain(in_waits).chain(uneven);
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

/// Finds the first call that differs in the histories that lead up to `asked`.
pub fn find(picture: &Picture, asked: Spot) -> Option<Mismatch> {
    let histories = &picture.histories;
    let at =
        |seq| histories.iter().filter_map(move |(it, ranks)| Some((signature_at(it, seq)?, ranks)));
    let places =
        histories.iter().flat_map(|(it, _)| (it.first..=u64::MAX).take(it.signatures.len()));
    let places: BTreeSet<_> = places.collect();
    let differs = |&seq: &u64| at(seq).any(|(a, _)| at(seq).any(|(b, _)| a.conflicts(b)));

    let mut sides = Cohorts::default();
    let (seq, culprits) = match places.into_iter().find(differs) {
        Some(seq) => {
            at(seq).for_each(|(signature, ranks)| sides.add(Some(signature), ranks));
            (seq, sides.minority())
        }
        None => {
            let mut by_digest = Cohorts::default();
            for (history, ranks) in histories.iter() {
                history.digest.into_iter().for_each(|digest| by_digest.add(digest, ranks));
            }
            if by_digest.len() < 2 {
                return None;
            }
            sides.add(None, &by_digest.ranks());
            (asked.seq, by_digest.minority())
        }
    };
    let voters = match asked.lane.route {
        Route::All => picture.group(asked.lane)?.members.clone(),
        _ => RankSet::default(),
    };
    let all_voted = voters.is_subset(&sides.ranks());
    let cause = Cause::Mismatch { spot: Spot { seq, ..asked }, sides };
    Some(Mismatch { claim: Claim { culprits, cause }, all_voted })
}
