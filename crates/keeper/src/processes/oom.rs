//! Tells a kill by the kernel's OOM killer from any other SIGKILL.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::Time;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// Follows the count of OOM kills in the worker's cgroup, which rises before the signal is sent.
#[derive(Default)]
pub struct OomWatch {
    counter: Option<PathBuf>,
    /// The last two counts, older first. The newer may already include the worker's death.
    counts: [Option<u64>; 2],
    sampled_at: Option<Time>,
}

fn count_in(file: &PathBuf) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn counter_of(pid: Pid) -> Option<PathBuf> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let files =
        cgroups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
            ("memory", path) => Some(format!("/sys/fs/cgroup/memory{path}/memory.oom_control")),
            ("", path) => Some(format!("/sys/fs/cgroup{path}/memory.events")),
            _ => None,
        });
    files.chain(["/proc/vmstat".to_owned()]).map(PathBuf::from).find(|it| count_in(it).is_some())
}

impl OomWatch {
    pub fn sample(&mut self, now: Time, pid: Pid) {
        if self.sampled_at.is_some_and(|at| now < at + SAMPLE_EVERY) {
            return;
        }
        self.sampled_at = Some(now);
        let counter = counter_of(pid);
        let count = counter.as_ref().and_then(count_in);
        self.counts = [if counter == self.counter { self.counts[1] } else { count }, count];
        self.counter = counter;
    }

    pub fn has_struck(&self) -> bool {
        let count = self.counter.as_ref().and_then(count_in);
        count.zip(self.counts[0]).is_some_and(|(now, before)| now > before)
    }
}
