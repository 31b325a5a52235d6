//! Whether a cancel may have passed garbage off as a result.
//!
//! A cancelled NCCL kernel sends garbage on, and a peer that has not cancelled yet finishes with
//! it and no error. That peer can pass it to anyone, so one such call taints the whole job. On
//! Gloo a cancelled call fails on every rank that needs it.

use crate::protocol::view::JobView;
use crate::types::call::UNNUMBERED;

/// Whether it is proven that no rank finished a call that another rank cancelled.
pub fn no_garbage_spread(view: &JobView) -> bool {
    let on_gpu = || view.groups.values().filter(|known| known.group.on_gpu);
    let all_known = on_gpu().all(|known| known.group.members.is_subset(&view.covered));
    let spread = view.channels.iter().any(|(channel, drawn)| {
        let overtaken = |cancelled| cancelled == UNNUMBERED || Some(cancelled) <= drawn.last_done;
        view.group(*channel).is_some_and(|group| group.on_gpu)
            && drawn.first_cancelled.is_some_and(|first| drawn.opaque || overtaken(first))
    });
    all_known && !spread
}
