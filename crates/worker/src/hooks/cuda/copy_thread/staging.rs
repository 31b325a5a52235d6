//! The GPU memory in which a commit waits for its copy to the host.
//!
//! It comes from the driver and not from torch's allocator, so that it can be freed from inside
//! that allocator, with no GIL, when the script needs the room.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::state::gpu::{self, Holder};
use crate::sys::driver;

/// The thread that fills a buffer may need a lock that the one in want of memory holds.
const FILLING_TIMEOUT: Duration = Duration::from_secs(1);

static HELD: Mutex<Vec<Arc<Staging>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Idle,
    /// This thread is queuing copies into the buffer.
    Filling(ThreadId),
    /// The copy thread is yet to read it.
    Carrying,
    Freed,
}

pub struct Staging {
    pub address: usize,
    context: usize,
    state: Mutex<Use>,
    changed: Condvar,
}

impl Staging {
    /// In the context that is current on this thread. `None` if there is no room.
    pub fn allocate(size: usize) -> Option<Arc<Self>> {
        let staging = Arc::new(Self {
            address: driver::allocate(size).ok()?,
            context: driver::current_context(),
            state: Mutex::new(Use::Idle),
            changed: Condvar::new(),
        });
        change_held(|held| held.push(Arc::clone(&staging)));
        Some(staging)
    }

    /// Keeps the buffer for this thread to fill. False if it has been freed.
    pub fn begin_filling(&self) -> bool {
        self.change(|now| now != Use::Freed, Use::Filling(thread::current().id()))
    }

    pub fn end_filling(&self) {
        self.change(|now| matches!(now, Use::Filling(_)), Use::Idle);
    }

    pub(super) fn begin_carrying(&self) {
        self.change(|now| now != Use::Freed, Use::Carrying);
    }

    pub(super) fn end_carrying(&self) {
        self.change(|now| now == Use::Carrying, Use::Idle);
    }

    fn change(&self, applies: impl Fn(Use) -> bool, next: Use) -> bool {
        let mut state = self.state.lock();
        let applies = applies(*state);
        if applies {
            *state = next;
            self.changed.notify_all();
        }
        applies
    }

    /// Frees the buffer once its commit has reached the host. False if it is still in use.
    pub fn release(&self) -> bool {
        let deadline = Instant::now() + FILLING_TIMEOUT;
        let mut state = self.state.lock();
        loop {
            match *state {
                Use::Freed => return true,
                Use::Idle => break,
                Use::Carrying => self.changed.wait(&mut state),
                Use::Filling(filler) => {
                    if filler == thread::current().id() || Instant::now() >= deadline {
                        return false;
                    }
                    self.changed.wait_until(&mut state, deadline);
                }
            }
        }
        // SAFETY: the buffer is idle, and the lock keeps it so.
        unsafe { driver::free(self.address) };
        tracing::debug!("freed a staging buffer");
        *state = Use::Freed;
        change_held(|held| held.retain(|other| !std::ptr::eq(&**other, self)));
        true
    }
}

fn change_held(change: impl FnOnce(&mut Vec<Arc<Staging>>)) {
    let mut held = HELD.lock();
    change(&mut held);
    gpu::note_holding(Holder::Staging, !held.is_empty());
}

/// Frees what is held in this thread's context, and says whether that was anything.
pub(super) fn make_room() -> bool {
    let (context, held) = (driver::current_context(), HELD.lock().clone());
    held.iter().filter(|staging| staging.context == context && staging.release()).count() > 0
}
