//! Follows collectives into CUDA graphs, so that a replay counts as the calls that it holds.
//!
//! A collective is credited to every capture that is under way, since it reaches one through
//! other streams or a nested graph. A graph that holds none is launched untouched.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::RwLock;
use rankwatch_core::types::call::{Op, Route, Signature};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::captures::{Held, begin_capture, end_capture, note_captured};
use super::{launch, strays};
use crate::hooks::cuda;
use crate::state::calls::{self, Refused};
use crate::state::{failures, keeper, unwatched};
use crate::sys::abi::torch;
use crate::sys::driver;
use crate::sys::patch::Hook;

/// By the handle of a graph, or of an executable graph.
type Table = RwLock<FxHashMap<usize, Arc<[Held]>>>;

static GRAPHS: Table = RwLock::new(FxHashMap::with_hasher(FxBuildHasher));
static EXECUTABLES: Table = RwLock::new(FxHashMap::with_hasher(FxBuildHasher));

/// Notes what the handle that a call has just stored at `place` holds.
///
/// # Safety
/// `place` must be null, or where the call has stored its handle.
unsafe fn remember(
    table: &Table,
    code: c_int,
    place: *const usize,
    held: Option<Arc<[Held]>>,
) -> c_int {
    if code == 0 && !place.is_null() {
        // SAFETY: the caller has given this place, and the call has filled it.
        let handle = unsafe { *place };
        match held.filter(|held| !held.is_empty()) {
            Some(held) => table.write().insert(handle, held),
            None => table.write().remove(&handle),
        };
    }
    code
}

fn held_by(table: &Table, handle: usize) -> Option<Arc<[Held]>> {
    table.read().get(&handle).cloned()
}

/// Records one call in each group. It takes as many places in the channel as the graph holds
/// collectives, so the counts agree with those of a rank that makes them one by one.
fn record(held: &[Held], stream: usize) -> Result<(), Refused> {
    held.iter().try_for_each(|&Held { group, collectives }| {
        if unwatched::is_ours(group) {
            strays::begin(Op::GraphReplay, stream);
            return if group.is_cancelled() { Err(Refused) } else { Ok(()) };
        }
        let signature = Signature { count: Some(collectives), ..Signature::bare(Op::GraphReplay) };
        calls::enter(group, Route::All, signature, false)?;
        launch::start_current(0, stream);
        calls::leave(true);
        Ok(())
    })
}

fn replay(executable: usize, stream: usize, real: impl FnOnce() -> c_int) -> c_int {
    let watched = keeper::get().is_some() && calls::current().is_none();
    let Some(held) = watched.then(|| held_by(&EXECUTABLES, executable)).flatten() else {
        return real();
    };
    if driver::is_capturing(stream) {
        held.iter().for_each(|calls| note_captured(calls.group, calls.collectives));
        return real();
    }
    let code = record(&held, stream).map(|()| real());
    launch::mark_ends();
    strays::follow();
    code.unwrap_or_else(|Refused| {
        torch::throw(failures::REFUSAL);
        0
    })
}

/// CUDA 11 has two more arguments, and a function ignores the words beyond its own.
macro_rules! instantiates {
    ($name:literal) => {
        hook!($name, |real, new: *mut usize, graph: usize, a: usize, b: usize, c: usize| -> c_int {
            // SAFETY: CUDA was given the same place.
            unsafe {
                remember(&EXECUTABLES, real(new, graph, a, b, c), new, held_by(&GRAPHS, graph))
            }
        })
    };
}

/// Destructors make these calls, so a dead context is forgiven.
macro_rules! destroys {
    ($name:literal, $table:ident) => {
        hook!($name, |real, handle: usize| -> c_int {
            $table.write().remove(&handle);
            cuda::forgive(real(handle))
        })
    };
}

pub fn hooks() -> Vec<Hook> {
    vec![
        hook!("cudaStreamBeginCapture", |real, stream: usize, mode: c_int| -> c_int {
            let code = real(stream, mode);
            if code == 0 {
                begin_capture(stream);
            }
            code
        }),
        hook!("cudaStreamEndCapture", |real, stream: usize, new: *mut usize| -> c_int {
            // SAFETY: CUDA was given the same place.
            unsafe { remember(&GRAPHS, real(stream, new), new, end_capture(stream)) }
        }),
        instantiates!("cudaGraphInstantiate"),
        instantiates!("cudaGraphInstantiateWithFlags"),
        instantiates!("cudaGraphInstantiateWithParams"),
        destroys!("cudaGraphDestroy", GRAPHS),
        destroys!("cudaGraphExecDestroy", EXECUTABLES),
        hook!("cudaGraphLaunch", |real, executable: usize, stream: usize| -> c_int {
            replay(executable, stream, || real(executable, stream))
        }),
    ]
}
