//! Whether a CUDA context was killed by a collective or by the script's own kernels.

use crate::detect::journal::Journal;
use crate::types::call::{Call, Progress};
use crate::types::cause::{CudaError, DEVICE_ASSERT, Origin};

/// The origin, and the sentences that prove it or name the candidates. The GPU marks each
/// collective's start and end, and marks nothing after the error.
pub fn find(
    error: &CudaError,
    assertion: Option<&str>,
    is_launch_known: bool,
    journal: &Journal,
) -> (Origin, Vec<String>) {
    let on_gpu =
        |call: &&Call| journal.group(call.position.channel).is_some_and(|group| group.on_gpu);
    let running: Vec<_> = (journal.unfinished())
        .filter(|open| on_gpu(&&open.call))
        .filter(|open| matches!(open.status.progress, Progress::Running | Progress::Calling))
        .collect();
    let names: Vec<_> = running.iter().take(3).map(|open| journal.describe(&open.call)).collect();
    let names = names.join(" or ");
    let in_nccl = assertion.is_some_and(|text| text.contains("nccl"));

    let (origin, why) = if error.is_from_hardware() {
        (Origin::Unknown, "this error comes from the hardware, whatever was running".to_owned())
    } else if is_launch_known {
        (Origin::Compute, "each launch waited for its kernel, and this one failed".to_owned())
    } else if let Some(open) = running.iter().find(|open| open.status.bad_buffer) {
        let call = journal.describe(&open.call);
        (Origin::Collective, format!("{call} was running on memory that is not allocated"))
    } else if error.code == DEVICE_ASSERT && in_nccl {
        (Origin::Collective, "the failed assertion is NCCL's".to_owned())
    } else if error.code == DEVICE_ASSERT {
        (Origin::Compute, "a kernel failed an assertion, and NCCL's have none".to_owned())
    } else if running.is_empty() {
        (Origin::Compute, "no collective was running on this GPU".to_owned())
    } else {
        (Origin::Unknown, format!("the candidates are {names} and any kernel beside it"))
    };

    let name = format!("{origin:?}").to_lowercase();
    let unfinished = |call_id| journal.unfinished().any(|open| open.call.call_id == call_id);
    let mut finished = journal.recent().filter(on_gpu).filter(|call| !unfinished(call.call_id));
    let last = match finished.next() {
        Some(call) => format!("The last collective that finished is {}.", journal.describe(call)),
        None => "No collective had finished on this GPU.".to_owned(),
    };
    (origin, vec![format!("Origin {name}: {why}."), last])
}
