//! Digests the replicas in a sealed slot, without holding up the keeper's loop.

use std::io;
use std::ops::Range;

use rankwatch_core::node::Event;
use rankwatch_core::types::commit::{CommitId, Slot};
use rankwatch_memory::image::Image;
use rankwatch_memory::room;

use super::log::HandleLogged;
use super::{Keeper, WorkerNews};
use crate::sys::digests;

/// In bytes. Up to here, a thread would take about as long to start.
const SMALL: u64 = 1 << 20;

impl Keeper {
    pub(super) fn digest(&mut self, commit_id: CommitId, slot: Slot, spans: Vec<Range<u64>>) {
        if digests::size(&spans) > SMALL {
            let (image, spans) = (self.memory.image(slot), spans.clone());
            let work = move || {
                let threads = digests::threads_for(&spans, room::local_ranks());
                Some(WorkerNews::Digested(commit_id, read(image, &spans, threads)))
            };
            if self.in_background(work).is_ok() {
                return;
            }
        }
        let found = read(self.memory.image(slot), &spans, 1);
        self.node.handle_logged(Event::Digested(commit_id, found));
    }
}

fn read(image: io::Result<Image>, spans: &[Range<u64>], threads: u64) -> Vec<u64> {
    let found = image.and_then(|image| digests::of_spans(&image, spans, threads));
    found.inspect_err(|error| tracing::warn!(%error, "cannot digest a commit")).unwrap_or_default()
}
