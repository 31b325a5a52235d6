//! Finds the call at which the ranks part.

use std::cmp::Reverse;

use rankwatch_core::types::ranks::RankSet;

use crate::track::Track;

pub struct Divergence {
    /// The track whose open call is the point of divergence.
    pub reference: usize,
    /// The ranks of that track.
    pub ranks: RankSet,
    pub sentence: String,
}

/// A call that differs, or else the one in which others wait while the culprits' calls stop.
pub fn find(tracks: &[Track]) -> Option<Divergence> {
    let culprit = tracks.iter().find(|track| track.culprit);
    // Most of a large job waits for other waiters. Those next to the culprit share its calls.
    let is_near =
        |track: &Track| culprit.is_some_and(|culprit| culprit.shared_call(track).is_some());
    let waiting = tracks.iter().enumerate().filter(|(_, track)| track.open.is_some());
    let (reference, track) = waiting.min_by_key(|(_, track)| {
        (!track.differs(), track.culprit, !is_near(track), Reverse(track.ranks.len()))
    })?;
    let sentence = match track.differs() {
        true => disagreement(tracks),
        false => standstill(tracks, track, culprit)?,
    };
    Some(Divergence { reference, ranks: track.ranks.clone(), sentence })
}

fn disagreement(tracks: &[Track]) -> String {
    const NAMED: usize = 3;
    let mut sides: Vec<(&str, RankSet)> = Vec::new();
    let mut more = "";
    for track in tracks.iter().filter(|track| track.differs()) {
        let Some(call) = track.open_call() else { continue };
        let name = if call.signature.is_empty() { &call.call } else { &call.signature };
        let known = sides.iter().position(|(other, _)| other == name);
        match known {
            Some(side) => sides[side].1 |= &track.ranks,
            None if sides.len() < NAMED => sides.push((name, track.ranks.clone())),
            None => more = "; and more",
        }
    }
    let sides: Vec<_> =
        sides.iter().map(|(name, ranks)| format!("{ranks} called {name}")).collect();
    format!("{}{more}", sides.join("; "))
}

fn standstill(tracks: &[Track], reference: &Track, culprit: Option<&Track>) -> Option<String> {
    let call = reference.open_call()?;
    let is_in_it = |track: &Track| track.open_call().is_some_and(|open| open.call == call.call);
    let is_beside = |track: &&Track| track.culprit == reference.culprit && is_in_it(track);
    let ranks: RankSet = tracks.iter().filter(is_beside).map(|track| &track.ranks).collect();
    let verb = if call.state == "failed" { "failed" } else { ranks.verb("waits", "wait") };
    let wait = format!("{ranks} {verb} in {}", call.call);
    let other_side = || tracks.iter().find(|track| track.culprit && !is_in_it(track));
    let Some(culprit) = (if reference.culprit { other_side() } else { culprit }) else {
        return Some(wait);
    };
    let who = &culprit.ranks;
    Some(match (culprit.open_call(), culprit.calls.last()) {
        (Some(_), _) if is_in_it(culprit) => format!("{wait}, which {who} had issued too"),
        (Some(own), _) => format!("{wait}; {who} {} in {}", who.verb("is", "are"), own.call),
        (None, Some(last)) => format!("{wait}; {who} got as far as {}", last.call),
        (None, None) => format!("{wait}; no call of {who} is on record"),
    })
}

#[cfg(test)]
mod tests {
    use rankwatch_core::types::incident::Incident;

    use super::*;
    use crate::testing::{call, many_groups, minimal};
    use crate::track::tracks;

    fn sentence(incident: &Incident) -> Option<String> {
        find(&tracks(incident)).map(|divergence| divergence.sentence)
    }

    #[test]
    fn the_culprits_own_group_is_found_among_a_thousand() {
        assert_eq!(
            sentence(&many_groups()).unwrap(),
            "ranks 9000, 9002-9007 wait in all_reduce #41 of group 1125; \
             rank 9001 got as far as all_reduce #40 of group 1125"
        );
    }

    #[test]
    fn a_call_that_differs_wins_over_any_wait() {
        let mut incident = many_groups();
        incident.cohorts[0].calls.push(call("broadcast #41", "differs"));
        incident.cohorts[1].calls[1] = call("barrier #41", "differs");
        assert_eq!(
            sentence(&incident).unwrap(),
            "rank 9001 called broadcast(8 x float32); ranks 0-7 called barrier(8 x float32)"
        );
    }

    #[test]
    fn nothing_is_claimed_if_no_rank_waits() {
        let mut incident = minimal();
        assert!(sentence(&incident).unwrap().starts_with("ranks 0, 2 wait in all_reduce #41;"));
        incident.cohorts[0].doing = "running Python".to_owned();
        assert_eq!(sentence(&incident), None);
    }
}
