//! Has the GPU mark the start and the end of each call in the ring.
//!
//! NCCL launches at the outermost `ncclGroupEnd`, so the end is marked after that. A marked call
//! can be followed with no CUDA call, also by the keeper and after the context has died.

use std::cell::{Cell, RefCell};

use rankwatch_core::types::call::{Op, Progress};
use rankwatch_ring::Flag;

use super::batch::{self, is_batching};
use super::{
    Code, IN_PROGRESS, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, SUCCESS, captures, comms,
    is_failure, strays,
};
use crate::hooks::cuda::{self, mark_end};
use crate::state::calls::{self, Active, Handle, Issued};
use crate::state::keeper;
use crate::sys::driver;

/// A call whose end is still to be marked.
#[derive(Clone, Copy)]
struct Started {
    handle: Handle,
    comm: usize,
    stream: usize,
}

thread_local! {
    /// A part of this batch was left out, so the batch must fail.
    static SPOILED: Cell<bool> = const { Cell::new(false) };
    static STARTED: RefCell<Vec<Started>> = const { RefCell::new(Vec::new()) };
    /// Sends and receives that the backend is saving up for one batch.
    static SAVED: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

fn mark_start(handle: Handle, comm: usize, stream: usize) {
    cuda::mark_start(handle, stream);
    STARTED.with_borrow_mut(|started| started.push(Started { handle, comm, stream }));
}

/// The call that this thread is in goes onto the stream.
pub fn start_current(comm: usize, stream: usize) {
    if let Some(active) = calls::current() {
        calls::note_issued(Issued::Queued);
        mark_start(active.handle, comm, stream);
    }
}

/// Nothing more is launched for the calls that this thread has started.
pub fn mark_ends() {
    STARTED.with_borrow_mut(|started| {
        started.drain(..).for_each(|call| mark_end(call.handle, call.stream));
    });
}

/// Marks the ends of what has been launched. The call that this thread is in may launch more.
fn finish(code: Code) {
    let current = calls::current().map(|active| active.handle.call_id);
    STARTED.with_borrow_mut(|started| {
        started.retain(|&Started { handle, comm, stream }| {
            if code == IN_PROGRESS {
                // SAFETY: this thread has just launched on it.
                unsafe { comms::await_launch(comm) };
            }
            let more_may_follow = Some(handle.call_id) == current;
            if is_failure(code) && !more_may_follow {
                handle.fail();
            } else if !more_may_follow {
                mark_end(handle, stream);
            }
            more_may_follow
        });
    });
    // Otherwise torch asks until NCCL is done, and may abort the communicator meanwhile.
    if code != IN_PROGRESS {
        strays::follow();
    }
}

pub fn launch(
    op: Op,
    (comm, stream): (usize, usize),
    buffers: &[usize],
    real: impl FnOnce() -> Code,
) -> Code {
    if keeper::get().is_none() {
        return real();
    }
    let simulated = batch::is_estimating();
    if calls::current().is_some() || SAVED.with_borrow(|saved| !saved.is_empty()) {
        comms::note_watched(comm);
    } else if !simulated && !is_started(comm) && comms::is_known(comm) {
        strays::begin(op, stream);
    }
    if !comms::admit(comm) {
        SPOILED.set(is_batching());
        if !is_batching() {
            strays::follow();
        }
        return if is_batching() { SUCCESS } else { REMOTE_ERROR };
    }
    let code = match calls::current() {
        Some(active) if active.issued == Issued::Nothing && !active.op.forms_a_group() => {
            launch_first(active, comm, stream, buffers, real)
        }
        Some(_) => real(),
        None => {
            start_saved(comm, stream);
            real()
        }
    };
    comms::note_result(code);
    if !is_batching() {
        finish(code);
    }
    code
}

/// The first launch of a call stands for all of it.
fn launch_first(
    active: Active,
    comm: usize,
    stream: usize,
    buffers: &[usize],
    real: impl FnOnce() -> Code,
) -> Code {
    let handle = active.handle;
    if driver::is_capturing(stream) {
        calls::note_issued(Issued::Captured);
        captures::note_captured(handle.group, u64::from(!is_transfer(active.op)));
        return real();
    }
    // A call that works in place names its buffer twice.
    let mut distinct = buffers.chunk_by(usize::eq).map(|same| same[0]);
    if !distinct.all(|buffer| buffer == 0 || driver::is_allocated(buffer)) {
        handle.slot().set(handle.call_id, Flag::BadBuffer, true);
    }
    start_current(comm, stream);
    let code = real();
    if matches!(code, INVALID_ARGUMENT | INVALID_USAGE) {
        // NCCL has refused the arguments, so the other ranks never hear of this call.
        calls::note_issued(Issued::Nothing);
        STARTED.with_borrow_mut(Vec::pop);
    }
    code
}

fn start_saved(comm: usize, stream: usize) {
    for handle in SAVED.take() {
        if driver::is_capturing(stream) {
            captures::note_captured(handle.group, 0);
            handle.advance(Progress::Done);
        } else {
            handle.advance(Progress::Queued);
            mark_start(handle, comm, stream);
        }
    }
}

fn is_started(comm: usize) -> bool {
    STARTED.with_borrow(|all| all.iter().any(|started| started.comm == comm))
}

fn is_transfer(op: Op) -> bool {
    matches!(op, Op::Send | Op::Recv)
}

/// The backend's method is about to return.
pub fn after_call() {
    let Some(active) = calls::current() else { return };
    if active.issued == Issued::Nothing && is_transfer(active.op) {
        calls::note_issued(Issued::Posted);
        SAVED.with_borrow_mut(|saved| saved.push(active.handle));
    }
    if !is_batching() {
        mark_ends();
    }
}

/// torch has asked how a communicator is doing.
pub fn note_state(state: Option<Code>) {
    if state != Some(IN_PROGRESS) && !is_batching() {
        strays::follow();
    }
}

pub fn start_batch(real: impl FnOnce() -> Code) -> Code {
    batch::enter();
    real()
}

pub fn end_batch(real: impl FnOnce() -> Code) -> Code {
    batch::leave();
    if is_batching() {
        return real();
    }
    batch::end_estimate();
    // NCCL connects here the first time, and waits for the peers to do so.
    let block = |blocked| {
        STARTED.with_borrow(|all| all.iter().for_each(|call| call.handle.set_blocked(blocked)))
    };
    block(true);
    let code = comms::note_result(real());
    block(false);
    finish(code);
    if SPOILED.take() { REMOTE_ERROR } else { code }
}
