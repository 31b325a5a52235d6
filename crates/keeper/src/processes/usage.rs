//! Tells a worker that computes on its own from one that is stuck, by what `/proc` counts.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use ::procfs::process::Process;
use nix::unistd::Pid;

use crate::sys::procfs;

/// Of one core. The threads of Gloo, NCCL and CUDA poll, and each stays well below this.
const WORKING_SHARE: f64 = 0.03;
/// No number of polling threads uses this much.
const POLLING_SHARE: f64 = 0.5;
const WORKING_BYTES_A_SECOND: f64 = 8192.0;
/// The calls that wait for a slow file system. Each takes the file's descriptor first.
const WRITING_CALLS: [libc::c_long; 10] = [
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_syncfs,
    libc::SYS_sync_file_range,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
];

#[derive(Default)]
struct Counts {
    /// With the threads and the children that have ended.
    ticks: u64,
    bytes: u64,
    /// Those that went to files on storage.
    stored: u64,
    /// A thread sleeps in the kernel where no signal reaches it, as it does for storage.
    is_in_disk_sleep: bool,
    /// The ticks of each thread, and whether it could run.
    threads: BTreeMap<i32, (u64, bool)>,
}

#[derive(Default)]
pub struct Usage {
    measured_at: Option<Instant>,
    processes: BTreeMap<Pid, Counts>,
    descendants: procfs::Descendants,
    has_stored: bool,
}

impl Counts {
    fn of(pid: Pid) -> Option<Self> {
        let process = Process::new(pid.as_raw()).ok()?;
        let tasks = process.tasks().ok()?.flatten();
        let tasks: Vec<_> = tasks.filter_map(|task| Some((task.tid, task.stat().ok()?))).collect();
        let threads =
            tasks.iter().map(|(id, stat)| (*id, (stat.utime + stat.stime, stat.state == 'R')));
        let stat = process.stat().ok()?;
        Some(Self {
            ticks: (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
            // A mapped file is read with no call of `read`.
            bytes: procfs::numbers(pid, "io", &["rchar", "wchar", "read_bytes"]).iter().sum(),
            stored: procfs::numbers(pid, "io", &["write_bytes"]).iter().sum(),
            is_in_disk_sleep: tasks.iter().any(|(_, stat)| stat.state == 'D'),
            threads: threads.collect(),
        })
    }

    fn has_worked_since(&self, before: &Self, seconds: f64) -> bool {
        let ticks_a_second = ::procfs::ticks_per_second() as f64;
        let share =
            |now: u64, then: u64| now.saturating_sub(then) as f64 / ticks_a_second / seconds;
        let (mut living, mut one_works) = (0.0, false);
        for (id, (ticks, can_run)) in &self.threads {
            let (ticks_before, could_run) = before.threads.get(id).copied().unwrap_or_default();
            living += share(*ticks, ticks_before);
            // On a crowded host, a thread that works gets little time.
            one_works |= share(*ticks, ticks_before) >= WORKING_SHARE
                || (*can_run && could_run && *ticks > ticks_before);
        }
        let ended = share(self.ticks, before.ticks) - living;
        let bytes = self.bytes.saturating_sub(before.bytes) as f64;
        one_works
            || living >= POLLING_SHARE
            || ended >= WORKING_SHARE * 2.0
            || bytes / seconds >= WORKING_BYTES_A_SECOND
    }
}

impl Usage {
    /// Whether the worker or a descendant has worked since the last call. If unknown, it has.
    pub fn measure(&mut self, worker: Pid) -> bool {
        let before = std::mem::take(&mut self.processes);
        let measured_at = self.measured_at.replace(Instant::now());
        let seconds = measured_at.map_or(0.0, |then| then.elapsed().as_secs_f64());
        self.has_stored = false;
        let mut has_worked = |pid: Pid| {
            let Some(counts) = Counts::of(pid) else { return pid == worker };
            // A new process is judged by its whole life.
            let unborn = Counts::default();
            let before = before.get(&pid).unwrap_or(&unborn);
            let worked = counts.has_worked_since(before, seconds);
            self.has_stored |= counts.stored > before.stored;
            self.processes.insert(pid, counts);
            worked
        };
        // Finding the descendants means listing `/proc`, which a busy worker spares us.
        has_worked(worker)
            || self
                .descendants
                .find(worker, |_| false)
                .into_iter()
                .filter(|pid| has_worked(*pid))
                .count()
                > 0
    }

    /// Whether one of the processes that were last measured writes a file, however slowly.
    pub fn is_storing(&self) -> bool {
        self.has_stored
            || self.processes.iter().any(|(pid, counts)| {
                counts.is_in_disk_sleep
                    || counts.threads.keys().any(|id| file_in_writing(*pid, *id).is_some())
            })
    }
}

/// Not a socket or an unnamed pipe: a loader's worker waits in those for a rank that is stuck.
fn file_in_writing(pid: Pid, thread: i32) -> Option<PathBuf> {
    let line = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    let mut words = line.split(' ');
    words.next()?.parse().ok().filter(|call| WRITING_CALLS.contains(call))?;
    let descriptor = u32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok().filter(|path| path.is_absolute())
}
