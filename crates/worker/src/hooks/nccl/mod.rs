//! Hooks on every NCCL function that torch imports.

mod batch;
mod captures;
mod comms;
mod graphs;
mod launch;
mod strays;
mod table;

use std::ffi::c_int;

pub use batch::begin_estimate;
pub(crate) use batch::{is_batching, is_estimating};
pub(crate) use captures::note_captured;
pub(crate) use comms::{cancel, wind_down};
pub(crate) use launch::after_call;
pub use table::known;

use crate::sys::elf::Import;
use crate::sys::patch;

/// `ncclResult_t`.
type Code = c_int;
const SUCCESS: Code = 0;
const INVALID_ARGUMENT: Code = 4;
const INVALID_USAGE: Code = 5;
/// What a call on a cancelled communicator gives.
const REMOTE_ERROR: Code = 6;
const IN_PROGRESS: Code = 7;

/// Whether NCCL or the network has failed, rather than the caller.
fn is_failure(code: Code) -> bool {
    !matches!(code, SUCCESS | INVALID_ARGUMENT | INVALID_USAGE | IN_PROGRESS)
}

/// False where torch has NCCL linked in statically, or has none.
pub(crate) fn attach(imports: &[Import]) -> bool {
    patch::rebind(imports, &graphs::hooks());
    let unbound = patch::rebind(imports, &table::hooks());
    let needed = [
        "ncclAllReduce",
        "ncclCommAbort",
        "ncclGroupStart",
        "ncclGroupEnd",
        "ncclCommGetAsyncError",
    ];
    !needed.iter().any(|name| unbound.contains(name))
}

pub(crate) fn unknown(imports: &[Import]) -> Vec<String> {
    let known = known();
    let names = imports.iter().filter(|import| import.name.starts_with(b"nccl"));
    let names = names.map(|import| String::from_utf8_lossy(import.name).into_owned());
    names.filter(|name| !known.contains(&name.as_str())).collect()
}
