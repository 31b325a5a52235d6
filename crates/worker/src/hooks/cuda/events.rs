//! Learns from CUDA events that work on a stream has ended.
//!
//! An event that is neither timed nor blocking holds up no other stream, but somebody has to ask
//! for it. A thread does so while any is pending, and so does the script after it has waited for
//! the GPU. The ring can thus lag the GPU by a few milliseconds, and never leads it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rankwatch_core::types::call::Progress;

use crate::state::calls::Handle;
use crate::state::gpu::{self, is_fatal};
use crate::state::unwatched;
use crate::sys::{driver, thread};

const EVERY: Duration = Duration::from_millis(4);
/// How long a thread that must stay out of the driver waits for a round.
const TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) enum Awaited {
    Call(Handle),
    Unwatched(unwatched::Work),
}

impl Awaited {
    fn end(self) {
        match self {
            Self::Call(handle) => handle.advance(Progress::Done),
            Self::Unwatched(work) => work.end(),
        }
    }
}

/// The events of one stream, which are reached in order.
struct Queue {
    context: usize,
    stream: usize,
    pending: VecDeque<(usize, Awaited)>,
}

#[derive(PartialEq, Eq)]
enum Thread {
    Unstarted,
    Polling,
    /// It sleeps until it is woken.
    Resting,
}

struct Events {
    queues: Vec<Queue>,
    /// Events to use again, each after its context.
    spare: Vec<(usize, usize)>,
    thread: Thread,
    stopped: bool,
}

struct Follower {
    events: Mutex<Events>,
    wake: Condvar,
    any_pending: AtomicBool,
    /// Apart from `events`, which is held inside the driver.
    rounds: (Mutex<u64>, Condvar),
}

static FOLLOWER: Follower = Follower {
    events: Mutex::new(Events {
        queues: Vec::new(),
        spare: Vec::new(),
        thread: Thread::Unstarted,
        stopped: false,
    }),
    wake: Condvar::new(),
    any_pending: AtomicBool::new(false),
    rounds: (Mutex::new(0), Condvar::new()),
};

/// Ends `awaited` once the stream has done what it has been given, or else hands it back.
pub(crate) fn follow(stream: usize, awaited: Awaited) -> Result<(), Awaited> {
    let (mut events, context) = (FOLLOWER.events.lock(), driver::current_context());
    if events.thread == Thread::Unstarted && thread::spawn("rankwatch-ends", run).is_ok() {
        events.thread = Thread::Polling;
    }
    let usable = events.thread != Thread::Unstarted && !events.stopped;
    let Some(event) = usable.then(|| events.record(context, stream)).flatten() else {
        return Err(awaited);
    };
    match events.queues.iter_mut().find(|queue| (queue.context, queue.stream) == (context, stream))
    {
        Some(queue) => queue.pending.push_back((event, awaited)),
        None => events.queues.push(Queue { context, stream, pending: [(event, awaited)].into() }),
    }
    FOLLOWER.any_pending.store(true, SeqCst);
    if std::mem::replace(&mut events.thread, Thread::Polling) == Thread::Resting {
        FOLLOWER.wake.notify_one();
    }
    Ok(())
}

/// Brings the ring up to date, on a thread that has just waited for the GPU.
pub(super) fn collect() {
    if FOLLOWER.any_pending.load(SeqCst) {
        driver::beside_captures(|| FOLLOWER.events.lock().collect(|_| {}));
    }
}

/// Brings the ring up to date, on a thread that must not hang if the driver does.
pub(crate) fn catch_up() {
    let mut rounds = FOLLOWER.rounds.0.lock();
    // A round that is under way may have looked too early.
    let enough = *rounds + 2;
    let lagging = |rounds: &mut u64| {
        FOLLOWER.wake.notify_one();
        *rounds < enough && FOLLOWER.any_pending.load(SeqCst)
    };
    FOLLOWER.rounds.1.wait_while_for(&mut rounds, lagging, TIMEOUT);
}

pub(super) fn stop() {
    catch_up();
    if let Some(mut events) = FOLLOWER.events.try_lock_for(TIMEOUT * 25) {
        events.stopped = true;
    }
}

impl Events {
    fn record(&mut self, context: usize, stream: usize) -> Option<usize> {
        let event = match self.spare.iter().rposition(|(owner, _)| *owner == context) {
            Some(index) => self.spare.swap_remove(index).1,
            None => driver::beside_captures(driver::new_plain_event).ok()?,
        };
        let recorded = driver::record(event, stream).is_ok();
        if !recorded {
            self.spare.push((context, event));
        }
        recorded.then_some(event)
    }

    fn collect(&mut self, enter: impl Fn(usize)) {
        for Queue { context, pending, .. } in &mut self.queues {
            enter(*context);
            while let Some((event, awaited)) = pending.pop_front() {
                match driver::query_event(event) {
                    0 => awaited.end(),
                    driver::NOT_READY => {
                        pending.push_front((event, awaited));
                        break;
                    }
                    // What was open when the context died stays so.
                    code if is_fatal(code) => {}
                    _ => {
                        gpu::go_blind();
                        awaited.end();
                    }
                }
                self.spare.push((*context, event));
            }
        }
        self.queues.retain(|queue| !queue.pending.is_empty());
        FOLLOWER.any_pending.store(!self.queues.is_empty(), SeqCst);
    }
}

fn run() {
    let mut events = FOLLOWER.events.lock();
    while !events.stopped {
        events.collect(driver::adopt_context);
        *FOLLOWER.rounds.0.lock() += 1;
        FOLLOWER.rounds.1.notify_all();
        events.thread = if events.queues.is_empty() { Thread::Resting } else { Thread::Polling };
        if events.thread == Thread::Resting {
            FOLLOWER.wake.wait(&mut events);
        }
        // After a rest too, or a script that waits for each call would wake this thread for each.
        FOLLOWER.wake.wait_for(&mut events, EVERY);
    }
}
