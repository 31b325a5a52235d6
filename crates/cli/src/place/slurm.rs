//! What `srun` tells its tasks.

use std::fs;
use std::io::{self, IsTerminal};
use std::net::ToSocketAddrs;
use std::os::unix::process::parent_id;
use std::process::Command;
use std::time::Duration;

use procfs::process::Process;

use super::{Launcher, Task, Variables};

/// The ports of one job lie this far from those of the next, which leaves room for its steps.
const PORTS_APART: u64 = 101;
const DEFAULT_KILL_WAIT: u64 = 30;

/// A batch script has `SLURM_NTASKS` and `SLURM_PROCID` too, but no step.
pub fn task(variables: &Variables) -> Option<Task> {
    let (job, step) = (variables.number("SLURM_JOB_ID")?, variables.number("SLURM_STEP_ID")?);
    let counts = variables.text("SLURM_STEP_TASKS_PER_NODE");
    // Job numbers repeat, on another cluster and when a job is requeued.
    let srun = ["SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT", "SLURM_STEP_LAUNCHER_PORT"];
    let name = format!("slurm {job}.{step} {}", variables.joined(&srun));
    let task = Task {
        launcher: Launcher::Slurm,
        rank: variables.number("SLURM_PROCID")?,
        size: variables.number("SLURM_STEP_NUM_TASKS")?,
        local_rank: variables.number("SLURM_LOCALID"),
        local_size: counts.and_then(|counts| count_on(counts, variables.number("SLURM_NODEID")?)),
        launch: Some((name, u64::from(job) * PORTS_APART + u64::from(step))),
    };
    (!is_typed_into_a_shell(variables)).then_some(task)
}

/// Of the tasks of `srun --ntasks=8 --pty bash`, only the first reads what the user types.
fn is_typed_into_a_shell(variables: &Variables) -> bool {
    let parent = || Process::new(parent_id() as i32)?.stat();
    variables.text("SLURM_PTY_PORT").is_some()
        && io::stdin().is_terminal()
        && !parent().is_ok_and(|stat| stat.comm == "slurmstepd")
}

/// Reads a list such as `8(x3),4`.
fn count_on(counts: &str, mut node: u32) -> Option<u32> {
    for entry in counts.split(',') {
        let (count, times) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(times.parse().ok()?) {
            Some(rest) => node = rest,
            None => return count.parse().ok(),
        }
    }
    None
}

/// Reads a list such as `rack[2-3]-gpu[07,10-12],login`.
fn first_name(mut list: &str) -> Option<String> {
    let mut name = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        name += plain;
        let Some(rest) = rest.strip_prefix('[') else { return Some(name) };
        let (ranges, rest) = rest.split_once(']')?;
        name += ranges.split([',', '-']).next()?;
        list = rest;
    }
}

pub fn first_host(variables: &Variables) -> Option<String> {
    let name = first_name(variables.text("SLURM_STEP_NODELIST")?)?;
    // A node's name need not be a host's. Only then is the controller worth a request a task.
    let resolves = (name.as_str(), 0).to_socket_addrs().is_ok();
    Some((!resolves).then(|| address_of(&name)).flatten().unwrap_or(name))
}

fn address_of(node: &str) -> Option<String> {
    let shown = Command::new("scontrol").args(["show", "node", node]).output().ok()?.stdout;
    let shown = String::from_utf8_lossy(&shown);
    shown.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr=")).map(str::to_owned)
}

pub fn kill_wait(variables: &Variables) -> Option<Duration> {
    let file = variables.text("SLURM_CONF").unwrap_or("/etc/slurm/slurm.conf");
    let settings = fs::read_to_string(file).ok()?.to_ascii_lowercase();
    let words =
        settings.lines().filter_map(|line| line.split('#').next()).flat_map(str::split_whitespace);
    let seconds = words.filter_map(|word| word.strip_prefix("killwait=")?.parse().ok()).next_back();
    Some(Duration::from_secs(seconds.unwrap_or(DEFAULT_KILL_WAIT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_compressed_lists() {
        for (list, first) in [
            ("a", "a"),
            ("gpu-1,gpu[2-3]", "gpu-1"),
            ("gpu-[007-012,020],a", "gpu-007"),
            ("rack[2,4]-n[10-11]-ib,a[1-2]", "rack2-n10-ib"),
        ] {
            assert_eq!(first_name(list).as_deref(), Some(first));
        }
        assert_eq!(first_name("gpu[1-"), None);
        let counts = [0, 1, 2, 3, 4, 5].map(|node| count_on("8(x2),3,1(x2)", node));
        assert_eq!(counts, [Some(8), Some(8), Some(3), Some(1), Some(1), None]);
    }
}
