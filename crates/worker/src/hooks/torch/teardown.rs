//! Keeps the NCCL backend of torch 2.15 and later from aborting the process.
//!
//! That backend remembers an error that any thread has met, such as a cancelled split or an event
//! in a dead context, and its watchdog then aborts for it. Hiding errors from the watchdog's own
//! calls is therefore not enough.

use std::ffi::{CStr, c_char};

use super::lazy;
use crate::hooks::cuda;
use crate::state::groups::{self, Group};
use crate::state::{gpu, keeper};
use crate::sys::abi;
use crate::sys::abi::nccl2::{ABORT_HOOKS, HANDLER};
use crate::sys::patch::Hook;

fn group_of(backend: usize) -> Option<&'static Group> {
    keeper::get().and_then(|_| groups::at(backend).or_else(lazy::group))
}

fn has_faulted(backend: usize) -> bool {
    group_of(backend).is_some_and(Group::is_cancelled) || cuda::check()
}

/// Whether rankwatch answers for this failure, though it may not be a fault yet. A timeout that
/// torch finds is one that was left to it.
fn is_ours(backend: usize, reason: &CStr) -> bool {
    group_of(backend).is_some()
        && keeper::policy().intervenes()
        && !gpu::is_blind()
        && !reason.to_bytes().starts_with(b"timeout")
}

pub fn hooks() -> Vec<Hook> {
    vec![
        hook!(HANDLER, |real, backend: usize, reason: *const *const c_char| -> () {
            // SAFETY: the reason is a `std::string`.
            if !is_ours(backend, unsafe { abi::string_text(reason) }) && !has_faulted(backend) {
                real(backend, reason);
            }
        }),
        hook!(ABORT_HOOKS, |real, backend: usize| -> () {
            if !has_faulted(backend) {
                real(backend);
            }
        }),
    ]
}
