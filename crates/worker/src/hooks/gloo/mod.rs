//! Follows calls through Gloo, takes over their timeouts, and cancels them.
//!
//! Everything in Gloo waits in `waitSend` or `waitRecv`. To cancel, a waiter is woken and made to
//! wait again for no time. That times out, so Gloo itself closes the group's sockets and
//! fails all of its work.

mod event_loop;
pub mod exit;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::types::call::{Op, Progress};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::state::calls::{self, Handle, Issued};
use crate::state::{failures, keeper, threads};
use crate::sys::abi;
use crate::sys::patch::{Finally, Hook};

/// `std::chrono::milliseconds`.
type Millis = i64;
/// Asks Gloo for the group's timeout.
const UNSET: Millis = -1;
/// What `Work::wait` gets when the script names no timeout.
const NO_TIMEOUT: Millis = 0;
const TEN_YEARS: Millis = 10 * 365 * 86_400_000;

type ByAddress = Mutex<FxHashMap<usize, Handle>>;

struct Gloo {
    /// The `AsyncWork` objects of collectives, until they have run.
    works: ByAddress,
    /// The buffers of sends and receives, until they complete.
    buffers: ByAddress,
    /// Spares collectives the lock of `buffers`.
    buffer_count: AtomicUsize,
    waiters: Mutex<Vec<Waiter>>,
}

static GLOO: Gloo = Gloo {
    works: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)),
    buffers: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)),
    buffer_count: AtomicUsize::new(0),
    waiters: Mutex::new(Vec::new()),
};

thread_local! {
    /// The collective that this thread of Gloo's is running.
    static RUNNING: Cell<Option<Handle>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Send,
    Recv,
}

struct Waiter {
    buffer: usize,
    direction: Direction,
    handle: Handle,
}

pub fn cancel() {
    for waiter in GLOO.waiters.lock().iter().filter(|waiter| waiter.handle.group.is_cancelled()) {
        // SAFETY: a waiter keeps its buffer alive, and cannot leave while the list is locked.
        unsafe {
            match waiter.direction {
                Direction::Send => abi::gloo::abort_wait_send(waiter.buffer),
                Direction::Recv => abi::gloo::abort_wait_recv(waiter.buffer),
            }
        };
    }
}

fn with_buffers<T>(change: impl FnOnce(&mut FxHashMap<usize, Handle>) -> T) -> T {
    let mut buffers = GLOO.buffers.lock();
    let result = change(&mut buffers);
    GLOO.buffer_count.store(buffers.len(), Relaxed);
    result
}

fn has_buffers() -> bool {
    GLOO.buffer_count.load(Relaxed) > 0 && keeper::get().is_some()
}

fn finish_transfer(buffer: usize) {
    if let Some(handle) =
        has_buffers().then(|| with_buffers(|buffers| buffers.remove(&buffer))).flatten()
    {
        handle.advance(Progress::Done);
    }
}

/// # Safety
/// `buffer` must be the address of the `UnboundBuffer` on which `real` waits.
unsafe fn wait(
    buffer: usize,
    direction: Direction,
    timeout: Millis,
    real: impl Fn(Millis) -> bool,
) -> bool {
    let transfer = || has_buffers().then(|| GLOO.buffers.lock().get(&buffer).copied()).flatten();
    let collective = RUNNING.get();
    let Some(handle) = collective.or_else(transfer) else { return real(timeout) };
    let numbering = handle.group.numbering.lock();
    let limit = u64::try_from(timeout).map_or(numbering.timeout, Duration::from_millis);
    // Whether the timeout is the group's, which rankwatch enforces, or one that the script asked
    // for.
    let is_groups = match collective {
        Some(_) => {
            timeout == UNSET || limit == numbering.timeout || limit == numbering.first_timeout
        }
        None => timeout == UNSET && !(direction == Direction::Recv && numbering.leaves_receives),
    };
    drop(numbering);
    if collective.is_none() && timeout == UNSET {
        handle.advance(Progress::Running);
        handle.set_blocked(is_groups);
    }
    let began = (!is_groups).then(Instant::now);
    GLOO.waiters.lock().push(Waiter { buffer, direction, handle });
    let returned = Cell::new(false);
    let _leave = Finally(|| {
        GLOO.waiters
            .lock()
            .retain(|waiter| (waiter.buffer, waiter.direction) != (buffer, direction));
        if returned.get() {
            return;
        }
        let waited = began.map(|began| began.elapsed());
        let timed_out = waited.filter(|waited| *waited >= limit && !handle.group.is_cancelled());
        if let Some(waited) = timed_out {
            failures::announce_own_timeout(handle.call(), handle.group, waited);
        }
        match collective {
            Some(_) => {}
            None if timed_out.is_some() => handle.advance(Progress::Failed),
            None if timeout == UNSET => handle.fail(),
            None => {
                failures::note_timed_wait_failure();
                handle.advance(Progress::Failed);
            }
        }
    });
    let timeout = match is_groups {
        true if keeper::policy().intervenes() => TEN_YEARS,
        true => timeout,
        false => limit.as_millis() as Millis,
    };
    let mut completed = !handle.group.is_cancelled() && real(timeout);
    while !completed && handle.group.is_cancelled() {
        completed = event_loop::spin_during(|| real(0));
    }
    returned.set(true);
    completed
}

fn block_on<T>(handles: &[Handle], wait: impl FnOnce() -> T) -> T {
    handles.iter().for_each(|handle| handle.set_blocked(true));
    let _unblock = Finally(|| handles.iter().for_each(|handle| handle.set_blocked(false)));
    wait()
}

pub fn hooks() -> Vec<Hook> {
    vec![
        hook!(abi::gloo::ENQUEUE, |real, backend: usize, work: *const usize| -> () {
            if let Some(active) = calls::current() {
                active.handle.add_part();
                calls::note_issued(Issued::Queued);
                // SAFETY: the work is passed as a smart pointer, by reference.
                GLOO.works.lock().insert(unsafe { abi::pointee(work) }, active.handle);
            }
            real(backend, work);
        }),
        hook!(abi::gloo::EXECUTE, |real, work: *const usize| -> () {
            // SAFETY: the work is passed as a smart pointer, by reference.
            let address = unsafe { abi::pointee(work) };
            let handle = keeper::get().and_then(|_| {
                threads::adopt_helper();
                exit::enlist();
                GLOO.works.lock().get(&address).copied()
            });
            RUNNING.set(handle.inspect(|handle| handle.advance(Progress::Running)));
            let _forget = Finally(|| {
                handle.and_then(|_| GLOO.works.lock().remove(&address));
            });
            real(work);
        }),
        event_loop::hook(),
        // These two wake the script, so the record is brought up to date first.
        hook!(abi::gloo::FINISH, |real, work: usize| -> () {
            RUNNING.take().inspect(Handle::end_part);
            real(work);
        }),
        hook!(abi::gloo::FINISH_WITH_ERROR, |real, work: usize, error: usize| -> () {
            RUNNING.take().inspect(Handle::fail);
            real(work, error);
        }),
        hook!(abi::gloo::WORK_WAIT, |real, work: usize, timeout: Millis| -> bool {
            let watched = timeout == NO_TIMEOUT && keeper::get().is_some();
            let handle = watched.then(|| GLOO.works.lock().get(&work).copied()).flatten();
            block_on(handle.as_slice(), || real(work, timeout))
        }),
        // DDP waits here for the calls that it has made from C++, and so with no call site.
        hook!(abi::gloo::FINALIZE_BACKWARD, |real, reducer: usize| -> () {
            let is_ddps = |handle: &Handle| {
                handle.thread() == threads::issuer()
                    && handle.call().is_some_and(|call| call.site == 0)
            };
            let buckets = keeper::get()
                .map(|_| GLOO.works.lock().values().copied().filter(is_ddps).collect::<Vec<_>>());
            block_on(&buckets.unwrap_or_default(), || real(reducer));
        }),
        hook!(abi::gloo::NEW_BUFFER, |real,
                                      buffer: usize,
                                      context: usize,
                                      data: usize,
                                      size: usize|
         -> () {
            // The script has dropped the transfer that last had this address.
            finish_transfer(buffer);
            if let Some(active) =
                calls::current().filter(|active| matches!(active.op, Op::Send | Op::Recv))
            {
                calls::note_issued(Issued::Posted);
                with_buffers(|buffers| buffers.insert(buffer, active.handle));
            }
            real(buffer, context, data, size);
        }),
        hook!(abi::gloo::SEND_COMPLETED, |real, buffer: usize, peer: c_int| -> () {
            finish_transfer(buffer);
            real(buffer, peer);
        }),
        hook!(abi::gloo::RECV_COMPLETED, |real, buffer: usize, peer: c_int| -> () {
            finish_transfer(buffer);
            real(buffer, peer);
        }),
        hook!(abi::gloo::WAIT_SEND, |real, buffer: usize, peer: usize, timeout: Millis| -> bool {
            // SAFETY: this is a method of that buffer.
            unsafe { wait(buffer, Direction::Send, timeout, |timeout| real(buffer, peer, timeout)) }
        }),
        hook!(abi::gloo::WAIT_RECV, |real, buffer: usize, peer: usize, timeout: Millis| -> bool {
            // SAFETY: this is a method of that buffer.
            unsafe { wait(buffer, Direction::Recv, timeout, |timeout| real(buffer, peer, timeout)) }
        }),
    ]
}
