//! The life of a communicator, and how it is cancelled.
//!
//! `ncclCommAbort` raises the flag that ends kernels and connection attempts, and queues the
//! clean-up. Inside `ncclGroupStart`, that clean-up waits for `ncclGroupEnd`. So a thread of ours
//! aborts the communicator within a group, and ends the group only once torch has let go of the
//! handle. Unlike `ncclCommRevoke`, this is in every supported NCCL, works while a communicator
//! is still connecting, and leaves the flag up for kernels that a graph launches later.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Acquire, Relaxed, SeqCst},
};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use rankwatch_core::protocol::worker_message::FromWorker;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Code, IN_PROGRESS, REMOTE_ERROR, SUCCESS, is_failure};
use crate::hooks::cuda;
use crate::state::{calls, fault, gpu, groups, keeper};
use crate::sys::{driver, thread};

/// How long a new communicator, or the exit, waits for old ones to be cleaned up. That takes half
/// a second, or for ever if a CUDA graph still uses one.
const CLEAN_UP: Duration = Duration::from_secs(3);
/// How long the error of an unwatched communicator is kept from torch, in case a fault explains it.
const BRIEF: Duration = Duration::from_millis(300);

late_bound! { c"libtorch_cuda.so";
    ncclGroupStart() -> Code;
    ncclGroupEnd() -> Code;
    ncclCommAbort(comm: usize) -> Code;
    ncclCommGetAsyncError(comm: usize, error: *mut Code) -> Code;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    /// NCCL stores the handle at this address while it connects.
    Connecting(usize),
    Held(usize),
    /// torch has destroyed it, or never got it.
    Released {
        clean_up: bool,
    },
}

struct Comm {
    life: Mutex<Life>,
    changed: Condvar,
    generation: u32,
    context: usize,
    cancelled: AtomicBool,
    /// It has finished connecting, so an error is no longer the caller's to see.
    ready: AtomicBool,
    error_reported: AtomicBool,
    /// A watched call has used it, so its errors are for the keepers to explain.
    watched: AtomicBool,
    /// It was aborted in a group that never ends, so it is never cleaned up.
    leaked: AtomicBool,
}

struct Comms {
    by_handle: RwLock<FxHashMap<usize, Arc<Comm>>>,
    connecting: Mutex<Vec<Arc<Comm>>>,
    /// Where NCCL is still to store the handle of a child that does not block, and the child's
    /// generation.
    awaited: Mutex<Vec<(usize, u32)>>,
    cleaning: AtomicUsize,
    exiting: AtomicBool,
}

static COMMS: Comms = Comms {
    by_handle: RwLock::new(FxHashMap::with_hasher(FxBuildHasher)),
    connecting: Mutex::new(Vec::new()),
    awaited: Mutex::new(Vec::new()),
    cleaning: AtomicUsize::new(0),
    exiting: AtomicBool::new(false),
};

impl Comm {
    fn new(life: Life, generation: u32) -> Arc<Self> {
        Arc::new(Self {
            life: Mutex::new(life),
            changed: Condvar::new(),
            generation,
            context: driver::current_context(),
            cancelled: false.into(),
            ready: false.into(),
            error_reported: false.into(),
            watched: false.into(),
            leaked: false.into(),
        })
    }

    fn set(&self, life: Life) {
        *self.life.lock() = life;
        self.changed.notify_all();
    }

    /// False if it has to be aborted, and no thread could be started for that.
    fn cancel_if_old(self: &Arc<Self>) -> bool {
        if self.generation >= groups::generation() || self.cancelled.swap(true, SeqCst) {
            return true;
        }
        tracing::debug!(generation = self.generation, "aborting a communicator");
        let comm = self.clone();
        let started = thread::spawn("rankwatch-abort", move || comm.abort_and_clean_up()).is_ok();
        if !started {
            self.leak();
        }
        started
    }

    fn leak(&self) {
        let mut life = self.life.lock();
        self.leaked.store(true, SeqCst);
        if *life == (Life::Released { clean_up: true }) {
            *life = Life::Released { clean_up: false };
            COMMS.cleaning.fetch_sub(1, SeqCst);
        }
    }

    /// Leaves an NCCL group open on this thread. False if torch had let go of the handle first.
    fn abort(&self, life: &mut MutexGuard<Life>) -> bool {
        let handle = loop {
            match **life {
                Life::Held(handle) => break handle,
                Life::Released { .. } => return false,
                Life::Connecting(place) => {
                    // SAFETY: `connect` needs the lock before it lets go of the place.
                    match unsafe { handle_at(place) } {
                        0 => drop(self.changed.wait_for(life, Duration::from_millis(1))),
                        handle => break handle,
                    }
                }
            }
        };
        // SAFETY: only the end of this group frees a cancelled communicator.
        unsafe { (ncclGroupStart(), ncclCommAbort(handle)) };
        true
    }

    fn abort_and_clean_up(&self) {
        driver::adopt_context(self.context);
        let mut life = self.life.lock();
        let aborted = self.abort(&mut life);
        self.changed.wait_while(&mut life, |life| !matches!(life, Life::Released { .. }));
        let clean_up = *life == Life::Released { clean_up: true };
        drop(life);
        if clean_up && aborted {
            // SAFETY: torch is done with the handle.
            unsafe { ncclGroupEnd() };
        }
        COMMS.cleaning.fetch_sub(clean_up.into(), SeqCst);
    }
}

/// # Safety
/// `place` must be where NCCL has been told to store a handle.
unsafe fn handle_at(place: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { AtomicUsize::from_ptr(place as *mut usize) }.load(Acquire)
}

/// Called on the watchdog thread. That makes no other NCCL call, so it can keep a group open.
pub fn cancel() {
    let mut all = COMMS.connecting.lock().clone();
    all.extend(COMMS.by_handle.read().values().cloned());
    for comm in all.iter().filter(|comm| !comm.cancel_if_old()) {
        comm.abort(&mut comm.life.lock());
    }
}

fn await_clean_ups() {
    let deadline = Instant::now() + CLEAN_UP;
    while COMMS.cleaning.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn wind_down() {
    COMMS.exiting.store(true, SeqCst);
    await_clean_ups();
}

fn find(handle: usize) -> Option<Arc<Comm>> {
    keeper::get()?;
    // A new child can have the address of a communicator that was cancelled and is still on record.
    let mut awaited = COMMS.awaited.lock();
    // SAFETY: torch keeps the place until NCCL has filled it, and then as long as the child.
    let is_it = |&(place, _): &(usize, u32)| handle != 0 && unsafe { handle_at(place) } == handle;
    if let Some(index) = awaited.iter().position(is_it) {
        let (_, generation) = awaited.swap_remove(index);
        register(handle, Comm::new(Life::Held(handle), generation), IN_PROGRESS);
    }
    drop(awaited);
    COMMS.by_handle.read().get(&handle).cloned()
}

fn register(handle: usize, comm: Arc<Comm>, code: Code) {
    comm.ready.store(code == SUCCESS, SeqCst);
    COMMS.by_handle.write().insert(handle, comm.clone());
    // Nothing is launched on it once it is cancelled, so it can do without the abort.
    comm.cancel_if_old();
}

/// A watched call launches on this communicator. One that is older than the hooks becomes known
/// here.
pub fn note_watched(handle: usize) {
    let comm = find(handle).unwrap_or_else(|| {
        let comm = Comm::new(Life::Held(handle), groups::generation());
        register(handle, comm.clone(), SUCCESS);
        comm
    });
    comm.watched.store(true, Relaxed);
    comm.ready.store(true, Relaxed);
}

/// Whether a fault would abort this communicator.
pub fn is_known(handle: usize) -> bool {
    find(handle).is_some()
}

/// Whether work may be launched on this communicator.
pub fn admit(handle: usize) -> bool {
    find(handle)
        .is_none_or(|comm| comm.generation == groups::generation() && !comm.cancelled.load(SeqCst))
}

pub fn note_result(code: Code) -> Code {
    if let Some(active) = calls::current().filter(|_| is_failure(code)) {
        cuda::check();
        active.handle.note_failure();
    }
    code
}

/// The generation of a new communicator, or `None` if its group is cancelled already.
fn prepare() -> Option<u32> {
    // Cleaning up waits for the whole GPU, which a new communicator's kernel could hold for ever.
    await_clean_ups();
    let generation = groups::generation();
    calls::current().is_none_or(|active| !active.handle.group.is_cancelled()).then_some(generation)
}

/// # Safety
/// `place` must be null, or where NCCL stores the handle.
pub unsafe fn connect(place: *mut usize, real: impl FnOnce() -> Code) -> Code {
    if keeper::get().is_none() || place.is_null() {
        return real();
    }
    let Some(generation) = prepare() else { return REMOTE_ERROR };
    // SAFETY: the caller has given this place for the handle.
    let cell = unsafe { AtomicUsize::from_ptr(place) };
    cell.store(0, SeqCst);
    let comm = Comm::new(Life::Connecting(place as usize), generation);
    COMMS.connecting.lock().push(comm.clone());
    let code = if comm.cancel_if_old() { note_result(real()) } else { REMOTE_ERROR };
    match cell.load(Acquire) {
        handle if handle != 0 && matches!(code, SUCCESS | IN_PROGRESS) => {
            comm.set(Life::Held(handle));
            register(handle, comm.clone(), code);
        }
        handle => {
            comm.set(Life::Released { clean_up: false });
            if comm.cancelled.load(SeqCst) {
                register(handle, comm.clone(), code);
            }
        }
    }
    COMMS.connecting.lock().retain(|other| !Arc::ptr_eq(other, &comm));
    code
}

/// `place` is where the child's handle goes, if this rank gets one.
///
/// # Safety
/// NCCL must have been given `place`, and it must last until NCCL has filled it.
pub unsafe fn derive(
    parent: usize,
    place: Option<*mut usize>,
    real: impl FnOnce() -> Code,
) -> Code {
    if keeper::get().is_none() || place.is_some_and(<*mut usize>::is_null) {
        return real();
    }
    if parent != 0 && calls::current().is_some() && find(parent).is_none() {
        note_watched(parent);
    }
    let Some(generation) = prepare().filter(|_| parent == 0 || admit(parent)) else {
        return REMOTE_ERROR;
    };
    let code = note_result(real());
    if let Some(place) = place.filter(|_| matches!(code, SUCCESS | IN_PROGRESS)) {
        // SAFETY: NCCL has stored a handle or null here.
        match unsafe { handle_at(place as usize) } {
            0 => COMMS.awaited.lock().push((place as usize, generation)),
            handle => register(handle, Comm::new(Life::Held(handle), generation), code),
        }
    }
    code
}

pub fn unless_cancelled(handle: usize, instead: Code, real: impl FnOnce() -> Code) -> Code {
    let comm = find(handle);
    let cancelled = || comm.as_ref().is_some_and(|comm| comm.cancelled.load(SeqCst));
    if cancelled() || (comm.is_some() && gpu::is_dead()) {
        return instead;
    }
    let code = real();
    if cancelled() { instead } else { code }
}

pub fn free(handle: usize, real: impl FnOnce() -> Code) -> Code {
    let Some(comm) = find(handle) else { return real() };
    // From here on no cancel may begin, as it would touch freed memory.
    let cancelled = comm.cancelled.swap(true, SeqCst);
    // With a dead context, or while CUDA shuts down, the clean-up hangs or crashes.
    let too_late = cancelled && COMMS.exiting.load(SeqCst);
    let can_clean_up = !gpu::is_dead() && !too_late;
    if !cancelled && can_clean_up {
        COMMS.by_handle.write().remove(&handle);
        return real();
    }
    let mut life = comm.life.lock();
    if !matches!(*life, Life::Released { .. }) {
        let clean_up = can_clean_up && !comm.leaked.load(SeqCst);
        COMMS.cleaning.fetch_add(clean_up.into(), SeqCst);
        *life = Life::Released { clean_up };
        comm.changed.notify_all();
    }
    SUCCESS
}

/// Keeps errors from torch's watchdog, which would abort the process, and tells the keeper.
///
/// # Safety
/// `error` must be null, or the place for the answer.
pub unsafe fn async_error(handle: usize, error: *mut Code, real: impl FnOnce() -> Code) -> Code {
    let Some(comm) = find(handle).filter(|_| !error.is_null()) else { return real() };
    // SAFETY: the caller has given this place for the answer.
    let (read, write) = (|| unsafe { *error }, |code| unsafe { *error = code });
    if comm.cancelled.load(SeqCst) {
        write(SUCCESS);
        return SUCCESS;
    }
    let code = real();
    let found = read();
    if code != SUCCESS || found == IN_PROGRESS {
        return code;
    }
    if found == SUCCESS {
        comm.ready.store(true, SeqCst);
    } else if !comm.ready.load(SeqCst) {
        note_result(found);
    } else if cuda::check() {
        write(SUCCESS);
    } else if !comm.watched.load(SeqCst) {
        // Its owner may count on the error, as torchft does.
        let first = !comm.error_reported.swap(true, SeqCst);
        if first && fault::await_until(BRIEF, || comm.generation < groups::generation()) {
            write(SUCCESS);
        }
    } else {
        if let Some(call) =
            calls::oldest_on_gpu().filter(|_| !comm.error_reported.swap(true, SeqCst))
        {
            let text = format!("NCCL reports the asynchronous error {found}");
            keeper::tell(&FromWorker::BackendError { call, text });
        }
        if keeper::policy().intervenes() && !gpu::is_blind() {
            write(SUCCESS);
        }
    }
    code
}

/// Waits until a communicator that does not block has launched what it was given.
///
/// # Safety
/// `handle` must be a communicator that this thread is using.
pub unsafe fn await_launch(handle: usize) {
    let mut state = IN_PROGRESS;
    while admit(handle)
        // SAFETY: the caller is using this communicator.
        && unsafe { ncclCommGetAsyncError(handle, &mut state) } == Some(SUCCESS)
        && state == IN_PROGRESS
    {
        std::thread::yield_now();
    }
}
