//! Decides when the commands of `--on-incident` and `--on-event` run.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::types::cause::Exit;

use crate::reporting::history::{self, Line};
use crate::reporting::hook::Hook;
use crate::sys::or_log::OrLog;

/// How long an event waits for the command of the one before, so that they come in order.
const TURN: Duration = Duration::from_secs(5);
/// A command that never ends must not fill the host in the course of a week.
const MOST_AT_ONCE: usize = 16;

pub struct Pager {
    on_incident: Hook,
    on_event: Hook,
    events: VecDeque<Line>,
    /// The last command for an event has failed, and that has been said.
    is_failing: bool,
}

impl Pager {
    pub fn new(on_incident: Vec<OsString>, on_event: Vec<OsString>) -> Self {
        Self {
            on_incident: Hook::new("--on-incident", on_incident),
            on_event: Hook::new("--on-event", on_event),
            events: VecDeque::new(),
            is_failing: false,
        }
    }

    pub fn has_a_command(&self) -> bool {
        self.on_incident.is_set()
    }

    pub fn page(&mut self, incident: &Path) -> io::Result<()> {
        self.on_incident.start(Some(incident), &[])
    }

    pub fn tell(&mut self, event: &Line) {
        if self.on_event.is_set() {
            history::enqueue(&mut self.events, event.clone());
            self.tell_if_due();
        }
    }

    /// An event whose command cannot start keeps its turn.
    pub fn tell_if_due(&mut self) {
        if let Some(event) = self.events.front()
            && self.on_event.latest_age().is_none_or(|age| age >= TURN)
        {
            self.on_event.kill_all_but(MOST_AT_ONCE - 1);
            let started = self.on_event.start(None, &event.bytes);
            started.map(|()| self.events.pop_front()).or_log("start the --on-event command");
        }
    }

    /// The keeper is leaving, so the newest events cannot wait for their turn.
    pub fn tell_the_rest(&mut self) {
        let too_old = self.events.len().saturating_sub(MOST_AT_ONCE);
        for event in self.events.drain(..).skip(too_old) {
            self.on_event.start(None, &event.bytes).or_log("start the --on-event command");
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.on_incident.pids().chain(self.on_event.pids())
    }

    /// A warning, if this child was a command that has failed.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) -> Option<String> {
        let Some(result) = self.on_event.reaped(pid, exit) else {
            return self.on_incident.reaped(pid, exit)?.err();
        };
        self.tell_if_due();
        let was_failing = std::mem::replace(&mut self.is_failing, result.is_err());
        result.err().filter(|_| !was_failing)
    }
}
