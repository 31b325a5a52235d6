//! The keeper's side of the ring.

use rankwatch_core::call::{Call, Status};

use crate::{SLOTS, Shared};

#[derive(Debug, PartialEq)]
pub enum Change {
    Seen(Call, Status),
    /// The call with this ticket was open, and its slot has been reused.
    Overwritten(u64),
}

#[derive(Default)]
pub struct Reader {
    cursor: u64,
    open: Vec<u64>,
}

impl Reader {
    /// Yields every call that was open last time or is new, in the order of tickets.
    pub fn poll(&mut self, shared: &Shared, mut visit: impl FnMut(Change)) {
        let head = shared.head();
        let oldest = head.saturating_sub(SLOTS as u64).max(self.cursor);
        let mut tickets = std::mem::take(&mut self.open);
        let known = tickets.len();
        if oldest > self.cursor {
            // The ring has lapped this reader, but calls that are still open were stepped over.
            let survivors = shared.slots().iter().map(|slot| slot.ticket());
            tickets.extend(survivors.filter(|ticket| (self.cursor + 1..=oldest).contains(ticket)));
            tickets[known..].sort_unstable();
        }
        for (index, ticket) in
            tickets.into_iter().chain(oldest.saturating_add(1)..=head).enumerate()
        {
            match shared.slot(ticket).read(ticket) {
                Some((call, status)) => {
                    if status.progress.is_open() && !status.cancelled {
                        self.open.push(ticket);
                    }
                    visit(Change::Seen(call, status));
                }
                None if index < known => visit(Change::Overwritten(ticket)),
                None => {}
            }
        }
        self.cursor = head;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rankwatch_core::call::{Lane, Op, Progress, Route, Signature, Spot};

    use super::*;
    use crate::Ring;

    fn call() -> Call {
        let lane = Lane { group: 9, route: Route::Pair { from: 1, to: 2, tag: -3 } };
        let signature = Signature { count: Some(7), dtype: Some(6), ..Signature::bare(Op::Recv) };
        let limit = Some(Duration::from_secs(600));
        Call {
            ticket: 0,
            spot: Spot { lane, seq: 4 },
            signature,
            digest: 5,
            splits: rankwatch_core::call::Splits([7, 8, 9]),
            site: 6,
            limit,
        }
    }

    fn changes(reader: &mut Reader, ring: &Ring) -> Vec<Change> {
        let mut changes = Vec::new();
        reader.poll(ring, |change| changes.push(change));
        changes
    }

    #[test]
    fn a_call_is_followed_until_it_ends() {
        let (ring, file) = Ring::create().unwrap();
        let (worker, mut reader) = (Ring::open(&file).unwrap(), Reader::default());
        let ticket = worker.publish(call());
        let seen = |progress: Progress| [Change::Seen(Call { ticket, ..call() }, progress.into())];
        assert_eq!(changes(&mut reader, &ring), seen(Progress::Calling));
        worker.slot(ticket).advance(ticket, Progress::Done);
        worker.slot(ticket).advance(ticket, Progress::Queued);
        assert_eq!(changes(&mut reader, &ring), seen(Progress::Done));
        assert_eq!(changes(&mut reader, &ring), []);
    }

    #[test]
    fn an_open_call_survives_laps_of_the_ring() {
        let (ring, _) = Ring::create().unwrap();
        let open = ring.publish(call());
        for _ in 0..3 * SLOTS {
            let ticket = ring.publish(call());
            ring.slot(ticket).advance(ticket, Progress::Done);
        }
        let first = changes(&mut Reader::default(), &ring).remove(0);
        assert_eq!(first, Change::Seen(Call { ticket: open, ..call() }, Progress::Calling.into()));
    }

    #[test]
    fn a_cancelled_call_never_counts_as_done() {
        let (ring, _) = Ring::create().unwrap();
        let ticket = ring.publish(call());
        assert!(ring.slot(ticket).cancel());
        ring.slot(ticket).advance(ticket, Progress::Done);
        let (_, status) = ring.slot(ticket).read(ticket).unwrap();
        assert_eq!((status.progress, status.cancelled), (Progress::Calling, true));
    }
}
