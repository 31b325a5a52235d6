//! Frees a GPU that waits in a kernel of torch's symmetric memory, such as its barrier.
//!
//! Those kernels have no abort flag. They spin until a word of their own signal pad is one, or a
//! word of a peer's is zero, so after a fault the pads are filled with both until the GPU is idle.
//! The kernels then end with garbage, and the pads are of no more use. Their launches cannot be
//! seen, so a rank that has symmetric memory always counts as having such work open.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rankwatch_core::types::call::Op;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::hooks::nccl;
use crate::state::groups::Group;
use crate::state::{failures, fault, gpu, keeper, unwatched};
use crate::sys::abi::returned::{self, returning_object};
use crate::sys::abi::symmetric::{BARRIER, PUT_SIGNAL, RENDEZVOUS, SignalPads, WAIT_SIGNAL};
use crate::sys::patch::Hook;
use crate::sys::{abi, driver, thread};

/// How long the GPU gets to become idle by itself, and a launch that was under way to reach it.
const SETTLING: Duration = Duration::from_millis(50);
/// How long the kernels get to see each value.
const BEAT: Duration = Duration::from_millis(1);
/// How long the exit waits for the filling to stop.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Pads that torch has freed are looked for each time that this many more are known.
const PRUNING: usize = 256;

#[derive(Clone, Copy)]
struct Pad {
    address: usize,
    /// Tells the pad from whatever gets its address once torch has freed it.
    allocation: u64,
    length: usize,
    is_own: bool,
}

struct Memory {
    group: &'static Group,
    device: c_int,
    context: usize,
    /// Empty once they have been handed over to be filled.
    pads: Vec<Pad>,
    own: Pad,
}

struct Memories {
    /// By the allocations of all its pads, since several groups can share this rank's own.
    known: Mutex<FxHashMap<u64, Memory>>,
    filling: AtomicUsize,
    exiting: AtomicBool,
}

static MEMORIES: Memories = Memories {
    known: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)),
    filling: AtomicUsize::new(0),
    exiting: AtomicBool::new(false),
};

impl Pad {
    fn is_live(&self) -> bool {
        driver::allocation_at(self.address) == Some(self.allocation)
    }
}

/// # Safety
/// `memory` must be the address of a live `CUDASymmetricMemory`.
unsafe fn pads_of(memory: usize) -> Option<Vec<Pad>> {
    // SAFETY: the caller's promise.
    let SignalPads { addresses, length, rank } = unsafe { SignalPads::of(memory) }?;
    let pads = addresses.into_iter().zip(0..).map(|(address, peer)| {
        let allocation = driver::allocation_at(address)?;
        Some(Pad { address, allocation, length, is_own: peer == rank })
    });
    pads.collect()
}

/// Notes that this thread uses the memory, and throws if a fault has spoilt it.
///
/// # Safety
/// `memory` must be null, or the address of a live `CUDASymmetricMemory`.
unsafe fn admit(memory: usize) {
    if memory == 0 || keeper::get().is_none() {
        return;
    }
    // SAFETY: the caller's promise.
    let Some(pads) = (unsafe { pads_of(memory) }) else { return };
    let Some(&own) = pads.iter().find(|pad| pad.is_own) else { return };
    let group = unwatched::group();
    unwatched::begin(Op::Barrier);
    let key = pads.iter().fold(0u64, |key, pad| key.rotate_left(17) ^ pad.allocation);
    let (device, context) = (driver::current_device(), driver::current_context());
    let mut known = MEMORIES.known.lock();
    if !known.contains_key(&key) && known.len() % PRUNING == PRUNING - 1 {
        known.retain(|_, other| other.own.is_live());
    }
    let group = known.entry(key).or_insert(Memory { group, device, context, pads, own }).group;
    drop(known);
    nccl::note_captured(group, 0);
    if group.is_cancelled() {
        abi::torch::throw(failures::REFUSAL);
    }
}

pub fn cancel() {
    let mut by_device: FxHashMap<(c_int, usize), Vec<Pad>> = FxHashMap::default();
    for memory in MEMORIES.known.lock().values_mut() {
        if memory.group.is_cancelled() && !memory.pads.is_empty() {
            by_device.entry((memory.device, memory.context)).or_default().append(&mut memory.pads);
        }
    }
    for ((device, context), pads) in by_device.into_iter().filter(|_| !gpu::is_dead()) {
        let idle = Arc::new(AtomicBool::new(false));
        let seen_idle = idle.clone();
        let await_idle = move || {
            driver::adopt_context(context);
            std::thread::sleep(SETTLING);
            driver::synchronize();
            seen_idle.store(true, SeqCst);
        };
        let fill = move || {
            let is_over = || idle.load(SeqCst) || MEMORIES.exiting.load(SeqCst);
            MEMORIES.filling.fetch_add(1, SeqCst);
            if !fault::await_until(SETTLING * 2, is_over) {
                fill_until(device, context, pads, is_over);
            }
            MEMORIES.filling.fetch_sub(1, SeqCst);
        };
        let started = thread::spawn("rankwatch-idle", await_idle)
            .and_then(|()| thread::spawn("rankwatch-pads", fill));
        if let Err(error) = started {
            thread::warn_of_failed_spawn("free a GPU that waits on symmetric memory", &error);
        }
    }
}

fn fill_until(device: c_int, context: usize, mut pads: Vec<Pad>, is_over: impl Fn() -> bool) {
    // In the script's context, a fill would queue behind a thread that copies to pageable memory
    // or loads a kernel, and behind the stuck kernel itself if there is one hardware queue.
    let second = driver::enter_new_context(device);
    if second.is_err() {
        driver::adopt_context(context);
    }
    if let Ok(stream) = driver::new_stream() {
        for raised in [false, true].into_iter().cycle().take_while(|_| !is_over()) {
            pads.retain(Pad::is_live);
            for pad in pads.iter().filter(|pad| pad.is_own || !raised) {
                // SAFETY: the pad is live, and its group is cancelled.
                unsafe { driver::fill(pad.address, raised.into(), pad.length / 4, stream) };
            }
            driver::await_stream(stream);
            std::thread::sleep(BEAT);
        }
    }
    if let Ok(second) = second {
        driver::destroy_context(second);
    }
}

pub fn wind_down() {
    // Python's shutdown frees the memory, and waits for the GPU to do so.
    fault::await_until(TIMEOUT, || MEMORIES.filling.load(SeqCst) == 0);
    MEMORIES.exiting.store(true, SeqCst);
    fault::await_until(TIMEOUT, || MEMORIES.filling.load(SeqCst) == 0);
}

/// A method that launches a kernel. It ignores the words beyond its own arguments.
macro_rules! signals {
    ($name:expr) => {
        hook!($name, |real, memory: usize, a: usize, b: usize, c: usize| -> () {
            // SAFETY: this is a method of that class.
            unsafe { admit(memory) };
            real(memory, a, b, c);
        })
    };
}

static REAL_RENDEZVOUS: AtomicUsize = AtomicUsize::new(0);

extern "C-unwind" fn rendezvous(result: usize, owner: usize, a: usize, b: usize) -> usize {
    // SAFETY: the function is stored before any slot leads here. Its result is a smart pointer to
    // that class, or an empty one.
    unsafe {
        let returned = returned::call(REAL_RENDEZVOUS.load(SeqCst), result, [owner, a, b, 0, 0, 0]);
        admit(abi::pointee(result as *const usize));
        returned
    }
}

pub fn hooks() -> Vec<Hook> {
    vec![
        signals!(BARRIER),
        signals!(PUT_SIGNAL),
        signals!(WAIT_SIGNAL),
        Hook {
            name: RENDEZVOUS,
            real: &REAL_RENDEZVOUS,
            replacement: returning_object!(rendezvous).address(),
        },
    ]
}
