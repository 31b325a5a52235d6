//! Reads a Python process's stack out of its memory.

use nix::unistd::Pid;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};
use rankwatch_core::types::stack::{Frame, Stack};

/// A running process can change under the reader.
const TRIES: usize = 3;

/// The stack of the given thread, or else of the main one.
pub fn stack(pid: Pid, thread: u64) -> Option<Stack> {
    // Pausing the process would make the keeper its tracer, and confuse `waitpid`.
    let config = Config { blocking: LockingStrategy::NonBlocking, ..Config::default() };
    let read = || {
        let mut spy = PythonSpy::new(pid.as_raw(), &config).ok()?;
        (0..TRIES).find_map(|_| spy.get_stack_traces().ok())
    };
    let traces = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)).ok()??;
    // Python lists its newest thread first.
    let trace = traces.iter().find(|trace| trace.thread_id == thread).or(traces.last())?;
    let frames = trace.frames.iter().rev();
    Some(
        frames
            .map(|frame| Frame::new(&frame.filename, frame.line.max(0) as u32, &frame.name))
            .collect(),
    )
}
