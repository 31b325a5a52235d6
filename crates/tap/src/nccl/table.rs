//! What each NCCL function is to the taps. A new function is one line here.

use std::ffi::c_int;

use super::{Code, comms, launch};
use crate::hook::Hook;

/// These neither wait for other ranks nor put work on a stream, and stay valid after a cancel.
const HARMLESS: [&str; 24] = [
    "ncclCommCount",
    "ncclCommUserRank",
    "ncclCommMemStats",
    "ncclCommGetUniqueId",
    "ncclGetErrorString",
    "ncclGetLastError",
    "ncclGetUniqueId",
    "ncclGetVersion",
    "ncclSetEncryption",
    "ncclMemAlloc",
    "ncclMemFree",
    "ncclRedOpCreatePreMulSum",
    "ncclRedOpDestroy",
    "ncclWinGetUserPtr",
    "ncclGetLsaMultimemDevicePointer",
    "ncclGetMultimemDeviceLeInfo",
    "ncclGetPeerDeviceLeInfo",
    "ncclGetPeerDevicePointer",
    "ncclGetLsaDevicePointer",
    "ncclGetMultimemDevicePointer",
    "ncclCommCuDevice",
    "ncclCommQueryProperties",
    // Its communicators stay within one process.
    "ncclCommInitAll",
    "ncclCommRegister",
];

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u64; 16]);

/// Puts work on a stream. The buffers that it touches are in brackets.
macro_rules! launches {
    ($name:literal, [$($buffer:ident),*], $($before:ident),*; $($after:ident),*) => {
        hook!($name, |real $(, $buffer: usize)* $(, $before: usize)*, comm: usize, stream: usize $(, $after: usize)*| -> Code {
            launch::launch(comm, stream, &[$($buffer),*], || real($($buffer,)* $($before,)* comm, stream $(, $after)*))
        })
    };
}

/// Makes a communicator, and stores it in `new` long before it returns.
macro_rules! connects {
    ($name:literal, $($argument:ident: $type:ty),*) => {
        hook!($name, |real, new: *mut usize $(, $argument: $type)*| -> Code {
            comms::connect(new, || real(new $(, $argument)*))
        })
    };
}

/// Makes a communicator from another. Cancelling the parent ends the wait.
macro_rules! derives {
    ($name:literal, $($before:ident),*; $($after:ident),*) => {
        hook!($name, |real, parent: usize $(, $before: usize)*, new: *mut usize $(, $after: usize)*| -> Code {
            comms::derive(parent, new, || real(parent $(, $before)*, new $(, $after)*))
        })
    };
}

/// Does something with a communicator. On a cancelled one it is skipped, with this result.
macro_rules! uses {
    ($name:literal, $instead:expr $(, $argument:ident)*) => {
        hook!($name, |real, comm: usize $(, $argument: usize)*| -> Code {
            comms::unless_cancelled(comm, $instead, || real(comm $(, $argument)*))
        })
    };
}

macro_rules! frees {
    ($name:literal) => {
        hook!($name, |real, comm: usize| -> Code { comms::free(comm, || real(comm)) })
    };
}

pub fn hooks() -> Vec<Hook> {
    use super::{REMOTE_ERROR as FAIL, SUCCESS as SUCCEED};
    vec![
        launches!("ncclAllReduce", [input, output], count, dtype, op;),
        launches!("ncclAllGather", [input, output], count, dtype;),
        launches!("ncclReduceScatter", [input, output], count, dtype, op;),
        launches!("ncclAlltoAll", [input, output], count, dtype;),
        launches!("ncclBroadcast", [input, output], count, dtype, root;),
        launches!("ncclBcast", [data], count, dtype, root;),
        launches!("ncclReduce", [input, output], count, dtype, op, root;),
        launches!("ncclGather", [input, output], count, dtype, root;),
        launches!("ncclScatter", [input, output], count, dtype, root;),
        launches!("ncclSend", [data], count, dtype, peer;),
        launches!("ncclRecv", [data], count, dtype, peer;),
        launches!("ncclAllReduceConfig", [input, output], count, dtype, op; config),
        launches!("ncclAllGatherConfig", [input, output], count, dtype; config),
        launches!("ncclReduceScatterConfig", [input, output], count, dtype, op; config),
        launches!("ncclAlltoAllConfig", [input, output], count, dtype; config),
        launches!("ncclBroadcastConfig", [input, output], count, dtype, root; config),
        launches!("ncclReduceConfig", [input, output], count, dtype, op, root; config),
        launches!("ncclGatherConfig", [input, output], count, dtype, root; config),
        launches!("ncclScatterConfig", [input, output], count, dtype, root; config),
        launches!("ncclPutSignal", [data], count, dtype, peer, window, offset, signal, context, flags;),
        launches!("ncclSignal", [], peer, signal, context, flags;),
        launches!("ncclWaitSignal", [], count, signals;),
        connects!("ncclCommInitRankConfig", size: c_int, id: UniqueId, rank: c_int, config: usize),
        connects!("ncclCommInitRankScalable", size: c_int, rank: c_int, count: c_int, ids: usize, config: usize),
        // If this form fails it frees the communicator, so that cannot be cancelled meanwhile.
        hook!("ncclCommInitRank", |real,
                                   new: *mut usize,
                                   size: c_int,
                                   id: UniqueId,
                                   rank: c_int|
         -> Code {
            comms::derive(0, new, || real(new, size, id, rank))
        }),
        derives!("ncclCommSplit", color, key; config),
        derives!("ncclCommShrink", ranks, count; config, flags),
        derives!("ncclCommGrow", size, id, rank; config),
        uses!("ncclCommWindowRegister", FAIL, buffer, size, window, flags),
        uses!("ncclDevCommCreate", FAIL, requirements, new),
        uses!("ncclCommSuspend", FAIL, flags),
        uses!("ncclCommResume", FAIL),
        uses!("ncclCommFinalize", SUCCEED),
        uses!("ncclCommRevoke", SUCCEED, flags),
        uses!("ncclCommDeregister", SUCCEED, handle),
        uses!("ncclCommWindowDeregister", SUCCEED, window),
        uses!("ncclDevCommDestroy", SUCCEED, device_comm),
        frees!("ncclCommDestroy"),
        frees!("ncclCommAbort"),
        hook!("ncclCommGetAsyncError", |real, comm: usize, error: *mut Code| -> Code {
            comms::async_error(comm, error, || real(comm, error))
        }),
        hook!("ncclGroupStart", |real| -> Code { launch::start_batch(|| real()) }),
        hook!("ncclGroupEnd", |real| -> Code { launch::end_batch(|| real()) }),
        hook!("ncclGroupSimulateEnd", |real, info: usize| -> Code {
            launch::end_batch(|| real(info))
        }),
    ]
}

/// Every function that is tapped or listed as harmless.
pub fn known() -> Vec<&'static str> {
    hooks().iter().map(|hook| hook.name).chain(HARMLESS).collect()
}
