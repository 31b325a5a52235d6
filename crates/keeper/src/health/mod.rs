//! Checks this rank's GPUs and its host after a fault. The keeper itself never calls the driver.

mod checker;
mod role;
mod serve;
mod throttling;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use mio::{Events, Poll, Registry, Token};
use nix::unistd::Pid;
use rankwatch_core::types::duration::Limit;
use rankwatch_core::types::health::{Finding, Grade};
use rankwatch_core::types::text::{clip, printable};

use crate::sys::or_log::OrLog;
use checker::Checker;
pub use role::CheckerRole;
pub use serve::{CheckRequests, run_host_check};
use throttling::Throttling;

/// The most that a checker of a GPU gets.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(10);
/// What the command gets, if a frozen process is otherwise waited for without end.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);
/// How often `check_now` looks whether it is to stop.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_TEXT: usize = 400;

pub struct HostCheckSettings {
    /// The `rankwatch` command, with no arguments of its own.
    pub program: Command,
    /// The program and arguments of `--host-check`. Empty if there is none.
    pub command: Vec<OsString>,
}

pub enum HealthNews {
    Warning(String),
    /// Why the host is unhealthy, if it is.
    Checked(Option<String>),
    /// A clause for each GPU that is throttled.
    Throttling(Vec<String>),
}

/// Starts no process before there is a GPU to watch or a command to run.
pub struct HostCheck {
    settings: HostCheckSettings,
    wakes: (Registry, Token),
    /// The UUIDs of those that this rank's workers have used.
    gpus: BTreeSet<String>,
    checkers: Vec<Checker>,
    /// Those that no checker holds any more, and that `poll` has yet to take.
    findings: Vec<Finding>,
    failure: Option<String>,
    owes_an_answer: bool,
    owes_a_computation: bool,
    throttling: Throttling,
}

impl HostCheck {
    pub fn new(
        settings: HostCheckSettings,
        (registry, token): (&Registry, Token),
    ) -> io::Result<Self> {
        Ok(Self {
            settings,
            wakes: (registry.try_clone()?, token),
            gpus: BTreeSet::new(),
            checkers: Vec::new(),
            findings: Vec::new(),
            failure: None,
            owes_an_answer: false,
            owes_a_computation: false,
            throttling: Throttling::default(),
        })
    }

    /// NVML tells only of the Xids that come after it was asked to, so this cannot wait for a
    /// fault.
    pub fn watch(&mut self, uuid: String) {
        self.gpus.insert(uuid.clone());
        self.checker(CheckerRole::Watch(uuid)).or_log("watch a GPU");
    }

    /// Asks NVML and the command. `poll` answers once both have, or have had their time.
    pub fn begin(&mut self, runs_command: bool, limit: Limit) {
        (self.owes_an_answer, self.owes_a_computation) = (true, true);
        for uuid in self.gpus.clone() {
            self.ask(CheckerRole::Watch(uuid), limit);
        }
        if runs_command && !self.settings.command.is_empty() {
            self.ask(CheckerRole::Command(self.settings.command.clone()), limit);
        }
    }

    /// For the restart that follows a check. A CUDA context takes too long to wait for, and must
    /// not be there for the command to find, so the computation runs while the new worker starts.
    pub fn compute(&mut self) {
        if std::mem::take(&mut self.owes_a_computation) {
            for uuid in self.gpus.clone() {
                self.ask(CheckerRole::Compute(uuid), None);
            }
        }
    }

    pub fn ask_about_throttling(&mut self) {
        self.throttling.begin(self.gpus.iter().map(|uuid| {
            let (role, wakes) =
                (CheckerRole::Throttling(uuid.clone()), (&self.wakes.0, self.wakes.1));
            let mut checker = Checker::start(&self.settings.program, role, wakes)?;
            checker.ask(DRIVER_TIMEOUT);
            Ok(checker)
        }));
    }

    /// A computation that fails gives an answer that nobody waits for.
    pub fn poll(&mut self) -> Vec<HealthNews> {
        let (mut news, was_healthy) = (Vec::new(), self.failure.is_none());
        for Finding { grade, text } in self.take_findings() {
            tracing::debug!(?grade, %text, "a part of the host's check has ended");
            match grade {
                Grade::Failed => drop(self.failure.get_or_insert(text)),
                Grade::Warning => news.push(HealthNews::Warning(text)),
                Grade::Passed | Grade::Skipped => {}
            }
        }
        let is_awaited = |checker: &Checker| {
            checker.owes_a_finding() && !matches!(checker.role, CheckerRole::Compute(_))
        };
        let answers = match self.owes_an_answer {
            true => !self.checkers.iter().any(is_awaited),
            false => was_healthy && self.failure.is_some(),
        };
        if answers {
            self.owes_an_answer = false;
            news.push(HealthNews::Checked(self.failure.clone()));
        }
        news.extend(self.throttling.poll().map(HealthNews::Throttling));
        news
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.checkers.iter().chain(&self.throttling.checkers).map(|checker| checker.pid)
    }

    pub fn stop(&mut self) {
        self.checkers.clear();
        self.throttling = Throttling::default();
    }

    fn checker(&mut self, role: CheckerRole) -> io::Result<&mut Checker> {
        self.checkers.retain_mut(|checker| checker.owes_a_finding() || checker.can_be_asked());
        let known = self.checkers.iter().position(|checker| checker.role == role);
        let index = known.unwrap_or(self.checkers.len());
        if known.is_none() {
            let wakes = (&self.wakes.0, self.wakes.1);
            self.checkers.push(Checker::start(&self.settings.program, role, wakes)?);
        }
        Ok(&mut self.checkers[index])
    }

    fn ask(&mut self, role: CheckerRole, limit: Limit) {
        let limit = match role {
            CheckerRole::Command(_) => limit.unwrap_or(COMMAND_TIMEOUT),
            _ => limit.unwrap_or(DRIVER_TIMEOUT).min(DRIVER_TIMEOUT),
        };
        let subject = role.describe();
        if let Err(error) = self.checker(role).map(|checker| checker.ask(limit)) {
            self.findings.push(Finding::new(Grade::Warning, format!("{subject} failed: {error}")));
        }
    }

    fn take_findings(&mut self) -> Vec<Finding> {
        let mut findings = std::mem::take(&mut self.findings);
        self.checkers.retain_mut(|checker| {
            let Some(finding) = checker.finding() else { return true };
            let text = match checker.role {
                CheckerRole::List => finding.text,
                _ => printable(&clip(&finding.text, LONGEST_TEXT)),
            };
            findings.push(Finding { text, ..finding });
            matches!(checker.role, CheckerRole::Watch(_)) && checker.can_be_asked()
        });
        findings
    }
}

/// The whole check on every visible GPU, outside a job. It ends early once `go_on` gives an error.
pub fn check_now<E: From<io::Error>>(
    settings: HostCheckSettings,
    limit: Limit,
    go_on: impl Fn() -> Result<(), E>,
) -> Result<Vec<Finding>, E> {
    let (mut poll, mut ready) = (Poll::new()?, Events::with_capacity(16));
    let command = (!settings.command.is_empty()).then(|| settings.command.clone());
    let mut check = HostCheck::new(settings, (poll.registry(), Token(0)))?;
    let mut run = |role| -> Result<Finding, E> {
        check.ask(role, limit);
        loop {
            if let Some(finding) = check.take_findings().pop() {
                return Ok(finding);
            }
            poll.poll(&mut ready, Some(INTERRUPT_INTERVAL)).or_log("wait for a checker");
            go_on()?;
        }
    };
    // The command comes first, so that it finds no context of ours.
    let mut findings = Vec::from_iter(command.map(CheckerRole::Command).map(&mut run).transpose()?);
    match run(CheckerRole::List)? {
        Finding { grade: Grade::Passed, text } => {
            for uuid in text.split_whitespace() {
                findings.push(run(CheckerRole::Watch(uuid.to_owned()))?);
                findings.push(run(CheckerRole::Compute(uuid.to_owned()))?);
            }
        }
        finding => findings.push(finding),
    }
    Ok(findings)
}
