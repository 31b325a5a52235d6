//! Gives `commit()` its place among the collectives of the thread that commits.

use parking_lot::Mutex;

use super::{RUNTIME, threads};
use crate::sys::thread;

struct Order {
    /// The thread that made the State, or the last commit.
    thread: u64,
    /// Groups of this generation have seen `commits` commits.
    generation: u32,
    commits: u32,
}

pub(crate) struct CommitOrder {
    last: Mutex<Order>,
}

impl CommitOrder {
    pub(super) const fn new() -> Self {
        Self { last: Mutex::new(Order { thread: 0, generation: 0, commits: 0 }) }
    }
}

pub fn note_state() {
    RUNTIME.order.last.lock().thread = thread::current();
}

pub fn note_commit(generation: u32) {
    let mut order = RUNTIME.order.last.lock();
    let commits = if order.generation == generation { order.commits.wrapping_add(1) } else { 1 };
    *order = Order { thread: thread::current(), generation, commits };
}

/// How many commits come before a collective that is made now, unless another thread makes it.
pub(crate) fn commits_before(generation: u32) -> Option<u32> {
    let order = RUNTIME.order.last.lock();
    let commits = if order.generation == generation { order.commits } else { 0 };
    (order.thread != 0 && threads::works_for(order.thread)).then_some(commits)
}
