//! Speeds up Gloo's event loop while sockets are being closed.
//!
//! Gloo waits for a turn of the loop for each socket that it closes, and an idle loop turns every
//! 10 ms. So a bell wakes the loops, and they spin until the closing is done.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use libc::epoll_event;

use crate::state::keeper;
use crate::sys::patch::{Finally, Hook};

/// How long a loop sleeps when nothing happens.
const TICK_MS: c_int = 10;
/// How many events it takes at once. The other loops in torch differ in one of the two.
const CAPACITY: c_int = 64;
const SPIN: Duration = Duration::from_micros(20);
/// Marks the bell's events. Gloo marks its own with the address of a handler.
const RUNG: u64 = u64::MAX;

/// How many threads are making Gloo close its sockets.
static CLOSING: AtomicUsize = AtomicUsize::new(0);
/// An `eventfd`, or -1. Nobody reads it: each write is an edge for every loop.
static BELL: LazyLock<c_int> = LazyLock::new(|| {
    // SAFETY: makes a descriptor, and touches no memory.
    unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) }
});

thread_local! {
    /// Whether the loop that this thread runs hears the bell.
    static HAS_BELL: Cell<bool> = const { Cell::new(false) };
}

pub fn spin_during<T>(closing: impl FnOnce() -> T) -> T {
    CLOSING.fetch_add(1, SeqCst);
    let _closed = Finally(|| {
        CLOSING.fetch_sub(1, SeqCst);
    });
    // SAFETY: the descriptor is never closed.
    unsafe { libc::eventfd_write(*BELL, 1) };
    closing()
}

/// If this fails, the loop is only late by one tick.
fn hang_bell(poll: c_int) {
    let mut event = epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: RUNG };
    // SAFETY: the event is a local.
    unsafe { libc::epoll_ctl(poll, libc::EPOLL_CTL_ADD, *BELL, &mut event) };
}

/// Takes the bell's event out, and returns how many are left.
fn silence(events: &mut [epoll_event]) -> usize {
    let Some(index) = events.iter().position(|event| { event.u64 } == RUNG) else {
        return events.len();
    };
    events[index..].rotate_left(1);
    events.len() - 1
}

pub fn hook() -> Hook {
    hook!("epoll_wait", |real,
                         poll: c_int,
                         events: *mut epoll_event,
                         most: c_int,
                         ms: c_int|
     -> c_int {
        let is_loop = (ms, most) == (TICK_MS, CAPACITY);
        if is_loop && keeper::get().is_some() && !HAS_BELL.replace(true) {
            hang_bell(poll);
        }
        let spins = is_loop && CLOSING.load(SeqCst) > 0;
        if spins {
            std::thread::sleep(SPIN);
        }
        match real(poll, events, most, if spins { 0 } else { ms }) {
            count @ 1.. if is_loop => {
                // SAFETY: the kernel has filled this many events.
                silence(unsafe { std::slice::from_raw_parts_mut(events, count as usize) }) as c_int
            }
            count => count,
        }
    })
}
