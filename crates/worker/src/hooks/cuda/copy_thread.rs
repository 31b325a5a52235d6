//! The thread that takes a commit from the GPU to its slot, and then seals the slot.
//!
//! It hands the GPU one piece at a time. The script's `.item()` and `synchronize()` wait for every
//! copy to the host that the GPU has been given, which for a whole commit takes tens of
//! milliseconds.

pub mod allocator;
pub mod finite;
pub mod staging;

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rankwatch_core::types::cause::Cause;
use tracing::{debug, warn};

use self::finite::{Counter, Tensor};
use self::staging::Staging;
use crate::state::gpu::is_fatal;
use crate::state::{commits, fault};
use crate::sys::{driver, thread};

const PIECE: usize = 32 << 20;
/// How long the exit waits for a copy thread to get out of the driver.
const TIMEOUT: Duration = Duration::from_millis(500);

struct Shutdown {
    stopping: AtomicBool,
    in_driver: RwLock<()>,
}

static SHUTDOWN: Shutdown =
    Shutdown { stopping: AtomicBool::new(false), in_driver: RwLock::new(()) };

pub struct Load {
    /// `None` if the script's stream writes to the slot itself.
    pub staged: Option<Staged>,
    pub slot: File,
    pub seal: u64,
}

/// `target` is pinned memory, which stays until [`CopyThread::wait`] has returned.
pub struct Staged {
    pub source: Arc<Staging>,
    pub target: usize,
    pub length: usize,
}

/// The thread drops the sender when it is done with the load. If it has sealed the slot, it first
/// sends the counts of the tensors that were checked.
type Order = (Load, mpsc::Sender<Vec<u64>>);

pub struct CopyThread {
    handles: Handles,
    orders: mpsc::Sender<Order>,
    done: Mutex<Option<mpsc::Receiver<Vec<u64>>>>,
    counts: Mutex<Option<Vec<u64>>>,
}

#[derive(Clone)]
struct Handles {
    stream: usize,
    event: usize,
    /// `None` if the driver cannot compile the kernel.
    counter: Option<Arc<Mutex<Counter>>>,
}

fn failure(code: c_int) -> io::Error {
    io::Error::other(format!("CUDA error: {}", driver::describe(code).meaning))
}

impl CopyThread {
    /// For the context that is current on this thread.
    pub fn new() -> io::Result<Self> {
        let context = driver::current_context();
        let stream = driver::new_stream().map_err(failure)?;
        let event = driver::new_event().map_err(failure)?;
        let counter = Counter::new()
            .inspect_err(|code| debug!(code, "cannot load the counting kernel"))
            .ok()
            .map(|counter| Arc::new(Mutex::new(counter)));
        let handles = Handles { stream, event, counter };
        let (orders, inbox) = mpsc::channel::<Order>();
        let own = handles.clone();
        thread::spawn("rankwatch-copy", move || {
            driver::adopt_context(context);
            for (load, done) in inbox {
                if let Some(counts) = own.deliver(&load)
                    && done.send(counts).is_err()
                {
                    debug!("nobody waits for a commit's copy");
                }
            }
        })?;
        Ok(Self { handles, orders, done: Mutex::new(None), counts: Mutex::new(None) })
    }

    pub fn can_check(&self) -> bool {
        self.handles.counter.is_some()
    }

    /// Begins once the script's `stream` has done what it has been given so far. The slot is
    /// sealed only if the `checked` tensors are then within their limits.
    ///
    /// # Safety
    /// The tensors and the staged ranges must stay allocated until [`Self::wait`] has returned.
    pub unsafe fn send(&self, stream: usize, load: Load, checked: Vec<Tensor>) -> io::Result<()> {
        self.take_counts();
        if let Some(counter) = &self.handles.counter {
            // SAFETY: the caller's promise.
            unsafe { counter.lock().launch(checked, stream) }.map_err(failure)?;
        }
        driver::record(self.handles.event, stream).map_err(failure)?;
        let (sender, receiver) = mpsc::channel();
        *self.done.lock() = Some(receiver);
        if let Some(staged) = &load.staged {
            staged.source.begin_carrying();
        }
        self.orders.send((load, sender)).map_err(io::Error::other)
    }

    pub fn wait(&self) {
        if let Some(done) = self.done.lock().take() {
            *self.counts.lock() = done.recv().ok();
        }
    }

    /// How many numbers were not finite in each tensor of the last load, if that was sealed.
    pub fn take_counts(&self) -> Option<Vec<u64>> {
        self.wait();
        self.counts.lock().take()
    }
}

/// Why a slot stays unsealed.
enum Unsealed {
    Exiting,
    Cuda(c_int),
    NonFinite(Cause),
}

impl Handles {
    fn deliver(&self, load: &Load) -> Option<Vec<u64>> {
        let outcome = self.carry(load);
        if let Some(staged) = &load.staged {
            staged.source.end_carrying();
        }
        match outcome {
            Ok(counts) => {
                // The slot's memory is there already, so the write cannot fail.
                if let Err(error) = load.slot.write_all_at(&load.seal.to_le_bytes(), 0) {
                    warn!(%error, "cannot seal a commit");
                }
                return Some(counts);
            }
            // Without a fault, all ranks would wait for this commit for ever.
            Err(Unsealed::Cuda(code)) if !SHUTDOWN.stopping.load(SeqCst) && !is_fatal(code) => {
                fault::report(Cause::CudaError(driver::describe(code)));
            }
            Err(Unsealed::NonFinite(cause)) => {
                commits::await_announcement(load.seal);
                fault::report(cause);
            }
            Err(Unsealed::Cuda(code)) => debug!(code, "a CUDA error left a commit unsealed"),
            Err(Unsealed::Exiting) => debug!("the exit left a commit unsealed"),
        }
        None
    }

    fn carry(&self, load: &Load) -> Result<Vec<u64>, Unsealed> {
        let _inside = SHUTDOWN.in_driver.read();
        self.await_gpu()?;
        let counts = self.check()?;
        let Some(Staged { source, target, length }) = &load.staged else { return Ok(counts) };
        for offset in (0..*length).step_by(PIECE) {
            let (to, from) = (target + offset, source.address + offset);
            // SAFETY: the caller of `send` answers for both ranges.
            unsafe { driver::copy_to_host(to, from, PIECE.min(length - offset), self.stream) }
                .and_then(|()| driver::record(self.event, self.stream))
                .map_err(Unsealed::Cuda)?;
            self.await_gpu()?;
        }
        Ok(counts)
    }

    fn await_gpu(&self) -> Result<(), Unsealed> {
        if !SHUTDOWN.stopping.load(SeqCst) {
            driver::await_event(self.event).map_err(Unsealed::Cuda)?;
        }
        if SHUTDOWN.stopping.load(SeqCst) { Err(Unsealed::Exiting) } else { Ok(()) }
    }

    fn check(&self) -> Result<Vec<u64>, Unsealed> {
        let Some(counter) = &self.counter else { return Ok(Vec::new()) };
        counter.lock().counts().map_err(|tensor| {
            let (what, sharded) = (tensor.name.clone(), tensor.sharded);
            Unsealed::NonFinite(Cause::NonFinite { what, sharded })
        })
    }
}

pub(super) fn stop() {
    SHUTDOWN.stopping.store(true, SeqCst);
    if SHUTDOWN.in_driver.try_write_for(TIMEOUT).is_none() {
        debug!("a copy thread is still in the driver at the exit");
    }
}
