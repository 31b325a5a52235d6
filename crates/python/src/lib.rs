//! `rankwatch._native`: the one layer that knows both Python and the taps.

mod command;
mod commits;
mod conveyor;
mod courier;
mod faults;
mod groups;
mod sites;
mod translate;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::command::main;
    #[pymodule_export]
    use crate::commits::{
        await_count, begin_commit, end_commit, free_slot, is_preempted, preempt, spare_loader,
        tell_commit_wait, tell_state_made, watch_sigterm, watches_sigterm,
    };
    #[pymodule_export]
    use crate::conveyor::Conveyor;
    #[pymodule_export]
    use crate::faults::{
        await_echo, awaits_restart, context_is_dead, declare, fail, fault_is_abandoned,
        fault_is_open, is_tainted, notice, owe_again, owed, raise_in, reform, serve,
        take_unsighted,
    };
    #[pymodule_export]
    use crate::groups::{Group, attach, era, has_open_gpu_calls, join, known_nccl, pass_cards};
    #[pymodule_export]
    use crate::sites::{Located, handled_at_last_call};
    #[pymodule_export]
    use crate::worker::{
        Commission, await_gloo, connect, enter_phase, has_issued, is_blind, is_watched, issuer,
        leave_phase, policy, send_sighting, set_debugging, tell_callbacks_done, tell_exiting,
        tell_misfit, want_callbacks, wind_down,
    };

    #[pymodule_export]
    const SOCKET: &str = rankwatch_core::worker_message::SOCKET;
    #[pymodule_export]
    const STANDBY: &str = rankwatch_core::worker_message::STANDBY;
    #[pymodule_export]
    const PREEMPTED: i32 = rankwatch_core::cause::PREEMPTED;
    #[pymodule_export]
    const DUMP_SIGNAL: i32 = rankwatch_core::worker_message::DUMP_SIGNAL;
    #[pymodule_export]
    const INTERRUPT_SIGNAL: i32 = rankwatch_core::worker_message::INTERRUPT_SIGNAL;
}
