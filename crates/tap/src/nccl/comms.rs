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
    Ordering::{Acquire, SeqCst},
};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use rankwatch_core::worker_message::FromWorker;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Code, IN_PROGRESS, REMOTE_ERROR, SUCCESS, is_failure};
use crate::cuda::{self, driver};
use crate::{calls, errors, groups, keeper, threads};

/// How long a new communicator, or the exit, waits for old ones to be cleaned up. That takes half
/// a second, or for ever if a CUDA graph still uses one.
const CLEAN_UP: Duration = Duration::from_secs(3);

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
    era: u32,
    context: usize,
    cancelled: AtomicBool,
    /// It has finished connecting, so an error is no longer the caller's to see.
    ready: AtomicBool,
    error_reported: AtomicBool,
}

static BY_HANDLE: RwLock<FxHashMap<usize, Arc<Comm>>> =
    RwLock::new(FxHashMap::with_hasher(FxBuildHasher));
static CONNECTING: Mutex<Vec<Arc<Comm>>> = Mutex::new(Vec::new());
static CLEANING: AtomicUsize = AtomicUsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

impl Comm {
    fn new(life: Life, era: u32) -> Arc<Self> {
        Arc::new(Self {
            life: Mutex::new(life),
            changed: Condvar::new(),
            era,
            context: driver::current_context(),
            cancelled: false.into(),
            ready: false.into(),
            error_reported: false.into(),
        })
    }

    fn set(&self, life: Life) {
        *self.life.lock() = life;
        self.changed.notify_all();
    }

    fn cancel_if_old(self: &Arc<Self>) {
        if self.era < groups::era() && !self.cancelled.swap(true, SeqCst) {
            let comm = self.clone();
            let _ = threads::spawn("rankwatch-abort", move || comm.abort());
        }
    }

    fn abort(&self) {
        driver::adopt_context(self.context);
        let mut life = self.life.lock();
        let handle = loop {
            match *life {
                Life::Held(handle) => break handle,
                Life::Released { clean_up } => {
                    CLEANING.fetch_sub(clean_up.into(), SeqCst);
                    return;
                }
                Life::Connecting(place) => {
                    // SAFETY: `connect` needs the lock before it lets go of the place.
                    match unsafe { AtomicUsize::from_ptr(place as *mut usize) }.load(Acquire) {
                        0 => drop(self.changed.wait_for(&mut life, Duration::from_millis(1))),
                        handle => break handle,
                    }
                }
            }
        };
        // SAFETY: only the end of this group frees a cancelled communicator.
        unsafe { (ncclGroupStart(), ncclCommAbort(handle)) };
        self.changed.wait_while(&mut life, |life| !matches!(life, Life::Released { .. }));
        let clean_up = *life == Life::Released { clean_up: true };
        drop(life);
        if clean_up {
            // SAFETY: torch is done with the handle.
            unsafe { ncclGroupEnd() };
            CLEANING.fetch_sub(1, SeqCst);
        }
    }
}

pub fn cancel() {
    CONNECTING.lock().iter().for_each(Comm::cancel_if_old);
    BY_HANDLE.read().values().for_each(Comm::cancel_if_old);
}

fn await_clean_ups() {
    let deadline = Instant::now() + CLEAN_UP;
    while CLEANING.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn wind_down() {
    EXITING.store(true, SeqCst);
    await_clean_ups();
}

fn find(handle: usize) -> Option<Arc<Comm>> {
    keeper::get().and_then(|_| BY_HANDLE.read().get(&handle).cloned())
}

fn register(handle: usize, comm: Arc<Comm>, code: Code) {
    comm.ready.store(code == SUCCESS, SeqCst);
    BY_HANDLE.write().insert(handle, comm.clone());
    comm.cancel_if_old();
}

/// Whether work may be launched on this communicator. One that was made without waiting for its
/// handle becomes known here.
pub fn admit(handle: usize) -> bool {
    let known = BY_HANDLE.read().get(&handle).map(|comm| !comm.cancelled.load(SeqCst));
    if known.is_none() && calls::current().is_some() {
        register(handle, Comm::new(Life::Held(handle), groups::era()), SUCCESS);
    }
    known.unwrap_or(true)
}

pub fn note_result(code: Code) -> Code {
    if let Some(active) = calls::current().filter(|_| is_failure(code)) {
        cuda::check();
        errors::note_failure(active.handle);
    }
    code
}

/// The era of a new communicator, or `None` if its group is cancelled already.
fn prepare() -> Option<u32> {
    // Cleaning up waits for the whole GPU, which a new communicator's kernel could hold for ever.
    await_clean_ups();
    let era = groups::era();
    calls::current().is_none_or(|active| !active.handle.group.is_cancelled()).then_some(era)
}

pub fn connect(place: *mut usize, real: impl FnOnce() -> Code) -> Code {
    if keeper::get().is_none() || place.is_null() {
        return real();
    }
    let Some(era) = prepare() else { return REMOTE_ERROR };
    // SAFETY: the caller has given this place for the handle.
    let cell = unsafe { AtomicUsize::from_ptr(place) };
    cell.store(0, SeqCst);
    let comm = Comm::new(Life::Connecting(place as usize), era);
    CONNECTING.lock().push(comm.clone());
    comm.cancel_if_old();
    let code = note_result(real());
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
    CONNECTING.lock().retain(|other| !Arc::ptr_eq(other, &comm));
    code
}

pub fn derive(parent: usize, place: *mut usize, real: impl FnOnce() -> Code) -> Code {
    if keeper::get().is_none() || place.is_null() {
        return real();
    }
    let Some(era) = prepare().filter(|_| admit(parent) || parent == 0) else { return REMOTE_ERROR };
    let code = note_result(real());
    // SAFETY: NCCL has stored a handle or null here, or is about to.
    let handle = unsafe { AtomicUsize::from_ptr(place) }.load(Acquire);
    if handle != 0 && matches!(code, SUCCESS | IN_PROGRESS) {
        register(handle, Comm::new(Life::Held(handle), era), code);
    }
    code
}

pub fn unless_cancelled(handle: usize, instead: Code, real: impl FnOnce() -> Code) -> Code {
    let comm = find(handle);
    let cancelled = || comm.as_ref().is_some_and(|comm| comm.cancelled.load(SeqCst));
    if cancelled() || (comm.is_some() && cuda::is_dead()) {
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
    let too_late = cancelled && EXITING.load(SeqCst);
    let can_clean_up = !cuda::is_dead() && !too_late;
    if !cancelled && can_clean_up {
        BY_HANDLE.write().remove(&handle);
        return real();
    }
    if !matches!(*comm.life.lock(), Life::Released { .. }) {
        CLEANING.fetch_add(can_clean_up.into(), SeqCst);
        comm.set(Life::Released { clean_up: can_clean_up });
    }
    SUCCESS
}

/// Keeps errors from torch's watchdog, which would abort the process, and tells the keeper.
pub fn async_error(handle: usize, error: *mut Code, real: impl FnOnce() -> Code) -> Code {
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
    } else {
        if let Some(call) =
            calls::oldest_on_gpu().filter(|_| !comm.error_reported.swap(true, SeqCst))
        {
            let text = format!("NCCL reports the asynchronous error {found}");
            keeper::tell(&FromWorker::BackendError { call, text });
        }
        if keeper::policy().intervenes() && !cuda::is_blind() {
            write(SUCCESS);
        }
    }
    code
}

/// Waits until a communicator that does not block has launched what it was given.
pub fn await_launch(handle: usize) {
    let mut state = IN_PROGRESS;
    while admit(handle)
        // SAFETY: the caller is using this communicator.
        && unsafe { ncclCommGetAsyncError(handle, &mut state) } == Some(SUCCESS)
        && state == IN_PROGRESS
    {
        std::thread::yield_now();
    }
}
