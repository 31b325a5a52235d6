//! What `/proc` says about the worker and its descendants.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::text::secrets::mask;

/// The fields of `stat` from the third on. The second is a name, which may hold anything.
fn stat(pid: Pid) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    Some(text.rsplit_once(')')?.1.split_whitespace().map(str::to_owned).collect())
}

pub fn decode_exit(wait_status: i32) -> Exit {
    let status = ExitStatus::from_raw(wait_status);
    status.signal().map_or(Exit::Status(status.code().unwrap_or(1)), Exit::Signal)
}

/// How a dying process will have ended: success also stands for one that lives on. `None` once its
/// parent has reaped it.
pub fn exit_so_far(pid: Pid) -> Option<Exit> {
    const EXIT_CODE: usize = 52 - 3;
    let code = stat(pid)?.get(EXIT_CODE).and_then(|field| field.parse().ok());
    Some(match decode_exit(code.unwrap_or(0)) {
        // The field also holds the signal that stopped a process.
        Exit::Signal(libc::SIGSTOP..=libc::SIGTTOU) => Exit::SUCCESS,
        exit => exit,
    })
}

/// Whether a debugger holds the process, or the kernel is writing its core file.
pub fn is_held(pid: Pid) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| {
        let value = line.strip_prefix("TracerPid:").or(line.strip_prefix("CoreDumping:"));
        value.is_some_and(|value| value.trim() != "0")
    })
}

pub fn command_line(pid: Pid) -> String {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    mask(String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end())
}

pub fn has_ended(pid: Pid) -> bool {
    stat(pid).is_none_or(|fields| fields.first().is_some_and(|state| state == "Z"))
}

/// As the fork server does, and whatever it has just forked.
pub fn blocks_sigterm(pid: Pid) -> bool {
    const BLOCKED: usize = 32 - 3;
    let blocked = stat(pid).and_then(|fields| fields.get(BLOCKED)?.parse::<u64>().ok());
    blocked.is_some_and(|mask| mask >> (libc::SIGTERM - 1) & 1 == 1)
}

/// The living descendants of a process, parents first, without those spared and theirs.
pub fn descendants(root: Pid, spared: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let mut children: BTreeMap<i32, Vec<(Pid, bool)>> = BTreeMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(Pid::from_raw);
        if let Some(pid) = pid
            && let Some([state, parent, ..]) = stat(pid).as_deref()
            && let Ok(parent) = parent.parse()
        {
            children.entry(parent).or_default().push((pid, state != "Z"));
        }
    }
    let mut found = vec![(root, false)];
    let mut index = 0;
    while let Some((pid, _)) = found.get(index) {
        let own = children.remove(&pid.as_raw()).unwrap_or_default();
        found.extend(own.into_iter().filter(|(pid, _)| !spared(*pid)));
        index += 1;
    }
    found.into_iter().filter_map(|(pid, living)| living.then_some(pid)).collect()
}

/// Says whether there were any.
pub fn kill_descendants(root: Pid, spared: impl Fn(Pid) -> bool) -> bool {
    let doomed = descendants(root, spared);
    for pid in &doomed {
        let _ = kill(*pid, Signal::SIGKILL);
    }
    !doomed.is_empty()
}
