//! Makes one ordered stream of messages out of the connections that a link has in its life.
//!
//! A message is kept until the other end has confirmed it, and a new connection starts with all
//! that are kept. So a broken connection loses nothing and repeats nothing.

use std::collections::VecDeque;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

/// Past this many unconfirmed bytes the oldest messages are given up. The node copes with that as
/// with a keeper that was away: it asks again.
const MOST_KEPT: usize = 4 << 20;
/// What keeping a message costs besides its bytes.
const OVERHEAD: usize = 64;

/// Goes before each message.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    /// Counts from 1. `None` for a message that is not worth sending twice.
    number: Option<u64>,
    /// The last number that the sender has received.
    confirmed: u64,
}

#[derive(Default)]
pub struct Session {
    sent: u64,
    received: u64,
    kept: VecDeque<(u64, Rc<[u8]>)>,
    kept_bytes: usize,
}

impl Session {
    pub fn unnumbered(&self) -> Stamp {
        Stamp { number: None, confirmed: self.received }
    }

    /// Numbers a message and keeps it.
    pub fn keep(&mut self, frame: Rc<[u8]>) -> Stamp {
        self.forget_while(|_, bytes| bytes > MOST_KEPT);
        self.sent += 1;
        self.kept_bytes += frame.len() + OVERHEAD;
        self.kept.push_back((self.sent, frame));
        Stamp { number: Some(self.sent), ..self.unnumbered() }
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = (Stamp, &[u8])> {
        let stamp = |number| Stamp { number: Some(number), ..self.unnumbered() };
        self.kept.iter().map(move |(number, frame)| (stamp(*number), &frame[..]))
    }

    /// Whether the message with this stamp is new.
    pub fn receive(&mut self, stamp: Stamp) -> bool {
        self.forget_while(|number, _| number <= stamp.confirmed);
        let Some(number) = stamp.number else { return true };
        let new = number > self.received;
        self.received = self.received.max(number);
        new
    }

    fn forget_while(&mut self, test: impl Fn(u64, usize) -> bool) {
        while let Some((number, frame)) = self.kept.front()
            && test(*number, self.kept_bytes)
        {
            self.kept_bytes -= frame.len() + OVERHEAD;
            self.kept.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_never_confirms_costs_bounded_memory() {
        let (mut sender, mut receiver) = (Session::default(), Session::default());
        for _ in 0..10_000 {
            sender.keep(Rc::new([0; 1000]));
        }
        assert!(sender.unconfirmed().count() * 1000 <= MOST_KEPT);
        assert!(sender.unconfirmed().all(|(stamp, _)| receiver.receive(stamp)));
        assert!(!sender.unconfirmed().any(|(stamp, _)| receiver.receive(stamp)));
        sender.receive(receiver.unnumbered());
        assert_eq!((sender.unconfirmed().count(), sender.kept_bytes), (0, 0));
    }
}
