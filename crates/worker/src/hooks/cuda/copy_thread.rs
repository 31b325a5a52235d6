//! The thread that takes a commit from the GPU to the host, and then seals its slot.

pub mod allocator;
mod bus;
pub mod scan;
pub mod staging;

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rankwatch_core::types::call::GpuWait;
use rankwatch_core::types::cause::{Cause, Raised};
use rankwatch_core::types::commit::CommitId;
use rankwatch_memory::pool::{Listing, Placed, Pool, Visit};
use rankwatch_memory::tensors::{Span, Tensors};
use tracing::debug;

use self::bus::{Bus, ToPool};
use self::scan::{Area, Checked, Scanner};
use self::staging::Staging;
use super::cudart;
use crate::state::gpu::is_fatal;
use crate::state::{commits, fault};
use crate::sys::driver::{self, Failure, failure};
use crate::sys::thread;

/// How long the exit waits for a copy thread to get out of the driver.
const TIMEOUT: Duration = Duration::from_millis(500);

struct Shutdown {
    stopping: AtomicBool,
    in_driver: RwLock<()>,
}

static SHUTDOWN: Shutdown =
    Shutdown { stopping: AtomicBool::new(false), in_driver: RwLock::new(()) };

/// A commit's tensors on one GPU, and where they go.
pub struct Load {
    /// Has room for `own`, and then for each block that is not frozen. Without one, the script waits.
    pub staging: Option<Arc<Staging>>,
    /// The part of the commit that goes into the slot.
    pub own: Range<usize>,
    pub blocks: Vec<Placed>,
    pub pool: Option<Arc<Pool>>,
    /// The script's own for the slot, which names it.
    pub descriptor: RawFd,
    pub listing: Listing,
    /// Where in the slot the tensors' digests go.
    pub digests_at: u64,
    pub commit_id: CommitId,
    pub seal: u64,
}

impl Load {
    /// `own`, and then each block.
    fn areas(&self) -> Vec<Area> {
        let mut next = self.staging.as_ref().map(|staging| staging.address);
        let blocks = self.blocks.iter().map(|block| (block.range(), block.is_frozen()));
        let areas =
            [(self.own.clone(), false)].into_iter().chain(blocks).map(|(range, is_frozen)| {
                let staged_at = next.filter(|_| !is_frozen);
                next = staged_at.map(|address| address + range.len()).or(next);
                Area { range, staged_at }
            });
        areas.collect()
    }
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
    bus: Bus,
    /// Follows what the script's stream does for a commit.
    event: usize,
    /// `None` if the driver cannot compile the kernel.
    scanner: Option<Scanner>,
    /// The offsets of the pool's cells, as last seen.
    cells: Option<Vec<u64>>,
}

fn unless_exiting() -> io::Result<()> {
    if SHUTDOWN.stopping.load(SeqCst) { Err(ErrorKind::Interrupted.into()) } else { Ok(()) }
}

impl CopyThread {
    /// For the context that is current on this thread.
    pub fn new() -> io::Result<Self> {
        let context = driver::current_context();
        let bus = Bus::new(unless_exiting).map_err(failure)?;
        let event = driver::new_event().map_err(failure)?;
        let scanner =
            Scanner::new().inspect_err(|code| debug!(code, "cannot load the kernel")).ok();
        let carrier = Arc::new(Mutex::new(Carrier { bus, event, scanner, cells: None }));
        let (orders, inbox) = mpsc::channel::<Order>();
        let own = carrier.clone();
        thread::spawn("rankwatch-copy", move || {
            driver::adopt_context(context);
            for (load, done) in inbox {
                let counts = own.lock().deliver(&load);
                if counts.is_some_and(|counts| done.send(counts).is_err()) {
                    debug!("nobody waits for a commit's copy");
                }
            }
            let _inside = SHUTDOWN.in_driver.read();
            match unless_exiting() {
                Ok(()) => drop(own),
                Err(_) => std::mem::forget(own),
            }
        })?;
        Ok(Self { carrier, orders, done: Mutex::new(None), counts: Mutex::new(None) })
    }

    /// A staging buffer and blocks need that.
    pub fn can_scan(&self) -> bool {
        self.carrier.lock().scanner.is_some()
    }

    /// Why some host memory could not be pinned.
    pub fn refusal(&self) -> Option<c_int> {
        self.wait();
        self.carrier.lock().bus.refusal
    }

    /// Before a slot is emptied.
    pub fn unpin(&self, slot: RawFd) {
        self.wait();
        self.carrier.lock().bus.forget_slot(slot);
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
        load.staging.iter().for_each(|staging| staging.begin_carrying());
        self.orders.send((load, sender)).map_err(io::Error::other)?;
        Ok(digests)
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
        load: &Load,
        stored: Vec<Span>,
        checked: Vec<Checked>,
    ) -> io::Result<Vec<u128>> {
        self.cells.take().into_iter().for_each(|cells| self.bus.forget_cells_but(cells));
        self.bus.prepare_slot(load.descriptor, load.own.end);
        let areas = load.areas();
        if let Some(scanner) = &mut self.scanner {
            // SAFETY: the caller's promise.
            unsafe { scanner.launch(&stored, &areas, checked, stream) }.map_err(failure)?;
        }
        let tensors = Tensors::new(stored);
        if load.staging.is_none() {
            self.bus.fill_slot(
                (load.descriptor, &load.listing.slot),
                &tensors,
                load.own.end,
                stream,
            )?;
        }
        driver::record(self.event, stream).map_err(failure)?;
        if areas[1..].iter().all(|area| area.staged_at.is_some()) {
            return Ok(Vec::new());
        }
        let wait = || driver::await_event(self.event).err().unwrap_or(0);
        match cudart::wait(GpuWait::Stream(stream as u64), wait) {
            0 => self.store(load, &tensors, |area| area.staged_at.is_none()),
            code => Err(failure(code)),
        }
    }

    /// Stores the blocks of the chosen areas. Returns the digests of all.
    fn store(
        &mut self,
        load: &Load,
        from: &Tensors,
        is_chosen: fn(&Area) -> bool,
    ) -> io::Result<Vec<u128>> {
        let (Some(pool), Some(scanner)) = (&load.pool, &self.scanner) else {
            return Ok(Vec::new());
        };
        let (areas, all) = (load.areas(), scanner.area_digests().split_off(1));
        let chosen = (0..all.len()).filter(|index| is_chosen(&areas[index + 1]));
        let (blocks, digests): (Vec<_>, Vec<_>) =
            chosen.map(|at| (load.blocks[at], all[at])).unzip();
        if !blocks.is_empty() {
            let go_on = || unless_exiting().and_then(|()| commits::unless_cancelled());
            let visit = Visit { pool, commit_id: load.commit_id, go_on: &go_on };
            let mut writer =
                ToPool { bus: &mut self.bus, memory: &pool.memory, blocks: &blocks, from };
            self.cells =
                Some(visit.store_and_list(&load.listing, &blocks, &digests, &mut writer)?);
        }
        Ok(all)
    }

    /// Without a fault, all ranks would wait for ever for a commit that stays unsealed.
    fn deliver(&mut self, load: &Load) -> Option<Vec<u64>> {
        let outcome = self.carry(load);
        load.staging.iter().for_each(|staging| staging.end_carrying());
        let cause = match outcome {
            Ok(Ok(counts)) => return Some(counts),
            Ok(Err(cause)) => cause,
            Err(error) if error.kind() == ErrorKind::Interrupted || unless_exiting().is_err() => {
                debug!("the exit or a fault has left a commit unsealed");
                return None;
            }
            Err(error) => match error.downcast::<Failure>() {
                Ok(Failure(code)) if is_fatal(code) => return None,
                Ok(Failure(code)) => Cause::CudaError(driver::describe(code)),
                Err(error) => Cause::Exception(Raised {
                    class: "MemoryError".to_owned(),
                    text: format!("State.commit() needs more host memory: {error}"),
                    stack: Vec::new(),
                }),
            },
        };
        commits::await_announcement(load.seal);
        fault::report(cause);
        None
    }

    fn carry(&mut self, load: &Load) -> io::Result<Result<Vec<u64>, Cause>> {
        let _inside = SHUTDOWN.in_driver.read();
        unless_exiting()?;
        driver::await_event(self.event).map_err(failure)?;
        unless_exiting()?;
        let (slot, mut counts) = (&load.listing.slot, Vec::new());
        if let Some(scanner) = &self.scanner {
            counts = match scanner.counts() {
                Ok(counts) => counts,
                Err(Checked { name, sharded, .. }) => {
                    return Ok(Err(Cause::NonFinite { what: name.clone(), sharded: *sharded }));
                }
            };
            let digests: Vec<_> = scanner.digests().flat_map(u64::to_le_bytes).collect();
            slot.write_all_at(&digests, load.digests_at)?;
        }
        if load.staging.is_some() {
            let staged = load.areas().into_iter().filter_map(|Area { range, staged_at }| {
                Some(Span { address: staged_at?, length: range.len(), offset: range.start })
            });
            let staged = Tensors::new(staged.collect());
            self.store(load, &staged, |area| area.staged_at.is_some())?;
            let queued =
                self.bus.fill_slot((load.descriptor, slot), &staged, load.own.end, self.bus.stream);
            queued.and(self.bus.finish())?;
        }
        slot.write_all_at(&load.seal.to_le_bytes(), 0)?;
        Ok(Ok(counts))
    }
}

pub(super) fn stop() {
    SHUTDOWN.stopping.store(true, SeqCst);
    if SHUTDOWN.in_driver.try_write_for(TIMEOUT).is_none() {
        debug!("a copy thread is still in the driver at the exit");
    }
}
