//! Tells a frozen fork server or saver from a slow one.

use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::types::duration::{Limit, spent};

use crate::sys::procfs;

const SAMPLE_EVERY: Duration = Duration::from_millis(250);
/// A process that is stopped is not busy with anything, so it is given up sooner.
const STOPPED: Duration = Duration::from_secs(3);

/// What the kernel says of a process's main thread.
#[derive(Clone, Copy, Default)]
struct Sample {
    state: Option<char>,
    context_switches: u64,
}

impl Sample {
    fn take(pid: Pid) -> Self {
        let switches = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        Self {
            state: procfs::stat(pid).map(|stat| stat.state),
            context_switches: procfs::numbers(pid, "status", &switches).iter().sum(),
        }
    }

    fn is_stopped(self) -> bool {
        matches!(self.state, Some('T' | 't'))
    }
}

pub fn is_stopped(pid: Pid) -> bool {
    Sample::take(pid).is_stopped()
}

#[derive(Default)]
pub struct Liveness {
    latest: Sample,
    sampled_at: Time,
    alive_at: Option<Time>,
}

impl Liveness {
    /// The process has spoken.
    pub fn hear(&mut self, now: Time) {
        self.alive_at = Some(now);
    }

    /// Whether the process has neither run, nor waited for a processor, nor spoken for too long.
    pub fn is_frozen(&mut self, now: Time, pid: Pid, unresponsive: Limit) -> bool {
        if now >= self.sampled_at + SAMPLE_EVERY {
            let sample = Sample::take(pid);
            let has_run = sample.context_switches != self.latest.context_switches;
            if has_run || matches!(sample.state, Some('R') | None) {
                self.alive_at = Some(now);
            }
            (self.latest, self.sampled_at) = (sample, now);
        }
        let silent = now.saturating_sub(*self.alive_at.get_or_insert(now));
        // An idle fork server wakes only once a second.
        silent >= STOPPED && (self.latest.is_stopped() || spent(unresponsive, silent))
    }
}
