//! Decides what becomes of a C++ exception on its way into Python.
//!
//! A cancelled or broken call fails with the backend's own error, which the script must not see
//! in place of `Fault`. The error can also be the first news of a fault: then it is held back
//! until the keepers have found the cause.

use std::time::Duration;

use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::Call;
use rankwatch_core::types::config::Policy;

use super::cuda;
use crate::state::calls::{self, THROWN};
use crate::state::failures::{self, REFUSAL, TIMED_WAIT_FAILED, is_given_up};
use crate::state::groups::{self, Group};
use crate::state::{fault, gpu, keeper};

const VERDICT: Duration = Duration::from_secs(15);
/// Where errors stay torch's, one is held only so that the report finds the rank in its call.
const OBSERVED: Duration = Duration::from_millis(900);
/// A wait with a timeout of its own is torch's, unless a fault turns up at once.
const BRIEF: Duration = Duration::from_millis(300);

/// A quick test, since Python sets errors all the time.
pub fn may_concern_us() -> bool {
    failures::has_any()
        || THROWN.get().is_some()
        || calls::current().is_some()
        || TIMED_WAIT_FAILED.get()
        || groups::generation() > 0
        || gpu::is_in_use()
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Not about collectives.
    Unchanged,
    /// The rank's own CUDA error, which takes the place of its `Fault`.
    OwnError,
    Fault,
    /// Call [`hold`] without the GIL.
    Hold,
}

fn is_from_a_transport(text: &str) -> bool {
    let nccl = ["NCCL error", "NCCL Error", "NCCL communicator", "ncclUniqueId", "NCCL operation"];
    let gloo =
        ["gloo/transport", "Application timeout caused pair closure", "Gloo connectFullMesh"];
    nccl.iter().chain(&gloo).any(|words| text.contains(words))
        || (text.contains("NCCL") && text.contains("failed"))
}

fn is_from_the_store(text: &str) -> bool {
    let words = [
        "wait timeout",
        "waiting for clients",
        "Failed to recv",
        "Connection reset",
        "Connection was likely closed",
        "Broken pipe",
    ];
    words.iter().any(|words| text.contains(words))
}

pub fn classify(text: &str) -> Outcome {
    // The act of forming a group spans Python code, so it is still under way.
    let thrown = THROWN.take().or(calls::current().map(|active| active.handle));
    if REFUSAL.to_str().is_ok_and(|refusal| text.contains(refusal)) {
        return Outcome::Fault;
    }
    if text.contains("CUDA error") && cuda::check() {
        return Outcome::OwnError;
    }
    if thrown.is_some_and(|handle| handle.group.is_cancelled()) {
        return Outcome::Fault;
    }
    if let Some(handle) = thrown.filter(|_| is_from_the_store(text)) {
        handle.note_failure();
    } else if !is_from_a_transport(text) {
        return Outcome::Unchanged;
    }
    let failed_since = failures::last().is_some_and(|(_, group)| !group.is_cancelled());
    match fault::is_open() {
        true if keeper::policy().raises() && !failed_since => Outcome::Fault,
        _ if failed_since || TIMED_WAIT_FAILED.get() => Outcome::Hold,
        _ => Outcome::Unchanged,
    }
}

/// Waits for the cause of a backend error, and says whether to raise `Fault` in its place.
pub fn hold(text: &str) -> bool {
    let policy = keeper::policy();
    let failure = if TIMED_WAIT_FAILED.take() { None } else { failures::last() };
    let struck = match failure {
        Some((call, group)) => await_verdict(call, group, text, policy),
        None => fault::await_until(BRIEF, fault::is_open),
    };
    if struck && policy == Policy::Kill {
        // The script gets no exception under this policy, and the end is near.
        std::thread::sleep(Duration::MAX);
    }
    struck && policy.raises()
}

/// Has the keepers explain a failed call, and says whether they have found a fault.
fn await_verdict(call: Call, group: &Group, text: &str, policy: Policy) -> bool {
    let tell = || keeper::tell(&FromWorker::BackendError { call, text: text.to_owned() });
    if policy.raises() {
        // An open fault is no answer: the group may be one that a handler has formed since.
        tell();
        fault::await_until(VERDICT, || group.is_cancelled() || is_given_up(group));
        return group.is_cancelled();
    }
    if !fault::is_open() {
        tell();
    }
    let timeout = if policy.intervenes() { VERDICT } else { OBSERVED };
    fault::await_until(timeout, || fault::is_open() || is_given_up(group));
    fault::is_open()
}
