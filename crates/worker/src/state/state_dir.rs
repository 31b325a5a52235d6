//! The worker's two waits for the state folder: until the job may use it, and, where the keeper is
//! a sidecar, until the last save is there.

use std::sync::Once;
use std::time::Duration;

use libc::{c_int, c_void};
use parking_lot::{Condvar, Mutex};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Exit;

use super::{RUNTIME, keeper};
use crate::sys::thread;

unsafe extern "C" {
    /// As `atexit`, and the handler is given the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

struct Answers {
    turn: Option<Result<(), String>>,
    saved: Option<bool>,
    /// The script has made its State under a sidecar, and the exit has yet to wait.
    holds_exit: bool,
    keeper_is_gone: bool,
}

pub(crate) struct StateDir {
    answers: Mutex<Answers>,
    answered: Condvar,
}

impl StateDir {
    pub(super) const fn new() -> Self {
        Self {
            answers: Mutex::new(Answers {
                turn: None,
                saved: None,
                holds_exit: false,
                keeper_is_gone: false,
            }),
            answered: Condvar::new(),
        }
    }
}

pub(crate) fn hear_turn(answer: Result<(), String>) {
    RUNTIME.state_dir.answers.lock().turn = Some(answer);
    RUNTIME.state_dir.answered.notify_all();
}

pub(crate) fn hear_last_save(saved: bool) {
    RUNTIME.state_dir.answers.lock().saved = Some(saved);
    RUNTIME.state_dir.answered.notify_all();
}

pub(crate) fn lose_keeper() {
    let mut answers = RUNTIME.state_dir.answers.lock();
    answers.keeper_is_gone = true;
    answers.turn.get_or_insert(Ok(()));
    RUNTIME.state_dir.answered.notify_all();
}

/// `None` if there is no answer yet. An error says who has the folder.
pub fn await_turn(timeout: Duration) -> Option<Result<(), String>> {
    let mut answers = RUNTIME.state_dir.answers.lock();
    RUNTIME.state_dir.answered.wait_while_for(
        &mut answers,
        |answers| answers.turn.is_none(),
        timeout,
    );
    if answers.turn == Some(Ok(())) && keeper::get().is_some_and(|own| own.worker_config.sidecar) {
        answers.holds_exit = true;
        static HOOKED: Once = Once::new();
        // SAFETY: Python never unloads this library, and the handler ignores the argument.
        HOOKED.call_once(|| _ = unsafe { on_exit(at_exit, std::ptr::null_mut()) });
    }
    answers.turn.clone()
}

/// Runs after Python has shut down, so the script has lost no exit handler if the status changes.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let honest = await_last_save(status);
    if honest != status {
        // SAFETY: a null stream stands for all of them.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(honest);
        }
    }
}

/// Takes the status that the process is about to exit with, and returns the one that it should.
pub fn await_last_save(status: c_int) -> c_int {
    // A forked child has no keeper, and may have inherited the lock as held.
    if keeper::get().is_none() {
        return status;
    }
    let mut answers = RUNTIME.state_dir.answers.lock();
    if !std::mem::take(&mut answers.holds_exit) {
        return status;
    }
    answers.saved = None;
    drop(answers);
    let exit = Exit::Status(status & 0xFF);
    let claims_a_save = exit == Exit::SUCCESS || exit == Exit::PREEMPTED;
    if !claims_a_save {
        keeper::tell(&FromWorker::Failing);
    }
    keeper::tell(&FromWorker::Exiting);
    let mut answers = RUNTIME.state_dir.answers.lock();
    RUNTIME
        .state_dir
        .answered
        .wait_while(&mut answers, |answers| answers.saved.is_none() && !answers.keeper_is_gone);
    if answers.saved == Some(true) || !claims_a_save {
        return status;
    }
    let text = "rankwatch: this rank exits with status 1, because its last commit is not saved\n";
    thread::print_warning(text);
    1
}
