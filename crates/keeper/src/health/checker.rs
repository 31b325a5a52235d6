//! Starts a checker, asks it for a finding, and gives up on it in time.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use rankwatch_core::types::duration::show;
use rankwatch_core::types::health::{Finding, Grade};

use super::role::CheckerRole;
use crate::sys::or_log::OrLog;
use crate::sys::{children, outbox};

pub struct Checker {
    pub role: CheckerRole,
    pub pid: Pid,
    socket: UnixStream,
    said: Vec<u8>,
    /// When it was asked, and how long it has, while it owes a finding.
    asked: Option<(Instant, Duration)>,
    is_given_up: bool,
}

impl Checker {
    /// `program` is the `rankwatch` command.
    pub fn start(
        program: &Command,
        role: CheckerRole,
        (registry, token): (&Registry, Token),
    ) -> io::Result<Self> {
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE)?;
        let mut command = children::copy(program);
        command.args(role.arguments()).process_group(0).env_remove("RANKWATCH_TOKEN");
        // A pipe of the job's, held by a process that hangs, would keep the launcher waiting.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        if let CheckerRole::Compute(uuid) = &role {
            // The driver then leaves the host's other GPUs alone.
            command.env("CUDA_VISIBLE_DEVICES", uuid);
        }
        let pid = children::spawn(command, SigSet::empty(), None)?;
        Ok(Self { role, pid, socket, said: Vec::new(), asked: None, is_given_up: false })
    }

    pub fn ask(&mut self, limit: Duration) {
        if self.asked.replace((Instant::now(), limit)).is_none() {
            // This fails only if it has died, which `finding` then says.
            self.socket.write_all(b"?").or_log("ask a checker");
        }
    }

    pub fn owes_a_finding(&self) -> bool {
        self.asked.is_some()
    }

    /// Says whether it still lives.
    fn listen(&mut self) -> bool {
        outbox::drain(&mut self.socket, |bytes| {
            self.said.extend(bytes);
            true
        })
    }

    pub fn can_be_asked(&mut self) -> bool {
        !self.is_given_up && self.listen()
    }

    /// Gives one for each request, by its limit at the latest.
    pub fn finding(&mut self) -> Option<Finding> {
        let (asked_at, limit) = self.asked?;
        let lives = self.listen();
        let failure = match serde_json::from_slice(&self.said) {
            Ok(finding) => {
                (self.asked, self.said) = (None, Vec::new());
                return Some(finding);
            }
            Err(_) if !lives => "ended with no answer".to_owned(),
            Err(_) if asked_at.elapsed() >= limit => format!("gave no answer in {}", show(limit)),
            Err(_) => return None,
        };
        (self.asked, self.is_given_up) = (None, true);
        let text = format!("{} {failure}, which proves nothing of the host", self.role.describe());
        Some(Finding::new(Grade::Warning, text))
    }
}

/// Does not wait, as a process that hangs in the driver outlasts SIGKILL.
impl Drop for Checker {
    fn drop(&mut self) {
        // Only while its socket is open is the number sure to be its own.
        if self.listen() {
            killpg(self.pid, Signal::SIGKILL).or_log("end a checker");
        }
    }
}
