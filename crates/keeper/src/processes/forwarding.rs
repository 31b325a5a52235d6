//! Passes each signal on to the worker, unless the worker has got it by itself.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rankwatch_core::Time;
use rankwatch_core::types::cause::is_stop_signal;

use crate::processes::sentinel::Sentinel;
use crate::processes::worker::Worker;
use crate::sys::signals::take_default_action;

/// How long a sender that signals processes one by one gets to reach the sentinel.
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

    pub fn timeout(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(SPREAD / 3)
    }

    pub fn forward(&mut self, now: Time, sentinel: &mut Sentinel, worker: &mut impl Recipient) {
        self.waiting.retain(|&signal, &mut (since, count)| {
            if now < since + SPREAD {
                return true;
            }
            let missed = !sentinel.also_got(signal)
                || !worker.was_born_by(since)
                || worker.has_left_the_group();
            tracing::debug!(signal, count, missed, "received a signal");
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
