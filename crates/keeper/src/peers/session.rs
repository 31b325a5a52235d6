//! Makes one ordered stream of messages out of the connections that a link has in its life.
//!
//! A message is kept until the other end has confirmed it, and a new connection starts with all
//! that are kept. So a broken connection loses nothing and repeats nothing. A stream never has
//! a gap: one that has no room for another message ends there.

use std::collections::VecDeque;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

/// The most unconfirmed bytes. The largest frame fits, and all of it fits a connection's outbox.
pub const MOST_KEPT: usize = 96 << 20;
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

    /// Numbers a message and keeps it. After `None`, for no room, nothing more may be sent.
    pub fn keep(&mut self, frame: Rc<[u8]>) -> Option<Stamp> {
        if self.kept_bytes + frame.len() + OVERHEAD > MOST_KEPT {
            return None;
        }
        self.sent += 1;
        self.kept_bytes += frame.len() + OVERHEAD;
        self.kept.push_back((self.sent, frame));
        Some(Stamp { number: Some(self.sent), ..self.unnumbered() })
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = (Stamp, &[u8])> {
        let stamp = |number| Stamp { number: Some(number), ..self.unnumbered() };
        self.kept.iter().map(move |(number, frame)| (stamp(*number), &frame[..]))
    }

    /// Whether the message with this stamp is new.
    pub fn receive(&mut self, stamp: Stamp) -> bool {
        while let Some((number, frame)) = self.kept.front()
            && *number <= stamp.confirmed
        {
            self.kept_bytes -= frame.len() + OVERHEAD;
            self.kept.pop_front();
        }
        let Some(number) = stamp.number else { return true };
        let new = number > self.received;
        self.received = self.received.max(number);
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_is_kept_until_it_is_confirmed_in_bounded_memory() {
        let (mut sender, mut receiver) = (Session::default(), Session::default());
        let frame: Rc<[u8]> = Rc::new([0; 1000]);
        let taken = (0..1_000_000).map_while(|_| sender.keep(frame.clone())).count();
        assert!((64 << 20..=MOST_KEPT).contains(&(taken * frame.len())));
        assert_eq!(sender.unconfirmed().count(), taken);
        assert!(sender.unconfirmed().all(|(stamp, _)| receiver.receive(stamp)));
        assert!(!sender.unconfirmed().any(|(stamp, _)| receiver.receive(stamp)));
        sender.receive(receiver.unnumbered());
        assert_eq!((sender.unconfirmed().count(), sender.kept_bytes), (0, 0));
    }
}
