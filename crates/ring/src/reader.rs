//! The keeper's side of the ring.

use rankwatch_core::types::call::{Call, Status};

use crate::{SLOTS, Shared};

#[derive(Debug, PartialEq)]
pub enum Change {
    Seen(Call, Status),
    /// The call with this call id was open, and its slot has been reused.
    Overwritten(u64),
}

#[derive(Default)]
pub struct Reader {
    cursor: u64,
    open: Vec<u64>,
}

impl Reader {
    /// Yields every call that was open last time or is new, in the order of call ids.
    pub fn poll(&mut self, shared: &Shared, mut visit: impl FnMut(Change)) {
        let head = shared.head();
        let oldest = head.saturating_sub(SLOTS as u64).max(self.cursor);
        let mut call_ids = std::mem::take(&mut self.open);
        let known = call_ids.len();
        if oldest > self.cursor {
            // The ring has lapped this reader, but calls that are still open were stepped over.
            let survivors = shared.slots().iter().map(|slot| slot.call_id());
            call_ids
                .extend(survivors.filter(|call_id| (self.cursor + 1..=oldest).contains(call_id)));
            call_ids[known..].sort_unstable();
        }
        for (index, call_id) in
            call_ids.into_iter().chain(oldest.saturating_add(1)..=head).enumerate()
        {
            match shared.slot(call_id).read(call_id) {
                Some((call, status)) => {
                    if status.progress.is_open() && !status.cancelled {
                        self.open.push(call_id);
                    }
                    visit(Change::Seen(call, status));
                }
                None if index < known => visit(Change::Overwritten(call_id)),
                None => {}
            }
        }
        self.cursor = head;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rankwatch_core::types::call::{CallPosition, Channel, Op, Progress, Route, Signature};

    use super::*;
    use crate::Ring;

    fn call() -> Call {
        let channel = Channel { group: 9, route: Route::Pair { from: 1, to: 2, tag: -3 } };
        let signature = Signature { count: Some(7), dtype: Some(6), ..Signature::bare(Op::Recv) };
        let limit = Some(Duration::from_secs(600));
        Call {
            call_id: 0,
            position: CallPosition { channel, seq: 4 },
            signature,
            digest: 5,
            splits: rankwatch_core::types::call::Splits([7, 8, 9]),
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
        let call_id = worker.publish(call());
        let seen = |progress: Progress| [Change::Seen(Call { call_id, ..call() }, progress.into())];
        assert_eq!(changes(&mut reader, &ring), seen(Progress::Calling));
        worker.slot(call_id).advance(call_id, Progress::Done);
        worker.slot(call_id).advance(call_id, Progress::Queued);
        assert_eq!(changes(&mut reader, &ring), seen(Progress::Done));
        assert_eq!(changes(&mut reader, &ring), []);
    }

    #[test]
    fn an_open_call_survives_laps_of_the_ring() {
        let (ring, _) = Ring::create().unwrap();
        let open = ring.publish(call());
        for _ in 0..3 * SLOTS {
            let call_id = ring.publish(call());
            ring.slot(call_id).advance(call_id, Progress::Done);
        }
        let first = changes(&mut Reader::default(), &ring).remove(0);
        assert_eq!(first, Change::Seen(Call { call_id: open, ..call() }, Progress::Calling.into()));
    }

    #[test]
    fn a_cancelled_call_never_counts_as_done() {
        let (ring, _) = Ring::create().unwrap();
        let call_id = ring.publish(call());
        assert!(ring.slot(call_id).cancel());
        ring.slot(call_id).advance(call_id, Progress::Done);
        let (_, status) = ring.slot(call_id).read(call_id).unwrap();
        assert_eq!((status.progress, status.cancelled), (Progress::Calling, true));
    }
}
