//! The thread that takes a commit from the GPU to the host, and then seals its slot.
//!
//! While the host's copy lags, it seals a GPU slot at once, and a second thread makes that copy.

pub mod allocator;
mod bus;
pub mod gpu_slots;
mod offload;
pub mod scan;
mod shutdown;
pub mod staging;

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwatch_core::types::call::GpuWait;
use rankwatch_core::types::cause::{Cause, Raised};
use rankwatch_core::types::commit::Slot;
use rankwatch_memory::image::{self, Image};
use rankwatch_memory::pool::{Placed, Pool};
use rankwatch_memory::tensors::{Span, Tensors};
use tracing::debug;

use self::bus::Bus;
pub use self::bus::Destination;
use self::gpu_slots::{Buffer, Notes};
use self::scan::{Checked, Parts, Scanner};
pub(super) use self::shutdown::stop;
use self::shutdown::{drop_unless_exiting, enter_driver, unless_exiting};
use self::staging::Staging;
use super::cudart;
use crate::state::gpu::is_fatal;
use crate::state::{commits, fault, lag};
use crate::sys::driver::{self, Failure, failure};
use crate::sys::thread;

/// How often the offloading thread looks whether it is still wanted, or tries again after a fault.
const LOOK: Duration = Duration::from_millis(200);

/// Where the kernel copies the tensors to. It has room for all that is not frozen.
pub enum Stage {
    /// Nowhere, so the script waits for the copy to the host.
    None,
    Staging(Arc<Staging>),
    /// That of the destination, which is a GPU slot.
    Buffer(Arc<Buffer>),
}

impl Stage {
    fn address(&self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Staging(staging) => Some(staging.address),
            Self::Buffer(buffer) => Some(buffer.memory.address),
        }
    }
}

/// A commit's tensors on one GPU, and where they go.
pub struct Load {
    pub stage: Stage,
    pub parts: Parts,
    pub to: Destination,
    /// Where in the slot the tensors' digests go.
    pub digests_at: u64,
    /// Where its list of blocks ends.
    pub end: u64,
}

/// The thread drops the sender when it is done with the load. If it has sealed the slot, it first
/// sends the counts of the tensors that were checked.
type Order = (Load, mpsc::Sender<Vec<u64>>);

pub struct CopyThread {
    /// The script's thread has it while a commit is sent, and the copy thread until it is sealed.
    carrier: Arc<Mutex<Carrier>>,
    orders: mpsc::Sender<Order>,
    done: Mutex<Option<mpsc::Receiver<Vec<u64>>>>,
    counts: Mutex<Option<Vec<u64>>>,
}

struct Carrier {
    /// An offload has it for all of its time.
    bus: Arc<Mutex<Bus>>,
    /// For what the script waits for: frozen blocks, and a resume. It pins nothing.
    side_bus: Bus,
    /// Follows what the script's stream does for a commit.
    event: usize,
    /// `None` if the driver cannot compile the kernel.
    scanner: Option<Scanner>,
    /// Of the last commit's copy from the staging buffer, unless that had to pin memory.
    copy_time: Option<Duration>,
}

impl CopyThread {
    /// For the context that is current on this thread.
    pub fn new() -> io::Result<Self> {
        let context = driver::current_context();
        let bus = Arc::new(Mutex::new(Bus::new(unless_exiting).map_err(failure)?));
        let side_bus = Bus::new(unless_exiting).map_err(failure)?;
        let event = driver::new_event().map_err(failure)?;
        let scanner =
            Scanner::new().inspect_err(|code| debug!(code, "cannot load the kernel")).ok();
        let carrier = Carrier { bus, side_bus, event, scanner, copy_time: None };
        let carrier = Arc::new(Mutex::new(carrier));
        let (orders, inbox) = mpsc::channel::<Order>();
        let own = carrier.clone();
        thread::spawn("rankwatch-copy", move || {
            driver::adopt_context(context);
            for (load, done) in inbox {
                let counts = own.lock().deliver(&load);
                drop_unless_exiting(load);
                if counts.is_some_and(|counts| done.send(counts).is_err()) {
                    debug!("nobody waits for a commit's copy");
                }
            }
            drop_unless_exiting(own);
        })?;
        Ok(Self { carrier, orders, done: Mutex::new(None), counts: Mutex::new(None) })
    }

    /// Starts the thread that offloads into these slots, in the same context. Called once.
    pub fn serve_offloads(&self, slots: Vec<RawFd>, pool: Option<Arc<Pool>>) -> io::Result<()> {
        let (context, bus) = (driver::current_context(), Arc::downgrade(&self.carrier.lock().bus));
        thread::spawn("rankwatch-lag", move || {
            driver::adopt_context(context);
            while bus.strong_count() > 0 && unless_exiting().is_ok() {
                let Some((order, bus)) = lag::await_order(LOOK).zip(bus.upgrade()) else {
                    continue;
                };
                let to = (slots[usize::from(order.target)], pool.clone());
                match enter_driver()
                    .and_then(|_inside| offload::to_host(&mut bus.lock(), order, to))
                {
                    // The script may yet recover from the fault.
                    Err(error) if error.kind() == ErrorKind::Interrupted => {
                        std::thread::sleep(LOOK)
                    }
                    outcome => {
                        lag::end_offload(outcome.is_ok());
                        outcome.err().and_then(cause_of).into_iter().for_each(fault::report);
                    }
                }
                drop_unless_exiting(bus);
            }
        })
        .map(drop)
    }

    /// A staging buffer and blocks need that.
    pub fn can_scan(&self) -> bool {
        self.carrier.lock().scanner.is_some()
    }

    /// Why some host memory could not be pinned.
    pub fn refusal(&self) -> Option<c_int> {
        self.wait();
        self.carrier.lock().bus.try_lock()?.refusal
    }

    pub fn copy_time(&self) -> Option<Duration> {
        self.wait();
        self.carrier.lock().copy_time.take()
    }

    /// Before a slot is emptied.
    pub fn unpin(&self, slot: RawFd) {
        self.wait();
        self.carrier.lock().bus.lock().forget_slot(slot);
    }

    /// Begins once the script's `stream` has done what it has been given so far. The slot is sealed
    /// only if the `checked` tensors are within their limits.
    ///
    /// Blocks that are not staged are stored before it returns. It then gives all blocks' digests.
    ///
    /// # Safety
    /// The tensors must stay allocated until it returns, and for the stream's work so far.
    pub unsafe fn send(
        &self,
        stream: usize,
        load: Load,
        stored: Vec<Span>,
        checked: Vec<Checked>,
    ) -> io::Result<Vec<u128>> {
        self.take_counts();
        // SAFETY: the caller's promise.
        let digests = unsafe { self.carrier.lock().begin(stream, &load, stored, checked) }?;
        let (sender, receiver) = mpsc::channel();
        *self.done.lock() = Some(receiver);
        if let Stage::Staging(staging) = &load.stage {
            staging.begin_carrying();
        }
        self.orders.send((load, sender)).map_err(io::Error::other)?;
        Ok(digests)
    }

    /// Fills the tensors from the commit in a GPU slot, and checks them.
    ///
    /// # Safety
    /// They must be all that the commit has on this GPU, in its order. They must be allocated, and
    /// out of all other use, until it returns.
    pub unsafe fn load(&self, slot: Slot, image: &Image, tensors: Vec<Span>) -> io::Result<()> {
        let Carrier { scanner, side_bus, .. } = &mut *self.carrier.lock();
        let scanner = scanner.as_mut().ok_or_else(|| io::Error::other("it cannot be checked"))?;
        // SAFETY: the caller's promise.
        unsafe { offload::to_tensors((scanner, side_bus), (slot, image), tensors) }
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

impl Carrier {
    /// On the script's thread.
    ///
    /// # Safety
    /// As for [`CopyThread::send`].
    unsafe fn begin(
        &mut self,
        stream: usize,
        Load { stage, parts, to, .. }: &Load,
        stored: Vec<Span>,
        checked: Vec<Checked>,
    ) -> io::Result<Vec<u128>> {
        self.bus.try_lock().iter_mut().for_each(|bus| bus.forget_unused());
        if let Some(scanner) = &mut self.scanner {
            let areas = parts.areas(stage.address());
            // SAFETY: the caller's promise.
            unsafe { scanner.launch(&stored, &areas, checked, stream) }.map_err(failure)?;
        }
        let (tensors, is_staged) = (Tensors::new(stored), stage.address().is_some());
        if !is_staged {
            self.bus.lock().fill_slot(to, &tensors, parts.own.end, stream)?;
        }
        driver::record(self.event, stream).map_err(failure)?;
        if parts.blocks.iter().all(|block| is_staged && !block.is_frozen()) {
            return Ok(Vec::new());
        }
        let wait = || driver::await_event(self.event).err().unwrap_or(0);
        match cudart::wait(GpuWait::Stream(stream as u64), wait) {
            0 => {}
            code => return Err(failure(code)),
        }
        let digests = self.block_digests();
        match is_staged {
            true => self.side_bus.store(to, (parts, &digests), &tensors, Placed::is_frozen)?,
            false => self.bus.lock().store(to, (parts, &digests), &tensors, |_| true)?,
        }
        Ok(digests)
    }

    fn block_digests(&self) -> Vec<u128> {
        self.scanner.as_ref().map(|scanner| scanner.area_digests().split_off(1)).unwrap_or_default()
    }

    /// Without a fault, all ranks would wait for ever for a commit that stays unsealed.
    fn deliver(&mut self, load: &Load) -> Option<Vec<u64>> {
        let outcome = self.carry(load);
        if let Stage::Staging(staging) = &load.stage {
            staging.end_carrying();
        }
        let cause = match outcome {
            Ok(Ok(counts)) => return Some(counts),
            Ok(Err(cause)) => cause,
            Err(error) => cause_of(error)?,
        };
        commits::await_announcement(load.to.seal);
        fault::report(cause);
        None
    }

    fn carry(&mut self, load: &Load) -> io::Result<Result<Vec<u64>, Cause>> {
        let _inside = enter_driver()?;
        driver::await_event(self.event).map_err(failure)?;
        unless_exiting()?;
        let (Load { parts, to, digests_at, .. }, mut counts) = (load, Vec::new());
        let (slot, list_at) = (&to.listing.slot, to.listing.list_at);
        if let Some(scanner) = &self.scanner {
            counts = match scanner.counts() {
                Ok(counts) => counts,
                Err(Checked { name, sharded, .. }) => {
                    return Ok(Err(Cause::NonFinite { what: name.clone(), sharded: *sharded }));
                }
            };
            let digests: Vec<_> = scanner.digests().flat_map(u64::to_le_bytes).collect();
            slot.write_all_at(&digests, *digests_at)?;
        }
        let digests = if parts.blocks.is_empty() { Vec::new() } else { self.block_digests() };
        match &load.stage {
            Stage::None => {}
            Stage::Staging(staging) => {
                let (mut bus, start) = (self.bus.lock(), Instant::now());
                let pins = bus.pins;
                bus.unstage(to, (parts, &digests), staging.address)?;
                self.copy_time = (bus.pins == pins).then(|| start.elapsed());
            }
            Stage::Buffer(buffer) => {
                for block in parts.blocks.iter().filter(|block| !block.is_frozen()) {
                    image::list_as_absent(slot, list_at, block.index, block.block.length)?;
                }
                let (parts, digests_at, list) = (parts.clone(), *digests_at, list_at..load.end);
                buffer.write_notes(&Notes { parts, digests, digests_at, list })?;
            }
        }
        to.seal().map(|()| Ok(counts))
    }
}

/// `None` if it is no news.
fn cause_of(error: io::Error) -> Option<Cause> {
    if error.kind() == ErrorKind::Interrupted || unless_exiting().is_err() {
        debug!("the exit or a fault has left a commit unsealed");
        return None;
    }
    match error.downcast::<Failure>() {
        Ok(Failure(code)) if is_fatal(code) => None,
        Ok(Failure(code)) => Some(Cause::CudaError(driver::describe(code))),
        Err(error) => Some(Cause::Exception(Raised {
            class: "MemoryError".to_owned(),
            text: format!("State.commit() needs more host memory: {error}"),
            stack: Vec::new(),
        })),
    }
}
