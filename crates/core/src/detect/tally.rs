//! Notices disagreement while a job seems healthy, at a cost that does not grow with its size.
//!
//! Each rank sends the digest of each channel to the next member. If all neighbours agree, all do.
//! Split sizes only add up over all members, so their sum is passed round the whole group.

use std::collections::BTreeMap;

use crate::detect::journal::Journal;
use crate::protocol::tally::{Checksum, Tally};
use crate::types::call::{Call, CallPosition, Channel, NO_DIGEST, Op, Route, digest_gap};
use crate::types::ranks::Rank;

/// How many tallies of one channel wait for this rank to come as far.
const AHEAD: usize = 64;

#[derive(Default)]
pub struct Tallies {
    sent: BTreeMap<Channel, u64>,
    received: BTreeMap<Channel, Vec<Tally>>,
    /// By how much the neighbour's digest last differed, where it did.
    gaps: BTreeMap<Channel, Option<u32>>,
}

#[derive(Default)]
pub struct Checked {
    /// The places up to which this rank and others have newly differed, maybe in a legal way.
    pub disputed: Vec<CallPosition>,
    pub onward: Vec<(Rank, Tally)>,
}

/// The calls of a channel that follow place `after`, up to `last`. `None` if some are forgotten.
fn calls_between(journal: &Journal, after: u64, last: CallPosition) -> Option<Vec<&Call>> {
    let in_channel = journal.recent().filter(|call| call.position.channel == last.channel);
    let earlier = in_channel.skip_while(|call| call.position.seq > last.seq);
    let wanted = usize::try_from(last.seq.checked_sub(after)?).ok()?;
    let calls: Vec<_> = earlier.take(wanted).filter(|call| call.position.seq > after).collect();
    (calls.len() == wanted).then_some(calls)
}

impl Tallies {
    /// The tallies that are new since the last call, each with the rank that checks it.
    pub fn outgoing(&mut self, me: Rank, journal: &Journal) -> Vec<(Rank, Tally)> {
        let (sent, mut news) = (std::mem::take(&mut self.sent), Vec::new());
        for (position, digest) in journal.latest() {
            self.sent.insert(position.channel, position.seq);
            let members = journal.group(position.channel).map(|group| &group.members);
            let next = match position.channel.route {
                Route::All => members.and_then(|members| members.after(me)),
                Route::Pair { from, to, .. } => Some(if to == me { from } else { to }),
                Route::AnySource { .. } => None,
            };
            let after = sent.get(&position.channel).copied().unwrap_or_default();
            let Some(next) = next.filter(|next| *next != me && after != position.seq) else {
                continue;
            };
            news.push((next, Tally { position, count: Checksum::Digest(digest) }));
            if position.channel.route == Route::All
                && members.is_some_and(|members| members.first() == Some(me))
                && let Some(calls) = calls_between(journal, after, position)
                && calls.iter().any(|call| call.signature.op == Op::AllToAll)
            {
                let sum = calls.iter().map(|call| call.splits).sum();
                news.push((next, Tally { position, count: Checksum::Splits { after, sum } }));
            }
        }
        news
    }

    pub fn receive(&mut self, tally: Tally) {
        let waiting = self.received.entry(tally.position.channel).or_default();
        if waiting.len() == AHEAD {
            waiting.pop();
        }
        waiting.push(tally);
    }

    /// Compares the tallies that this rank has caught up with.
    pub fn check(&mut self, me: Rank, journal: &Journal) -> Checked {
        let mut due = Vec::new();
        self.received.retain(|_, waiting| {
            due.extend(waiting.extract_if(.., |tally| journal.has_reached(tally.position)));
            !waiting.is_empty()
        });
        let mut checked = Checked::default();
        for Tally { position, count } in due {
            let Some(own) = journal.call_at(position).filter(|own| own.digest != NO_DIGEST) else {
                continue;
            };
            match count {
                Checksum::Digest(theirs) => {
                    let gap = digest_gap(own.digest, theirs);
                    if gap != self.gaps.get(&position.channel).copied().unwrap_or(Some(0)) {
                        self.gaps.insert(position.channel, gap);
                        checked.disputed.push(position);
                    }
                }
                Checksum::Splits { after, sum } => {
                    let Some(calls) = calls_between(journal, after, position) else { continue };
                    let sum = sum + calls.iter().map(|call| call.splits).sum();
                    let next =
                        journal.group(position.channel).and_then(|group| group.members.after(me));
                    match next.filter(|next| *next > me) {
                        Some(next) => {
                            let count = Checksum::Splits { after, sum };
                            checked.onward.push((next, Tally { position, count }));
                        }
                        None if sum.is_zero() => {}
                        None => checked.disputed.push(position),
                    }
                }
            }
        }
        checked
    }
}
