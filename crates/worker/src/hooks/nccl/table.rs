//! What each NCCL function is to the hooks. A new function is one line here.

use std::ffi::c_int;

use rankwatch_core::types::call::Op;

use super::{Code, comms, launch};
use crate::sys::patch::Hook;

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
    ($name:literal, $op:ident, [$($buffer:ident),*], $($before:ident),*; $($after:ident),*) => {
        hook!($name, |real $(, $buffer: usize)* $(, $before: usize)*, comm: usize, stream: usize $(, $after: usize)*| -> Code {
            launch::launch(Op::$op, (comm, stream), &[$($buffer),*], || real($($buffer,)* $($before,)* comm, stream $(, $after)*))
        })
    };
}

/// Makes a communicator, and stores it in `new` long before it returns.
macro_rules! connects {
    ($name:literal, $($argument:ident: $type:ty),*) => {
        hook!($name, |real, new: *mut usize $(, $argument: $type)*| -> Code {
            // SAFETY: NCCL is given the same place.
            unsafe { comms::connect(new, || real(new $(, $argument)*)) }
        })
    };
}

/// Makes a communicator from another. Cancelling the parent ends the wait.
macro_rules! derives {
    ($name:literal, $($before:ident),*; $($after:ident),*) => {
        hook!($name, |real, parent: usize $(, $before: usize)*, new: *mut usize $(, $after: usize)*| -> Code {
            // SAFETY: NCCL is given the same place.
            unsafe { comms::derive(parent, Some(new), || real(parent $(, $before)*, new $(, $after)*)) }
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
        launches!("ncclAllReduce", AllReduce, [input, output], count, dtype, op;),
        launches!("ncclAllGather", AllGather, [input, output], count, dtype;),
        launches!("ncclReduceScatter", ReduceScatter, [input, output], count, dtype, op;),
        launches!("ncclAlltoAll", AllToAll, [input, output], count, dtype;),
        launches!("ncclBroadcast", Broadcast, [input, output], count, dtype, root;),
        launches!("ncclBcast", Broadcast, [data], count, dtype, root;),
        launches!("ncclReduce", Reduce, [input, output], count, dtype, op, root;),
        launches!("ncclGather", Gather, [input, output], count, dtype, root;),
        launches!("ncclScatter", Scatter, [input, output], count, dtype, root;),
        launches!("ncclSend", Send, [data], count, dtype, peer;),
        launches!("ncclRecv", Recv, [data], count, dtype, peer;),
        launches!("ncclAllReduceConfig", AllReduce, [input, output], count, dtype, op; config),
        launches!("ncclAllGatherConfig", AllGather, [input, output], count, dtype; config),
        launches!("ncclReduceScatterConfig", ReduceScatter, [input, output], count, dtype, op; config),
        launches!("ncclAlltoAllConfig", AllToAll, [input, output], count, dtype; config),
        launches!("ncclBroadcastConfig", Broadcast, [input, output], count, dtype, root; config),
        launches!("ncclReduceConfig", Reduce, [input, output], count, dtype, op, root; config),
        launches!("ncclGatherConfig", Gather, [input, output], count, dtype, root; config),
        launches!("ncclScatterConfig", Scatter, [input, output], count, dtype, root; config),
        launches!("ncclPutSignal", Send, [data], count, dtype, peer, window, offset, signal, context, flags;),
        launches!("ncclSignal", Send, [], peer, signal, context, flags;),
        launches!("ncclWaitSignal", Recv, [], count, signals;),
        connects!("ncclCommInitRankConfig", size: c_int, id: UniqueId, rank: c_int, config: usize),
        connects!("ncclCommInitRankScalable", size: c_int, rank: c_int, count: c_int, ids: usize, config: usize),
        // If this form fails it frees the communicator, so that cannot be cancelled meanwhile.
        hook!("ncclCommInitRank", |real,
                                   new: *mut usize,
                                   size: c_int,
                                   id: UniqueId,
                                   rank: c_int|
         -> Code {
            // SAFETY: NCCL is given the same place.
            unsafe { comms::derive(0, Some(new), || real(new, size, id, rank)) }
        }),
        hook!("ncclCommSplit", |real,
                                parent: usize,
                                color: c_int,
                                key: c_int,
                                new: *mut usize,
                                config: usize|
         -> Code {
            // A rank with no color takes part, and gets no communicator.
            let place = if color < 0 { None } else { Some(new) };
            // SAFETY: NCCL is given the same place.
            unsafe { comms::derive(parent, place, || real(parent, color, key, new, config)) }
        }),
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
            // SAFETY: NCCL is given the same place.
            let code = unsafe { comms::async_error(comm, error, || real(comm, error)) };
            // SAFETY: the caller has given this place for the answer.
            launch::note_state(unsafe { error.as_ref() }.copied());
            code
        }),
        hook!("ncclGroupStart", |real| -> Code { launch::start_batch(|| real()) }),
        hook!("ncclGroupEnd", |real| -> Code { launch::end_batch(|| real()) }),
        hook!("ncclGroupSimulateEnd", |real, info: usize| -> Code {
            launch::end_batch(|| real(info))
        }),
    ]
}

/// Every function that is hooked or listed as harmless.
pub fn known() -> Vec<&'static str> {
    hooks().iter().map(|hook| hook.name).chain(HARMLESS).collect()
}
