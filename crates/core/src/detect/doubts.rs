//! The places in channels that one rank wants compared with all the other ranks' histories.
//!
//! A tally that differs brings such a doubt, and so does a script that is about to write a file.

use std::collections::BTreeMap;

use crate::Time;
use crate::protocol::view::JobView;
use crate::protocol::worker_message::ToWorker;
use crate::types::call::{CallPosition, Channel};
use crate::types::ranks::RankSet;
use crate::types::timers;

#[derive(Default)]
pub struct Doubts {
    /// Counts the requests.
    number: u64,
    /// The latest place in each channel, with the request that named it.
    open: BTreeMap<Channel, (u64, u64)>,
    /// What the worker is to hear once that request is met.
    answer: Option<(u64, ToWorker)>,
    postponed: BTreeMap<Channel, u64>,
    next_dispute: Time,
    /// The calls that had finished by then are checked, or about to be.
    pub checked_at: Time,
}

impl Doubts {
    fn add(&mut self, positions: impl IntoIterator<Item = CallPosition>) {
        self.number += 1;
        for CallPosition { channel, seq } in positions {
            let known = self.open.get(&channel).map_or(0, |(seq, _)| *seq);
            self.open.insert(channel, (seq.max(known), self.number));
        }
    }

    /// Says whether a query is due.
    pub fn dispute(&mut self, now: Time, positions: Vec<CallPosition>) -> bool {
        self.postponed
            .extend(positions.into_iter().map(|position| (position.channel, position.seq)));
        let is_due = !self.postponed.is_empty() && now >= self.next_dispute;
        if is_due {
            self.next_dispute = now + timers::DISPUTE_INTERVAL;
            let positions = std::mem::take(&mut self.postponed);
            self.add(positions.into_iter().map(|(channel, seq)| CallPosition { channel, seq }));
        }
        is_due
    }

    pub fn check(&mut self, now: Time, positions: Vec<CallPosition>, answer: ToWorker) {
        self.add(positions);
        (self.answer, self.checked_at) = (Some((self.number, answer)), now);
    }

    pub fn are_open(&self) -> bool {
        !self.open.is_empty() || self.answer.is_some()
    }

    pub fn draw(&self, me: &RankSet, view: &mut JobView) {
        if self.are_open() {
            view.doubts.extend(
                self.open.iter().map(|(&channel, &(seq, _))| CallPosition { channel, seq }),
            );
            view.doubters.add(self.number, me);
        }
    }

    /// The requests up to this one have shown no mismatch. Returns what to tell the worker.
    pub fn clear(&mut self, number: u64) -> Option<ToWorker> {
        self.open.retain(|_, (_, request)| *request > number);
        self.answer.take_if(|(request, _)| *request <= number).map(|(_, answer)| answer)
    }
}
