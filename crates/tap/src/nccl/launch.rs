//! Has the GPU mark the start and the end of each call in the ring.
//!
//! NCCL launches at the outermost `ncclGroupEnd`, so the end is marked after that. A marked call
//! can be followed with no CUDA call, also by the keeper and after the context has died.

use std::cell::{Cell, RefCell};

use parking_lot::Mutex;
use rankwatch_core::call::{Op, Progress, Route, Signature};
use rankwatch_ring::Flag;

use super::{
    Code, IN_PROGRESS, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, SUCCESS, comms, is_failure,
};
use crate::calls::{self, Handle, Issued};
use crate::cuda::{self, driver};
use crate::groups::Group;
use crate::hook::Finally;
use crate::keeper;

/// A call whose end is still to be marked.
#[derive(Clone, Copy)]
struct Started {
    handle: Handle,
    comm: usize,
    stream: usize,
}

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// A part of this batch was left out, so the batch must fail.
    static SPOILED: Cell<bool> = const { Cell::new(false) };
    static STARTED: RefCell<Vec<Started>> = const { RefCell::new(Vec::new()) };
    /// Sends and receives that the backend is saving up for one batch.
    static SAVED: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// The last group of which a call went into a CUDA graph.
static CAPTURED: Mutex<Option<&'static Group>> = Mutex::new(None);

pub fn is_batching() -> bool {
    DEPTH.get() > 0
}

fn mark(handle: Handle, which: usize, stream: usize) {
    if !cuda::mark(stream, handle.slot().marks()[which], handle.ticket as u32) {
        handle.advance(Progress::Done);
    }
}

fn start(handle: Handle, comm: usize, stream: usize) {
    handle.slot().set_stream(handle.ticket, stream as u64);
    mark(handle, 0, stream);
    STARTED.with_borrow_mut(|started| started.push(Started { handle, comm, stream }));
}

/// Marks the ends of what has been launched. The call that this thread is in may launch more.
fn finish(code: Code) {
    let current = calls::current().map(|active| active.handle.ticket);
    STARTED.with_borrow_mut(|started| {
        started.retain(|&Started { handle, comm, stream }| {
            if code == IN_PROGRESS {
                comms::await_launch(comm);
            }
            let more_may_follow = Some(handle.ticket) == current;
            if is_failure(code) && !more_may_follow {
                handle.fail();
            } else if !more_may_follow {
                mark(handle, 1, stream);
            }
            more_may_follow
        });
    });
}

pub fn launch(comm: usize, stream: usize, buffers: &[usize], real: impl FnOnce() -> Code) -> Code {
    if keeper::get().is_none() {
        return real();
    }
    if !comms::admit(comm) {
        SPOILED.set(is_batching());
        return if is_batching() { SUCCESS } else { REMOTE_ERROR };
    }
    let mut is_first = false;
    match calls::current() {
        Some(active) if active.op.forms_a_group() => {}
        Some(active) => {
            let handle = active.handle;
            if active.issued == Issued::Nothing && driver::is_capturing(stream) {
                calls::note_issued(Issued::Captured);
                *CAPTURED.lock() = Some(handle.group);
            } else if active.issued == Issued::Nothing {
                is_first = true;
                calls::note_issued(Issued::Queued);
                if !buffers.iter().all(|&buffer| buffer == 0 || driver::is_allocated(buffer)) {
                    handle.slot().set(handle.ticket, Flag::BadBuffer, true);
                }
                start(handle, comm, stream);
            }
        }
        None => {
            for handle in SAVED.take() {
                if driver::is_capturing(stream) {
                    handle.advance(Progress::Done);
                } else {
                    handle.advance(Progress::Queued);
                    start(handle, comm, stream);
                }
            }
        }
    }
    let code = comms::note_result(real());
    if is_first && matches!(code, INVALID_ARGUMENT | INVALID_USAGE) {
        // NCCL has refused the arguments, so the other ranks never hear of this call.
        calls::note_issued(Issued::Nothing);
        STARTED.with_borrow_mut(Vec::pop);
    }
    if !is_batching() {
        finish(code);
    }
    code
}

/// The backend's method is about to return.
pub fn after_call() {
    let Some(active) = calls::current() else { return };
    if active.issued == Issued::Nothing && matches!(active.op, Op::Send | Op::Recv) {
        calls::note_issued(Issued::Posted);
        SAVED.with_borrow_mut(|saved| saved.push(active.handle));
    }
    if !is_batching() {
        STARTED.with_borrow_mut(|started| {
            started.drain(..).for_each(|it| mark(it.handle, 1, it.stream));
        });
    }
}

pub fn start_batch(real: impl FnOnce() -> Code) -> Code {
    DEPTH.set(DEPTH.get() + 1);
    real()
}

pub fn end_batch(real: impl FnOnce() -> Code) -> Code {
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if is_batching() {
        return real();
    }
    // NCCL connects here the first time, and waits for the peers to do so.
    let block = |blocked| {
        STARTED.with_borrow(|all| all.iter().for_each(|it| it.handle.set_blocked(blocked)))
    };
    block(true);
    let code = comms::note_result(real());
    block(false);
    finish(code);
    if SPOILED.take() { REMOTE_ERROR } else { code }
}

/// Launches a CUDA graph. Once any graph holds a collective, each replay counts as a call, so
/// that a cancel taints the rank. False if the graph may not run.
pub fn replay(stream: usize, real: impl FnOnce()) -> bool {
    let group =
        CAPTURED.lock().filter(|_| calls::current().is_none() && !driver::is_capturing(stream));
    let Some(group) = group.filter(|group| !group.is_cancelled() || crate::fault::is_open()) else {
        real();
        return true;
    };
    if calls::enter(group, Route::All, Signature::bare(Op::GraphReplay), false).is_err() {
        return false;
    }
    let _leave = Finally(|| calls::leave(true));
    if let Some(active) = calls::current() {
        calls::note_issued(Issued::Queued);
        start(active.handle, 0, stream);
    }
    real();
    after_call();
    true
}
