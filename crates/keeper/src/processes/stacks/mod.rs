//! Finds out where a worker is.
//!
//! The worker is asked first, as it alone knows which exception it is handling and what its
//! other threads are. It cannot answer while the GIL is held or the process is stopped, and then
//! its memory is read from outside. Where that is forbidden, a signal makes `faulthandler` write
//! the stacks, which needs no GIL either.

mod dump;
mod spy;

use std::fs::File;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::types::stack::StackSample;

use crate::sys::procfs;

/// How long the worker gets to answer by itself.
pub const ANSWER_TIMEOUT: Duration = Duration::from_millis(150);
const MOST_LOADERS: usize = 8;

/// Takes a while, so it belongs on a thread of its own.
pub fn from_outside(pid: Pid, thread: u64, dump: &File) -> StackSample {
    let stack = spy::stack(pid, thread).or_else(|| dump::request(pid, thread, dump));
    with_loaders(pid, StackSample { stack: stack.unwrap_or_default(), ..StackSample::default() })
}

/// The stack that a crash has left, if any.
pub fn after_death(thread: u64, dump: &File) -> StackSample {
    StackSample {
        stack: dump::of_crash(thread, dump).unwrap_or_default(),
        ..StackSample::default()
    }
}

pub fn waits_for_a_loader(stack_sample: &StackSample) -> bool {
    let stack = &stack_sample.stack;
    let in_loader =
        stack.iter().any(|frame| frame.file.ends_with("torch/utils/data/dataloader.py"));
    stack_sample.prefetches
        || (in_loader && stack.iter().any(|frame| frame.function == "_get_data"))
}

/// Adds the stacks of the data-loader workers that are busy, if the rank waits for one.
pub fn with_loaders(pid: Pid, mut stack_sample: StackSample) -> StackSample {
    if waits_for_a_loader(&stack_sample) {
        let stacks = procfs::descendants(pid, |_| false)
            .into_iter()
            .filter_map(|child| spy::stack(child, 0));
        let busy = stacks.filter_map(|stack| {
            // A forked worker's stack begins with the frames of its parent.
            let start = stack.iter().rposition(|frame| frame.function == "_worker_loop")?;
            let idle = stack.get(start + 1).is_some_and(|frame| frame.file.ends_with("/queues.py"));
            (!idle).then(|| stack[start..].to_vec())
        });
        stack_sample.children = busy.take(MOST_LOADERS).collect();
        stack_sample.children.dedup();
    }
    stack_sample
}
