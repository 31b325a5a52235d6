//! The thread that takes a commit from the GPU to its slot, and then seals the slot.
//!
//! It hands the GPU one piece at a time. The script's `.item()` and `synchronize()` wait for every
//! copy to the host that the GPU has been given, which for a whole commit takes tens of
//! milliseconds.

pub mod allocator;
pub mod scan;
pub mod staging;

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rankwatch_core::types::cause::Cause;
use tracing::{debug, warn};

use self::scan::{Checked, Scanner, Stored};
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
    /// Without one, the script's stream writes to the slot itself.
    pub staging: Option<Arc<Staging>>,
    /// Where the slot is mapped, which it stays until [`CopyThread::wait`] has returned.
    pub mapped_at: usize,
    /// The part of the slot that has the GPU's tensors. The staging buffer is an image of it.
    pub part: Range<usize>,
    /// Where in the slot their digests go.
    pub digests_at: u64,
    pub slot: File,
    pub seal: u64,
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
    scanner: Option<Arc<Mutex<Scanner>>>,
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
        let scanner = Scanner::new()
            .inspect_err(|code| debug!(code, "cannot load the kernel"))
            .ok()
            .map(|scanner| Arc::new(Mutex::new(scanner)));
        let handles = Handles { stream, event, scanner };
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

    pub fn can_scan(&self) -> bool {
        self.handles.scanner.is_some()
    }

    /// Begins once the script's `stream` has done what it has been given so far. `stored` has each
    /// tensor's bytes and its offset in the slot. The slot is sealed only if the `checked` tensors
    /// are within their limits. A staging buffer needs [`Self::can_scan`].
    ///
    /// # Safety
    /// The tensors must stay allocated for the stream's work so far, and lie within `load.part`.
    pub unsafe fn send(
        &self,
        stream: usize,
        load: Load,
        stored: Vec<(Range<usize>, usize)>,
        checked: Vec<Checked>,
    ) -> io::Result<()> {
        self.take_counts();
        let staged_at = |offset| Some(load.staging.as_ref()?.address + offset - load.part.start);
        let stored: Vec<_> = (stored.into_iter())
            .map(|(bytes, offset)| Stored { bytes, offset, staged_at: staged_at(offset) })
            .collect();
        if let Some(scanner) = &self.handles.scanner {
            // SAFETY: the caller's promise.
            unsafe { scanner.lock().launch(&stored, checked, stream) }.map_err(failure)?;
        }
        for tensor in stored.iter().filter(|one| one.staged_at.is_none() && !one.bytes.is_empty()) {
            let (to, from) = (load.mapped_at + tensor.offset, &tensor.bytes);
            // SAFETY: the caller's promise.
            unsafe { driver::copy_to_host(to, from.start, from.len(), stream) }.map_err(failure)?;
        }
        driver::record(self.handles.event, stream).map_err(failure)?;
        let (sender, receiver) = mpsc::channel();
        *self.done.lock() = Some(receiver);
        load.staging.iter().for_each(|staging| staging.begin_carrying());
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
        load.staging.iter().for_each(|staging| staging.end_carrying());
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
        let counts = self.check(load)?;
        let Some(staging) = &load.staging else { return Ok(counts) };
        let length = load.part.len();
        for offset in (0..length).step_by(PIECE) {
            let (to, from) = (load.mapped_at + load.part.start + offset, staging.address + offset);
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

    fn check(&self, load: &Load) -> Result<Vec<u64>, Unsealed> {
        let Some(scanner) = self.scanner.as_ref().map(|one| one.lock()) else {
            return Ok(Vec::new());
        };
        let digests: Vec<_> = scanner.digests().flat_map(u64::to_le_bytes).collect();
        if let Err(error) = load.slot.write_all_at(&digests, load.digests_at) {
            warn!(%error, "cannot write a commit's digests");
        }
        scanner.counts().map_err(|tensor| {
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
