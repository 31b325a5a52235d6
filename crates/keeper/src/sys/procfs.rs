//! What `/proc` says about the worker and its descendants.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Stat;
use procfs::{FromRead, ProcError};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::text::secrets::mask;

use crate::sys::or_log::OrLog;

pub fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// The numbers in `status` or `io` that have these names. The parsers of `procfs` refuse a whole
/// file for a field that a sandbox leaves out, or for a process name that is not UTF-8.
pub fn numbers(pid: Pid, file: &str, names: &[&str]) -> Vec<u64> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    let wanted = fields.filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, value)| value.trim().parse().ok()).collect()
}

pub fn decode_exit(wait_status: i32) -> Exit {
    let status = ExitStatus::from_raw(wait_status);
    status.signal().map_or(Exit::Status(status.code().unwrap_or(1)), Exit::Signal)
}

/// How a dying process will have ended: success also stands for one that lives on. `None` once its
/// parent has reaped it.
pub fn exit_so_far(pid: Pid) -> Option<Exit> {
    let code = stat(pid)?.exit_code;
    Some(match decode_exit(code.unwrap_or(0)) {
        // The field also holds the signal that stopped a process.
        Exit::Signal(libc::SIGSTOP..=libc::SIGTTOU) => Exit::SUCCESS,
        exit => exit,
    })
}

/// Whether a debugger holds the process, or the kernel is writing its core file.
pub fn is_held(pid: Pid) -> bool {
    numbers(pid, "status", &["TracerPid", "CoreDumping"]).iter().any(|value| *value != 0)
}

pub fn command_line(pid: Pid) -> String {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    mask(String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end())
}

pub fn has_ended(pid: Pid) -> bool {
    match Stat::from_file(format!("/proc/{pid}/stat")) {
        Ok(stat) => stat.state == 'Z',
        // A line that a sandbox words in its own way is no proof of a death.
        Err(ProcError::InternalError(_)) => false,
        Err(_) => true,
    }
}

/// As the fork server does, and whatever it has just forked.
pub fn blocks_sigterm(pid: Pid) -> bool {
    stat(pid).is_some_and(|stat| stat.blocked >> (libc::SIGTERM - 1) & 1 == 1)
}

/// Finds one process's descendants again and again, without reading about the host's other
/// processes each time: none of those can become a descendant.
#[derive(Default)]
pub struct Descendants {
    root: Option<Pid>,
    /// With the inode of each, which tells a process from an earlier one of the same number.
    strangers: BTreeSet<(Pid, u64)>,
}

impl Descendants {
    /// The living ones, parents first, without those spared and theirs.
    pub fn find(&mut self, root: Pid, spared: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let mut known = std::mem::take(&mut self.strangers);
        if self.root.replace(root) != Some(root) {
            known.clear();
        }
        let mut children: BTreeMap<i32, Vec<(Pid, u64, bool)>> = BTreeMap::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(pid) = number.map(Pid::from_raw) else { continue };
            if known.contains(&(pid, entry.ino())) {
                self.strangers.insert((pid, entry.ino()));
            } else if let Some(stat) = stat(pid) {
                children.entry(stat.ppid).or_default().push((pid, entry.ino(), stat.state != 'Z'));
            }
        }
        let mut found = vec![(root, 0, false)];
        let mut index = 0;
        while let Some((pid, ..)) = found.get(index) {
            let own = children.remove(&pid.as_raw()).unwrap_or_default();
            found.extend(own.into_iter().filter(|(pid, ..)| !spared(*pid)));
            index += 1;
        }
        self.strangers.extend(children.into_values().flatten().map(|(pid, inode, _)| (pid, inode)));
        found.into_iter().filter_map(|(pid, _, living)| living.then_some(pid)).collect()
    }
}

pub fn descendants(root: Pid, spared: impl Fn(Pid) -> bool) -> Vec<Pid> {
    Descendants::default().find(root, spared)
}

/// Returns them, parents first.
pub fn kill_descendants(root: Pid, spared: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let doomed = descendants(root, spared);
    for pid in &doomed {
        kill(*pid, Signal::SIGKILL).or_log("kill a descendant");
    }
    doomed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_search_finds_new_children_and_those_of_another_root() {
        let (me, mut search) = (Pid::this(), Descendants::default());
        search.find(me, |_| false);
        assert!(search.strangers.iter().any(|(pid, _)| *pid == Pid::parent()));
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        let found = [me, me, pid, me].map(|root| search.find(root, |_| false).contains(&pid));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(found, [true, true, false, true]);
    }

    #[test]
    fn a_name_may_hold_any_bytes() {
        let look = || {
            nix::sys::prctl::set_name(c"a) Z (\xff\n:").unwrap();
            let thread = nix::unistd::gettid();
            assert_eq!(stat(thread).unwrap().ppid, nix::unistd::getppid().as_raw());
            assert_eq!(numbers(thread, "status", &["Tgid"]), [u64::from(std::process::id())]);
            assert!(!has_ended(thread));
        };
        std::thread::spawn(look).join().unwrap();
    }
}
