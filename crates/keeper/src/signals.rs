//! Passes each signal on to the worker, unless the worker has got it by itself.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::types::cause::{Exit, is_stop_signal};

use crate::witness::Witness;
use crate::worker::Worker;

/// How long a sender that signals processes one by one gets to reach the witness.
const SPREAD: Duration = Duration::from_millis(30);

/// These are about the keeper itself.
const OWN: [Signal; 7] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGILL,
    Signal::SIGFPE,
    Signal::SIGABRT,
    Signal::SIGPIPE,
    Signal::SIGXFSZ,
];

/// The process that signals are passed on to.
pub trait Recipient {
    fn was_born_by(&self, time: Time) -> bool;
    /// Whether a signal to this process's group would miss it.
    fn has_left_the_group(&self) -> bool;
    fn signal(&mut self, signal: i32);
}

impl Recipient for Worker {
    fn was_born_by(&self, time: Time) -> bool {
        Worker::was_born_by(self, time)
    }

    fn has_left_the_group(&self) -> bool {
        false
    }

    fn signal(&mut self, signal: i32) {
        Worker::signal(self, signal);
    }
}

pub struct Signals {
    pub descriptor: SignalFd,
    /// The mask that the launcher gave, which the worker gets.
    pub inherited: SigSet,
    /// When each signal first came, and how often.
    waiting: BTreeMap<i32, (Time, u32)>,
}

impl Signals {
    /// Threads that start afterwards inherit the mask.
    pub fn block() -> io::Result<Self> {
        let mut all = SigSet::all();
        OWN.into_iter().for_each(|signal| all.remove(signal));
        let inherited = all.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let descriptor =
            SignalFd::with_flags(&all, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { descriptor, inherited, waiting: BTreeMap::new() })
    }

    pub fn receive(&mut self, now: Time) -> Vec<i32> {
        let arrived = std::iter::from_fn(|| self.descriptor.read_signal().ok().flatten());
        let arrived: Vec<_> = arrived.map(|info| info.ssi_signo as i32).collect();
        for &signal in arrived.iter().filter(|signal| **signal != libc::SIGCHLD) {
            self.waiting.entry(signal).or_insert((now, 0)).1 += 1;
        }
        arrived
    }

    /// A sidecar is not where signals for the worker go.
    pub fn discard(&mut self) {
        self.waiting.clear();
    }

    pub fn patience(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(SPREAD / 3)
    }

    pub fn forward(&mut self, now: Time, witness: &mut Witness, worker: &mut impl Recipient) {
        self.waiting.retain(|&signal, &mut (since, count)| {
            if now < since + SPREAD {
                return true;
            }
            let missed = !witness.also_got(signal)
                || !worker.was_born_by(since)
                || worker.has_left_the_group();
            // Any other signal would kill a worker that has yet to set its handlers.
            if missed && (worker.was_born_by(since) || is_stop_signal(signal)) {
                (0..count).for_each(|_| worker.signal(signal));
            }
            if let Ok(stop @ (Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU)) =
                signal.try_into()
            {
                // The shell waits for the keeper to stop, not for the worker.
                take_default_action(stop);
            }
            false
        });
    }
}

/// Real-time signals too, which `nix` has no names for.
pub fn send(pid: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid.as_raw(), signal) };
}

/// Consumes a blocked signal, and says whether it was pending.
pub fn take_pending(signal: i32) -> bool {
    let mut set = *SigSet::empty().as_ref();
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the set and the time are valid, and no details are asked for.
    let mut take = || unsafe {
        libc::sigaddset(&mut set, signal);
        libc::sigtimedwait(&set, std::ptr::null_mut(), &at_once) == signal
    };
    // Real-time signals queue up.
    std::iter::from_fn(|| take().then_some(())).count() > 0
}

/// For a wait before there is a worker to pass the signal on to.
pub fn exit_if_told_to_stop() {
    if let Some(signal) = (1..32).find(|signal| is_stop_signal(*signal) && take_pending(*signal)) {
        exit_like(Exit::Signal(signal));
    }
}

fn take_default_action(signal: Signal) {
    let only = SigSet::from(signal);
    let _ = (raise(signal), only.thread_unblock(), only.thread_block());
}

/// Ends this process in the way that the worker ended.
pub fn exit_like(exit: Exit) -> ! {
    let status = match exit {
        Exit::Status(status) => status,
        Exit::Signal(number) => {
            if let Ok(signal) = Signal::try_from(number) {
                // The worker's core file is the one that is wanted.
                let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
                let _ = nix::sys::prctl::set_dumpable(false);
                // SAFETY: the default action runs no handler.
                let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
                take_default_action(signal);
            }
            128 + number
        }
    };
    std::process::exit(status)
}
