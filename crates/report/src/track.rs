//! The last calls of a set of ranks: one row of the chart.

use std::cmp::Reverse;
use std::collections::HashMap;

use rankwatch_core::types::incident::{Cohort, Incident, ShownCall};
use rankwatch_core::types::ranks::RankSet;

use crate::pattern::{blend, shape};

pub struct Track {
    pub ranks: RankSet,
    pub culprit: bool,
    /// Oldest first.
    pub calls: Vec<ShownCall>,
    /// The index of the call that holds these ranks up.
    pub open: Option<usize>,
}

impl Track {
    fn new(cohort: &Cohort, culprits: &RankSet) -> Self {
        let awaited = cohort.doing.strip_prefix("waiting in ");
        let mut calls = cohort.calls.clone();
        // A file need not list calls, and then the words are all there is to draw.
        if let (Some(call), true) = (awaited, calls.is_empty()) {
            let (call, state) = (call.to_owned(), "running".to_owned());
            calls.push(ShownCall { call, signature: String::new(), state });
        }
        let with = |state| calls.iter().position(|call| call.state == state);
        let named =
            calls.iter().rposition(|call| call.state != "done" && awaited == Some(&call.call));
        let open = with("differs").or(with("failed")).or(named);
        let open = open.or(with("running")).or(with("queued"));
        Self { ranks: cohort.ranks.clone(), culprit: cohort.ranks.overlaps(culprits), calls, open }
    }

    pub fn open_call(&self) -> Option<&ShownCall> {
        self.calls.get(self.open?)
    }

    pub fn differs(&self) -> bool {
        self.open_call().is_some_and(|call| call.state == "differs")
    }

    /// The latest call that both have made, as its index here and there. Only a number makes a
    /// call's name unique.
    pub fn shared_call(&self, other: &Self) -> Option<(usize, usize)> {
        let numbered = self.calls.iter().enumerate().filter(|(_, call)| call.call.contains('#'));
        numbered.rev().find_map(|(here, ours)| {
            Some((here, other.calls.iter().rposition(|theirs| theirs.call == ours.call)?))
        })
    }
}

/// One track for each distinct history, culprits first and then the largest.
pub fn tracks(incident: &Incident) -> Vec<Track> {
    // A culprit belongs in the picture even if no cohort lists it.
    let listed: RankSet = incident.cohorts.iter().map(|cohort| &cohort.ranks).collect();
    let unlisted = Cohort { ranks: &incident.culprits - &listed, ..Cohort::default() };
    let cohorts =
        incident.cohorts.iter().chain([&unlisted]).filter(|cohort| !cohort.ranks.is_empty());
    let tracks = cohorts.map(|cohort| Track::new(cohort, &incident.culprits));
    merge(tracks, str::to_owned)
}

/// Merges tracks whose calls differ only in their numbers.
pub fn merge_similar(tracks: Vec<Track>) -> Vec<Track> {
    merge(tracks.into_iter(), shape)
}

fn merge(tracks: impl Iterator<Item = Track>, key: fn(&str) -> String) -> Vec<Track> {
    let mut merged: Vec<Track> = Vec::new();
    let mut places = HashMap::new();
    for track in tracks {
        let calls = track
            .calls
            .iter()
            .map(|call| (key(&call.call), key(&call.signature), call.state.clone()));
        let key = (track.culprit, track.open, calls.collect::<Vec<_>>());
        let place = *places.entry(key).or_insert(merged.len());
        let Some(same) = merged.get_mut(place) else {
            merged.push(track);
            continue;
        };
        same.ranks |= &track.ranks;
        for (ours, theirs) in same.calls.iter_mut().zip(&track.calls) {
            blend(&mut ours.call, &theirs.call);
            blend(&mut ours.signature, &theirs.signature);
        }
    }
    merged.sort_by_key(|track| (!track.culprit, Reverse(track.ranks.len()), track.ranks.first()));
    merged
}
