//! Joins the node, the peers and the worker to the copies on other hosts.

use rankwatch_core::node::Event;
use rankwatch_core::protocol::worker_message::ToWorker;
use rankwatch_core::types::commit::{CommitId, Slot};
use rankwatch_core::types::ranks::Rank;

use super::Keeper;
use super::log::HandleLogged;
use crate::copies::Report;
use crate::peers::{Call, Peers};
use crate::reporting::reporter::Task;

impl Keeper {
    pub(super) fn pin(&mut self, commit_id: CommitId, slot: Slot) {
        self.copies.pin(commit_id, self.memory.image(slot));
    }

    pub(super) fn copy(&mut self, commit_id: CommitId, to: Rank) {
        if let Some(route) = self.peers.as_ref().and_then(|peers| peers.route(to)) {
            self.copies.copy(commit_id, to, route);
        }
    }

    pub(super) fn take_calls(&mut self) {
        for call in self.peers.as_mut().map(Peers::take_calls).unwrap_or_default() {
            match call {
                Call::LookUp(rank) => self.worker.tell(&ToWorker::LookUp(rank)),
                Call::Copies(rank, socket, cipher) => self.copies.accept(rank, socket, *cipher),
            }
        }
    }

    pub(super) fn tend_copies(&mut self) {
        for report in self.copies.reports() {
            match report {
                Report::Copied(commit_id) => self.node.handle_logged(Event::Copied(commit_id)),
                Report::Holding(commit_id, rank) => {
                    self.node.handle_logged(Event::Holding(commit_id, rank));
                }
                Report::Warning(text) => self.reporter.submit(Task::Warn(text)),
            }
        }
        if self.told_of_copies != Some(self.generation) && self.node.wants_copies() {
            self.told_of_copies = Some(self.generation);
            self.worker.tell(&ToWorker::CopiesWanted);
        }
        // This comes second, so that a worker which has waited for it copies its first commit.
        if self.told_of_links != Some(self.generation)
            && self.peers.as_ref().is_some_and(|peers| peers.unlinked().is_empty())
        {
            self.told_of_links = Some(self.generation);
            self.worker.tell(&ToWorker::Linked);
        }
    }
}
