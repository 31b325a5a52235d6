//! The next worker, forked before a restart needs it. With `--standby script` it runs up to its State.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::unistd::{Pid, setpgid};
use rankwatch_core::Time;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::census::Held;
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::RankSet;
use serde_json::json;

use super::log::HandleLogged;
use super::{Keeper, LOCAL};
use crate::peers::Peers;
use crate::processes::fork_server::Role;
use crate::processes::worker::Worker;
use crate::reporting::reporter::Task;
use crate::sys::or_log::OrLog;
use crate::sys::{procfs, signals};

/// The worker has made no slow import for this long, before a standby is forked.
const QUIET: Duration = Duration::from_secs(1);

pub(super) struct Standby {
    pub worker: Worker,
    /// `None` until the fork server has answered.
    pub pid: Option<Pid>,
    number: u32,
    /// How long the list of imports was when it was ordered.
    imports: u64,
    /// What it has said while it runs the script. `None` before that.
    pub heard: Option<Vec<FromWorker>>,
    /// Once it waits in its State.
    held: Option<Held>,
}

#[derive(Default)]
pub(super) struct Standbys {
    pub next: Option<Standby>,
    count: u32,
    /// The length of the list of imports, and since when.
    imports: (u64, Time),
    /// No other is ordered for that length, since a fork may be what fails.
    ordered_for: Option<(u32, u64)>,
    is_script_wanted: bool,
    has_reported: bool,
    /// One that ran the script and has been killed, and may still hold GPU memory.
    pub dying: Option<Pid>,
}

impl Standbys {
    pub fn pid(&self) -> Option<Pid> {
        self.next.as_ref()?.pid
    }

    pub fn held(&self) -> Option<Held> {
        self.next.as_ref()?.held
    }

    /// For a restart: one that runs the script, or else one that has not begun and is up to date.
    pub fn take(&mut self, runs_script: bool, imports: u64) -> Option<Standby> {
        self.is_script_wanted = false;
        self.next.take_if(|standby| match runs_script {
            true => standby.heard.is_some(),
            false => {
                let is_alive = standby.pid.is_some_and(|pid| !procfs::has_ended(pid));
                standby.heard.is_none() && is_alive && standby.imports == imports
            }
        })
    }

    pub fn discard(&mut self) {
        self.is_script_wanted = false;
        let pid = self.pid();
        // One that is yet to be forked finds its socket closed.
        if let (Some(standby), Some(pid)) = (self.next.take(), pid) {
            procfs::kill_descendants(pid, |_| false);
            signals::send(pid, libc::SIGKILL);
            self.dying = standby.heard.map(|_| pid).or(self.dying);
        }
    }
}

impl Keeper {
    pub(super) fn tend_standby(&mut self) {
        let imports = self.memory.imports_length();
        if imports != self.standbys.imports.0 {
            self.standbys.imports = (imports, self.now);
        }
        let Standbys { next, ordered_for, is_script_wanted, .. } = &self.standbys;
        let is_due = *is_script_wanted || self.now >= self.standbys.imports.1 + QUIET;
        match next {
            Some(Standby { heard: Some(_), .. }) => self.hear_standby(),
            Some(Standby { pid: Some(pid), imports: its, .. })
                if *is_script_wanted && *its == imports =>
            {
                self.run_script_ahead(*pid);
            }
            _ if is_due
                && *ordered_for != Some((self.generation, imports))
                && self.may_fork_ahead() =>
            {
                self.order_standby(imports);
            }
            None if *is_script_wanted && self.node.may_restart() => {
                self.lose_standby("cannot be forked");
            }
            _ => {}
        }
    }

    /// Not while a worker starts, from which it would take time.
    fn may_fork_ahead(&self) -> bool {
        let is_settled = self.worker.released_at().is_some_and(|at| at.elapsed() >= QUIET);
        (is_settled || self.standbys.is_script_wanted)
            && self.node.may_restart()
            && self.restarts_are_warm()
    }

    fn order_standby(&mut self, imports: u64) {
        let is_script_wanted = self.standbys.is_script_wanted;
        self.standbys.discard();
        self.standbys.count += 1;
        let (number, ordered_for) = (self.standbys.count, Some((self.generation, imports)));
        (self.standbys.ordered_for, self.standbys.is_script_wanted) =
            (ordered_for, is_script_wanted);
        let mut order = || {
            let (socket, theirs) = UnixStream::pair()?;
            let worker = Worker::new(socket, (self.poll.registry(), LOCAL))?;
            self.fork_server()?.order(Role::Standby(number), &json!({}), &theirs)?;
            let (pid, heard, held) = Default::default();
            self.standbys.next = Some(Standby { worker, pid, number, imports, heard, held });
            std::io::Result::Ok(())
        };
        order().or_log("fork a standby");
    }

    pub(super) fn take_up_standby(&mut self, number: u32, pid: Option<Pid>) {
        let pid = pid.filter(|pid| !procfs::has_ended(*pid));
        self.standbys.next.take_if(|standby| standby.number == number && pid.is_none());
        if let Some(standby) = self.standbys.next.as_mut().filter(|one| one.number == number) {
            standby.pid = pid;
        }
    }

    /// Among `--ports`, since other hosts must reach it.
    pub(super) fn find_port(&mut self) {
        let ports = self.ports.clone().unwrap_or(0..=0);
        let probe =
            ports.rev().find_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok());
        match probe.and_then(|probe| probe.local_addr().ok()) {
            Some(address) => self.node.handle_logged(Event::PortFound(address.port())),
            None => self.lose_standby("finds no free port in --ports"),
        }
    }

    pub(super) fn want_script_ahead(&mut self) {
        self.standbys.is_script_wanted = true;
        if self.standbys.next.is_none() {
            self.standbys.ordered_for = None;
        }
    }

    fn run_script_ahead(&mut self, pid: Pid) {
        let (order, welcome) = (
            self.worker_order(&self.node.next_config()),
            self.node.welcome_standby(self.state_dir_bytes()),
        );
        let Some(standby) = &mut self.standbys.next else { return };
        // Signals to the job are not for it, until it takes over.
        setpgid(pid, pid).or_log("give the standby a process group");
        standby.worker.give_order(&order);
        standby.worker.release(pid, &self.memory, &welcome);
        standby.worker.tell(&ToWorker::Linked);
        (standby.heard, self.standbys.is_script_wanted) = (Some(Vec::new()), false);
    }

    fn hear_standby(&mut self) {
        let Some(Standby { worker, heard: Some(heard), held, .. }) = &mut self.standbys.next else {
            return;
        };
        let mut failure = None;
        for message in worker.messages() {
            match message {
                FromWorker::Join { .. } => {
                    let endpoint = self.peers.as_ref().and_then(Peers::endpoint);
                    worker.tell(&ToWorker::Endpoint { endpoint, neighbours: Vec::new() });
                }
                FromWorker::StandbyWaits(holds) => *held = Some(holds),
                FromWorker::Failed(_, cause) => {
                    failure = Some(format!("has failed ({})", cause.in_brief()))
                }
                FromWorker::PreloadUnusable(why) => {
                    failure = Some(format!("cannot start, as {why}"))
                }
                message => heard.push(message),
            }
        }
        if let Some(held) =
            held.filter(|_| !std::mem::replace(&mut self.standbys.has_reported, true))
            && self.node.me().rank == 0
        {
            self.reporter
                .submit(Task::Say(format!("rank 0's standby waits in State(), with {held}")));
        }
        failure.into_iter().for_each(|why| self.lose_standby(&why));
    }

    /// The node then has it discarded.
    fn lose_standby(&mut self, why: &str) {
        self.standbys.is_script_wanted = false;
        self.node.handle_logged(Event::StandbyLost(why.to_owned()));
    }

    /// Says whether that child was a standby.
    pub(super) fn reap_standby(&mut self, pid: Pid, exit: Exit) -> bool {
        if self.standbys.pid() != Some(pid) {
            return self.standbys.dying.take_if(|dying| *dying == pid).is_some();
        }
        self.hear_standby();
        if self.standbys.next.take().is_some_and(|standby| standby.heard.is_some()) {
            self.lose_standby(&exit.describe(&RankSet::one(self.node.me().rank)));
        }
        true
    }
}
