//! Notices disagreement while a job seems healthy, at a cost that does not grow with its size.
//!
//! Each rank sends the digest of each lane to the next member. If all neighbours agree, all do.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::call::{Lane, NO_DIGEST, Route, Spot};
use crate::journal::Journal;
use crate::ranks::Rank;

/// How many tallies of one lane wait for this rank to come as far.
const AHEAD: usize = 64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub spot: Spot,
    pub digest: u64,
}

#[derive(Default)]
pub struct Tallies {
    sent: BTreeMap<Lane, u64>,
    received: BTreeMap<Lane, Vec<Tally>>,
    /// The first place up to which this rank and its neighbour were found to differ.
    pub disputed: Option<Spot>,
}

impl Tallies {
    /// The tallies that are new since the last call, each with the rank that checks it.
    pub fn outgoing(&mut self, me: Rank, journal: &Journal) -> Vec<(Rank, Tally)> {
        let sent = std::mem::take(&mut self.sent);
        let news = journal.latest().filter_map(|(spot, digest)| {
            self.sent.insert(spot.lane, spot.seq);
            let to = match spot.lane.route {
                Route::All => journal.group(spot.lane)?.members.after(me)?,
                Route::Pair { from, to, .. } if to == me => from,
                Route::Pair { to, .. } => to,
                Route::AnySource { .. } => return None,
            };
            let new = to != me && sent.get(&spot.lane) != Some(&spot.seq);
            new.then_some((to, Tally { spot, digest }))
        });
        news.collect()
    }

    pub fn receive(&mut self, tally: Tally) {
        let waiting = self.received.entry(tally.spot.lane).or_default();
        if waiting.len() == AHEAD {
            waiting.pop();
        }
        waiting.push(tally);
    }

    /// Compares the tallies that this rank has caught up with.
    pub fn check(&mut self, journal: &Journal) {
        self.received.retain(|_, waiting| {
            waiting.retain(|tally| {
                if !journal.has_reached(tally.spot) {
                    return true;
                }
                let own = journal.call_at(tally.spot).map(|call| call.digest);
                if own.is_some_and(|own| own != NO_DIGEST && own != tally.digest) {
                    self.disputed.get_or_insert(tally.spot);
                }
                false
            });
            !waiting.is_empty()
        });
    }
}
