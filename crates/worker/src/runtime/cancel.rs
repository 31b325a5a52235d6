//! A fault inside the worker: arm the exception, then cancel, and at last recover.

use std::sync::atomic::Ordering::Relaxed;

use rankwatch_core::protocol::worker_message::{FaultInfo, FaultNumber, FromWorker};
use tracing::{debug, info};

use crate::hooks::torch::symmetric;
use crate::hooks::{cuda, gloo, nccl};
use crate::state::interpreter::GilTask;
use crate::state::keeper::{self, Connection};
use crate::state::{calls, commits, damage, failures, fault, gpu, groups, preemption, unwatched};

pub(super) fn arm(keeper: &Connection, info: FaultInfo) {
    let (number, expected, urgent) = (info.number, info.expected, info.urgent);
    info!(number, kind = %info.kind, expected, urgent, "arming for a fault");
    fault::open(info);
    preemption::IS_FUTILE.store(keeper::policy().intervenes(), Relaxed);
    cancel(keeper, number);
    if urgent && keeper::policy().raises() {
        fault::interrupt(keeper, number, vec![keeper.ring.issuer.load(Relaxed)]);
    }
    commits::wake();
    keeper::tell(&FromWorker::Armed);
    if expected || !fault::has_callbacks() {
        keeper::tell(&FromWorker::CallbacksDone);
    } else {
        keeper.python.post(GilTask::Callbacks);
    }
    fault::finish_arming();
}

/// Ends the handlers' attempts to form or use a new group.
pub(super) fn abandon(keeper: &Connection) {
    let number = fault::abandon(|| calls::oldest_on_gpu().is_some());
    info!(number, "abandoning the recovery");
    cancel(keeper, number);
}

fn cancel(keeper: &Connection, number: FaultNumber) {
    if keeper::policy().raises() {
        cuda::events::catch_up();
        let generation = groups::cancel_all();
        unwatched::disclose(keeper);
        let mut threads = calls::cancel_open(keeper);
        let unproven = failures::take_failure(generation) || gpu::is_blind();
        if threads.is_empty() && unproven {
            threads.push(keeper.ring.issuer.load(Relaxed));
        }
        if !threads.is_empty() || gpu::is_dead() {
            fault::taint();
        }
        let interrupted = threads.len();
        // A cancelled kernel ends with garbage and no error, so the exception comes first.
        fault::interrupt(keeper, number, threads);
        nccl::cancel();
        gloo::cancel();
        symmetric::cancel();
        debug!(number, generation, interrupted, "cancelled every group");
    }
    fault::wake();
}

/// A new default group has formed on this rank.
pub fn reform() {
    if fault::close() {
        damage::forget();
        keeper::tell(&FromWorker::Reformed);
        info!("recovered with a new default group");
    }
}
