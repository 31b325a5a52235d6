//! Tells a kill by the kernel's OOM killer from any other SIGKILL.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_memory::cgroup;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

/// Follows the count of OOM kills in the worker's cgroup, which rises before the signal is sent.
#[derive(Default)]
pub struct OomWatch {
    /// The cgroups that `counter` was found for. The list of mounts is too long to read each time.
    memberships: String,
    counter: Option<PathBuf>,
    /// The last two counts, older first. The newer may already include the worker's death.
    counts: [Option<u64>; 2],
    sampled_at: Option<Time>,
}

fn count_in(file: &PathBuf) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn counter_of(memberships: &str) -> Option<PathBuf> {
    let cgroups = cgroup::resolve(memberships, &cgroup::read(Path::new("/proc/self/mountinfo")));
    let files = cgroups.into_iter().map(|cgroup| match cgroup.version {
        1 => cgroup.folder.join("memory.oom_control"),
        _ => cgroup.folder.join("memory.events"),
    });
    files.chain([PathBuf::from("/proc/vmstat")]).find(|file| count_in(file).is_some())
}

impl OomWatch {
    pub fn sample(&mut self, now: Time, pid: Pid) {
        if self.sampled_at.is_some_and(|at| now < at + SAMPLE_EVERY) {
            return;
        }
        self.sampled_at = Some(now);
        let memberships = cgroup::read(Path::new(&format!("/proc/{pid}/cgroup")));
        let known = self.counter.clone().filter(|_| memberships == self.memberships);
        let counter = known.or_else(|| counter_of(&memberships));
        let count = counter.as_ref().and_then(count_in);
        self.counts = [if counter == self.counter { self.counts[1] } else { count }, count];
        (self.counter, self.memberships) = (counter, memberships);
    }

    pub fn has_struck(&self) -> bool {
        let count = self.counter.as_ref().and_then(count_in);
        count.zip(self.counts[0]).is_some_and(|(now, before)| now > before)
    }
}
