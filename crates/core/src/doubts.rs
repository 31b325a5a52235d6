//! The places in lanes that one rank wants compared with all the other ranks' histories.
//!
//! A tally that differs brings such a doubt, and so does a script that is about to write a file.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::call::{Lane, Spot};
use crate::picture::Picture;
use crate::ranks::RankSet;
use crate::worker_message::ToWorker;

/// Ranks that differ in a legal way at every step ask no more often than this.
const DISPUTE_PACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Doubts {
    /// Counts the requests.
    number: u64,
    /// The latest place in each lane, with the request that named it.
    open: BTreeMap<Lane, (u64, u64)>,
    /// What the worker is to hear once that request is met.
    answer: Option<(u64, ToWorker)>,
    postponed: BTreeMap<Lane, u64>,
    next_dispute: Time,
    /// The calls that had finished by then are checked, or about to be.
    pub checked_at: Time,
}

impl Doubts {
    fn add(&mut self, spots: impl IntoIterator<Item = Spot>) {
        self.number += 1;
        for Spot { lane, seq } in spots {
            let known = self.open.get(&lane).map_or(0, |(seq, _)| *seq);
            self.open.insert(lane, (seq.max(known), self.number));
        }
    }

    /// Says whether a survey is due.
    pub fn dispute(&mut self, now: Time, spots: Vec<Spot>) -> bool {
        self.postponed.extend(spots.into_iter().map(|spot| (spot.lane, spot.seq)));
        let is_due = !self.postponed.is_empty() && now >= self.next_dispute;
        if is_due {
            self.next_dispute = now + DISPUTE_PACE;
            let spots = std::mem::take(&mut self.postponed);
            self.add(spots.into_iter().map(|(lane, seq)| Spot { lane, seq }));
        }
        is_due
    }

    pub fn check(&mut self, now: Time, spots: Vec<Spot>, answer: ToWorker) {
        self.add(spots);
        (self.answer, self.checked_at) = (Some((self.number, answer)), now);
    }

    pub fn are_open(&self) -> bool {
        !self.open.is_empty() || self.answer.is_some()
    }

    pub fn draw(&self, me: &RankSet, picture: &mut Picture) {
        if self.are_open() {
            picture.doubts.extend(self.open.iter().map(|(&lane, &(seq, _))| Spot { lane, seq }));
            picture.doubters.add(self.number, me);
        }
    }

    /// The requests up to this one have shown no mismatch. Returns what to tell the worker.
    pub fn clear(&mut self, number: u64) -> Option<ToWorker> {
        self.open.retain(|_, (_, request)| *request > number);
        self.answer.take_if(|(request, _)| *request <= number).map(|(_, answer)| answer)
    }
}
