//! How a keeper starts afresh for a new grouping, and what it takes along.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use mio::{Registry, Token};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rankwatch_core::Replays;
use serde::{Deserialize, Serialize};

use super::{AGENT, Agent, take_variable};
use crate::processes::fork_server::ForkServer;
use crate::sys::memory;

const CARRIED: &str = "_RANKWATCH_CARRIED";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Empty if no keeper that knew the job's name is left.
    pub job: String,
    pub attempt: u32,
    pub restarts_used: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Seat {
    /// `None` removes one. The fork server has those of an earlier seat, so workers get these too.
    pub variables: BTreeMap<String, Option<String>>,
    pub progress: Progress,
}

/// Is passed in a variable, with the descriptors left open.
#[derive(Serialize, Deserialize)]
pub struct Carried {
    pub seat: Seat,
    imports: RawFd,
    /// Its process id, its socket, and how many answers it still owes.
    fork_server: Option<(i32, RawFd, usize)>,
    /// Their incidents can be too long for a variable.
    replays: Option<RawFd>,
}

impl Seat {
    /// Returns only if it fails. `mask` is the one that the launcher gave.
    pub fn take(
        self,
        agent: &Agent,
        imports: &File,
        fork_server: Option<&ForkServer>,
        replays: Option<&Replays>,
        mask: SigSet,
    ) -> io::Result<std::convert::Infallible> {
        let line = fs::read("/proc/self/cmdline")?;
        let words = line.strip_suffix(&[0]).unwrap_or(&line).split(|byte| *byte == 0);
        let mut words = words.map(OsStr::from_bytes);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).env(AGENT, &agent.name);
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let fork_server = match fork_server.map(ForkServer::parts) {
            Some((pid, socket, owed)) => Some((pid.as_raw(), leave_open(socket)?, owed)),
            None => None,
        };
        let replays = replays.map(into_memory).transpose()?;
        let replays = replays.as_ref().map(leave_open).transpose()?;
        let carried = Carried { seat: self, imports: leave_open(imports)?, fork_server, replays };
        command.env(CARRIED, serde_json::to_string(&carried)?);
        // SAFETY: there is no fork, so any call would be safe there.
        Err(unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }.exec())
    }
}

impl Carried {
    /// The process must have one thread.
    pub fn find() -> io::Result<Option<Self>> {
        Ok(take_variable(CARRIED).map(|text| serde_json::from_str(&text)).transpose()?)
    }

    pub fn take_replays(&mut self) -> io::Result<Option<Replays>> {
        let Some(descriptor) = self.replays.take() else { return Ok(None) };
        let (mut file, mut bytes) = (File::from(take_back(descriptor)?), Vec::new());
        file.read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other).map(Some)
    }

    /// Returns the seat, the import notes and the fork server.
    pub fn unpack(self, poll: (&Registry, Token)) -> io::Result<(Seat, File, Option<ForkServer>)> {
        let adopt = |(pid, socket, owed)| {
            ForkServer::from_parts(Pid::from_raw(pid), take_back(socket)?, owed, poll)
        };
        Ok((self.seat, take_back(self.imports)?.into(), self.fork_server.map(adopt).transpose()?))
    }
}

fn into_memory(replays: &Replays) -> io::Result<File> {
    let file = memory::file("rankwatch-replays")?;
    file.write_all_at(&postcard::to_stdvec(replays).map_err(io::Error::other)?, 0)?;
    Ok(file)
}

fn leave_open(descriptor: impl AsFd) -> io::Result<RawFd> {
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(descriptor.as_fd().as_raw_fd())
}

fn take_back(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `leave_open` has kept it open, and nothing else in this program knows of it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(descriptor)
}
