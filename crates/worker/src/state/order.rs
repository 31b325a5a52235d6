//! Gives `commit()` its place among the collectives of the thread that commits.

use parking_lot::Mutex;

use super::threads;
use crate::sys::thread;

struct Order {
    /// The thread that made the State, or the last commit.
    thread: u64,
    /// Groups of this era have seen `commits` commits.
    era: u32,
    commits: u32,
}

static ORDER: Mutex<Order> = Mutex::new(Order { thread: 0, era: 0, commits: 0 });

pub fn note_state() {
    ORDER.lock().thread = thread::current();
}

pub fn note_commit(era: u32) {
    let mut order = ORDER.lock();
    let commits = if order.era == era { order.commits.wrapping_add(1) } else { 1 };
    *order = Order { thread: thread::current(), era, commits };
}

/// How many commits come before a collective that is made now, unless another thread makes it.
pub(crate) fn commits_before(era: u32) -> Option<u32> {
    let order = ORDER.lock();
    let commits = if order.era == era { order.commits } else { 0 };
    (order.thread != 0 && threads::works_for(order.thread)).then_some(commits)
}
