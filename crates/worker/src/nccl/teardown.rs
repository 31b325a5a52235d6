//! Keeps the NCCL backend of torch 2.15 and later from aborting the process.
//!
//! That backend remembers an error that any thread has met, such as a cancelled split or an event
//! in a dead context, and its watchdog then aborts for it. Hiding errors from the watchdog's own
//! calls is therefore not enough.

use std::ffi::{CStr, c_char};

use crate::groups::{self, Group};
use crate::hook::Hook;
use crate::torch::lazy;
use crate::{cuda, keeper};

/// `c10d::nccl2::ProcessGroupNCCL::handleWatchdogFailure(const std::string&)`.
const HANDLER: &str = "_ZN4c10d5nccl216ProcessGroupNCCL21handleWatchdogFailure\
                       ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
/// `c10d::nccl2::ProcessGroupNCCL::runAbortHooks()`. One hook dumps the flight recorder on the
/// watchdog's thread, which holds up `destroy_process_group()` and can crash the exit.
const ABORT_HOOKS: &str = "_ZN4c10d5nccl216ProcessGroupNCCL13runAbortHooksEv";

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
        && !cuda::is_blind()
        && !reason.to_bytes().starts_with(b"timeout")
}

pub fn hooks() -> Vec<Hook> {
    vec![
        hook!(HANDLER, |real, backend: usize, reason: *const *const c_char| -> () {
            // SAFETY: a `std::string` begins with the address of its text, which ends in a zero.
            if !is_ours(backend, unsafe { CStr::from_ptr(*reason) }) && !has_faulted(backend) {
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
