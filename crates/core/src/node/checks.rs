//! What a node adds to a query so that the ranks' calls can be compared.

use crate::protocol::view::JobView;
use crate::protocol::worker_message::ToWorker;
use crate::types::call::{CallPosition, Op};
use crate::types::formations::Formation;
use crate::types::ranks::{Cohorts, RankSet};

use super::Node;

/// A rank that makes more calls than this with one exception in flight is working, not cleaning up.
const CLEAN_UP_CALLS: u64 = 16;
/// How far back a rank that has stopped looks for an `all_to_all` that is yet to be compared.
const LAST_CALLS: usize = 256;

impl Node {
    pub(super) fn hear_check(&mut self, request: u64) {
        let journal = &self.journal;
        let made = journal.recent().next().map_or(0, |call| call.call_id);
        let open = journal.unfinished().map(|open| open.call.call_id - 1).min();
        let answer = ToWorker::Checked { request, call_id: open.unwrap_or(made).min(made) };
        self.attempt.doubts.check(
            self.now,
            journal.finished_since(self.attempt.doubts.checked_at),
            answer,
        );
        self.ask();
    }

    pub(super) fn follow_checks(&mut self, checked: &Cohorts<u64>) {
        let own = checked.iter().find(|(_, ranks)| ranks.contains(self.rank));
        if let Some(answer) = own.and_then(|(number, _)| self.attempt.doubts.clear(*number)) {
            self.tell(answer);
        }
    }

    pub(super) fn hear_new_group(&mut self, formation: Formation) {
        if formation.involves(self.rank) {
            self.commits.note_new_group();
            self.ask();
        }
        self.attempt.worker.formations.add(self.rank, formation);
    }

    pub(super) fn draw_checks(&self, asked: Option<CallPosition>, view: &mut JobView) {
        let (me, journal) = (RankSet::one(self.rank), &self.journal);
        self.attempt.doubts.draw(&me, view);
        view.formations = self.attempt.worker.formations.draw(self.rank);
        if let Some((since, raised)) = &self.attempt.worker.in_flight {
            let latest = journal.recent().next().map_or(0, |call| call.call_id);
            if (since + 1..=since + CLEAN_UP_CALLS).contains(&latest) {
                view.in_flight.add(raised.clone(), &me);
            }
        }
        if self.attempt.fault.is_some() || self.attempt.worker.exit.is_some() {
            let mut recent = journal.recent().take(LAST_CALLS);
            let last = recent.find(|call| call.signature.op == Op::AllToAll);
            view.doubts.extend(last.map(|call| call.position));
        }
        let Some(asked) = asked else { return };
        let Some(history) = journal.history_up_to(self.now, asked) else { return };
        let places = history.first..history.first + history.signatures.len() as u64;
        view.histories.add(history, &me);
        for call in journal.recent().filter(|call| call.signature.op == Op::AllToAll) {
            if call.position.channel == asked.channel && places.contains(&call.position.seq) {
                view.splits.insert(call.position.seq, (1, call.splits));
            }
        }
    }
}
