//! The thread that takes a commit from the GPU to its slot, and then seals the slot.
//!
//! It hands the GPU one piece at a time. The script's `.item()` and `synchronize()` wait for every
//! copy to the host that the GPU has been given, which for a whole commit takes tens of milliseconds.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rankwatch_core::cause::Cause;

use super::{driver, is_fatal};
use crate::{fault, threads};

const PIECE: usize = 32 << 20;
/// How long the exit waits for a conveyor to get out of the driver.
const PATIENCE: Duration = Duration::from_millis(500);

static STOPPING: AtomicBool = AtomicBool::new(false);
static IN_DRIVER: RwLock<()> = RwLock::new(());

/// `target` is pinned memory. Both it and `source` stay until [`Conveyor::wait`] has returned.
pub struct Load {
    pub source: usize,
    pub target: usize,
    pub length: usize,
    pub slot: File,
    pub seal: u64,
}

/// The thread drops the sender when it is done with the load.
type Order = (Load, mpsc::Sender<()>);

pub struct Conveyor {
    handles: Handles,
    orders: mpsc::Sender<Order>,
    done: Mutex<Option<mpsc::Receiver<()>>>,
}

#[derive(Clone, Copy)]
struct Handles {
    stream: usize,
    event: usize,
}

fn failure(code: c_int) -> io::Error {
    io::Error::other(format!("CUDA error: {}", driver::describe(code).meaning))
}

impl Conveyor {
    /// For the context that is current on this thread.
    pub fn new() -> io::Result<Self> {
        let context = driver::current_context();
        let stream = driver::new_stream().map_err(failure)?;
        let handles = Handles { stream, event: driver::new_event().map_err(failure)? };
        let (orders, inbox) = mpsc::channel::<Order>();
        threads::spawn("rankwatch-copy", move || {
            driver::adopt_context(context);
            inbox.into_iter().for_each(|(load, _done)| handles.deliver(&load));
        })?;
        Ok(Self { handles, orders, done: Mutex::new(None) })
    }

    /// Begins once the script's `stream` has done what it has been given so far.
    pub fn send(&self, stream: usize, load: Load) -> io::Result<()> {
        self.wait();
        driver::record(self.handles.event, stream).map_err(failure)?;
        let (sender, receiver) = mpsc::channel();
        *self.done.lock() = Some(receiver);
        self.orders.send((load, sender)).map_err(io::Error::other)
    }

    pub fn wait(&self) {
        if let Some(done) = self.done.lock().take() {
            let _ = done.recv();
        }
    }
}

impl Handles {
    fn deliver(self, load: &Load) {
        match self.carry(load) {
            // The slot's memory is there already, so the write cannot fail.
            Ok(true) => drop(load.slot.write_all_at(&load.seal.to_le_bytes(), 0)),
            // Without a fault, all ranks would wait for this commit for ever.
            Err(code) if !STOPPING.load(SeqCst) && !is_fatal(code) => {
                fault::report(Cause::CudaError(driver::describe(code)));
            }
            _ => {}
        }
    }

    /// False if the process began to exit first.
    fn carry(self, load: &Load) -> Result<bool, c_int> {
        let _inside = IN_DRIVER.read();
        let mut offset = 0;
        while !STOPPING.load(SeqCst) {
            driver::await_event(self.event)?;
            let length = PIECE.min(load.length - offset);
            if length == 0 {
                return Ok(true);
            }
            driver::copy_to_host(load.target + offset, load.source + offset, length, self.stream)?;
            driver::record(self.event, self.stream)?;
            offset += length;
        }
        Ok(false)
    }
}

pub(super) fn stop() {
    STOPPING.store(true, SeqCst);
    drop(IN_DRIVER.try_write_for(PATIENCE));
}
