//! Digests the replicas in a sealed slot, without holding up the keeper's loop.

use std::fs::File;
use std::ops::Range;

use rankwatch_core::node::Event;
use rankwatch_core::types::commit::{CommitId, Slot};

use super::log::HandleLogged;
use super::{Keeper, WorkerNews};
use crate::sys::{digests, room};

/// In bytes. Up to here, a thread would take about as long to start.
const SMALL: u64 = 1 << 20;

impl Keeper {
    pub(super) fn digest(&mut self, commit_id: CommitId, slot: Slot, spans: Vec<Range<u64>>) {
        let Some(slot) = self.memory.slots.get(usize::from(slot)) else { return };
        if digests::size(&spans) > SMALL
            && let Ok(slot) = slot.try_clone()
        {
            let spans = spans.clone();
            let work = move || {
                let threads = digests::threads_for(&spans, room::local_ranks());
                Some(WorkerNews::Digested(commit_id, read(&slot, &spans, threads)))
            };
            if self.in_background(work).is_ok() {
                return;
            }
        }
        let found = read(slot, &spans, 1);
        self.node.handle_logged(Event::Digested(commit_id, found));
    }
}

fn read(slot: &File, spans: &[Range<u64>], threads: u64) -> Vec<u64> {
    let found = digests::of_spans(slot, spans, threads);
    found.inspect_err(|error| tracing::warn!(%error, "cannot digest a commit")).unwrap_or_default()
}
