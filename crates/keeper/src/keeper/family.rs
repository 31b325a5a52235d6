//! The keeper's processes: how each worker comes to be, and what is left when they end.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, getpgid, getpgrp, setpgid};
use rankwatch_core::protocol::worker_message::SOCKET;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::config::JobConfig;
use serde_json::json;

use super::log::HandleLogged;
use super::standby::Standby;
use super::{Keeper, LOCAL};
use crate::job;
use crate::processes::fork_server::{self, ForkServer, Role};
use crate::processes::worker::Worker;
use crate::reporting::reporter::Task;
use crate::sys::or_log::OrLog;
use crate::sys::{children, procfs, signals};

/// How long killed processes get to disappear.
const SWEEP: Duration = Duration::from_secs(5);
/// How long the keeper's exit waits for the command of `--on-incident`, which a container or a
/// scheduler would end with the job.
const PAGING: Duration = Duration::from_secs(2);
/// The keeper sends no heartbeat meanwhile, so this is less than its neighbours wait for one.
const STRAYS_EXIT: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) fn start_cold(&mut self, socket: UnixStream) -> io::Result<()> {
        let Some(command) = &self.command else { return Ok(()) };
        let mut command = children::copy(command);
        command.envs(job::variables(self.node.config()));
        let pid = children::spawn(command, self.signals.inherited, Some((SOCKET, socket.as_fd())))?;
        self.release_worker(pid);
        Ok(())
    }

    pub(super) fn release_worker(&mut self, pid: Pid) {
        tracing::debug!(%pid, self.generation, "the worker begins");
        self.sentinel.iter_mut().for_each(|sentinel| sentinel.guard(Some(pid)));
        let welcome = self.node.welcome(self.state_dir_bytes());
        self.worker.release(pid, &self.memory, &welcome);
    }

    pub(super) fn state_dir_bytes(&self) -> Option<Vec<u8>> {
        self.state_dir.as_ref().map(|folder| folder.as_os_str().as_bytes().to_vec())
    }

    pub(super) fn fork_server(&mut self) -> io::Result<&mut ForkServer> {
        let command = self.command.as_ref().or(self.fork_server_command.as_ref());
        let command = command.ok_or(io::ErrorKind::Unsupported)?;
        let fork_server = match self.fork_server.take() {
            Some(fork_server) => fork_server,
            None => {
                let command = fork_server::command(command, self.state_dir.is_some());
                ForkServer::start(command, &self.memory, (self.poll.registry(), LOCAL))?
            }
        };
        Ok(self.fork_server.insert(fork_server))
    }

    /// In other jobs, the fork server has made only a saver's imports, and not as a worker does.
    pub(super) fn restarts_are_warm(&self) -> bool {
        let config = self.node.config();
        (config.restarts > 0 || config.elastic) && !self.restarts_are_cold && self.command.is_some()
    }

    /// The node has already forgotten the old worker.
    pub(super) fn restart(&mut self, takes_standby: bool) {
        job::note_attempt(self.node.config());
        if !self.node.is_ahead_on_gpu() {
            self.memory.gpu_slots.take_all();
        }
        self.kill_strays();
        // A loader's workers hold the store's port until their memory is freed.
        children::await_exits(&std::mem::take(&mut self.strays), STRAYS_EXIT);
        let standby = self.standbys.take(takes_standby, self.memory.imports_length());
        self.standbys.discard();
        match standby {
            Some(standby) if takes_standby => self.promote(standby),
            // The other ranks' standbys have their groups with one that is gone.
            None if takes_standby => {
                self.renew_worker().or_log("replace the worker");
                self.worker_ends(Exit::KILLED_UNSEEN);
            }
            _ if !self.restarts_are_warm() => self.restart_cold(),
            Some(Standby { worker, pid, .. }) if self.standbys.dying.is_none() => {
                self.replace_worker(worker);
                self.take_up(Role::Worker, pid);
            }
            _ => self.start_warm(),
        }
    }

    fn promote(&mut self, Standby { worker, heard, .. }: Standby) {
        self.replace_worker(worker);
        let (pid, welcome) = (self.worker.pid, self.node.welcome(self.state_dir_bytes()));
        tracing::debug!(%pid, self.generation, "the standby takes over");
        joins_our_group(pid);
        self.sentinel.iter_mut().for_each(|sentinel| sentinel.guard(Some(pid)));
        heard.into_iter().flatten().for_each(|message| self.hear_worker(message));
        self.worker.take_over(&welcome);
    }

    pub(super) fn worker_order(&self, config: &JobConfig) -> serde_json::Value {
        let mut variables = self.regrouping.variables.clone();
        variables
            .extend(job::variables(config).map(|(name, value)| (name.to_owned(), Some(value))));
        let blocked: Vec<_> = self.signals.inherited.iter().map(|signal| signal as i32).collect();
        json!({"variables": variables, "blocked": blocked})
    }

    pub(super) fn start_warm(&mut self) {
        match self.renew_worker() {
            Ok(socket) if self.standbys.dying.is_some() => self.held_back = Some(socket),
            socket => self.order_worker(socket),
        }
    }

    fn order_worker(&mut self, socket: io::Result<UnixStream>) {
        let order = |socket| self.fork_server()?.order(Role::Worker, &json!({}), &socket);
        if let Err(error) = socket.and_then(order) {
            tracing::debug!(%error, "cannot fork a worker, so this restart is cold");
            self.restart_cold();
        }
    }

    fn renew_worker(&mut self) -> io::Result<UnixStream> {
        let (socket, theirs) = UnixStream::pair()?;
        self.replace_worker(Worker::new(socket, (self.poll.registry(), LOCAL))?);
        Ok(theirs)
    }

    fn replace_worker(&mut self, mut worker: Worker) {
        (self.looking_since, self.spying) = (None, false);
        self.generation += 1;
        worker.take_over_from(&mut self.worker);
        self.worker = worker;
    }

    pub(super) fn start_over_cold(&mut self, why: &str) {
        self.restarts_are_cold = true;
        let rank = self.node.me().rank;
        self.reporter.submit(Task::Warn(format!(
            "rank {rank} starts over, and its restarts are cold from now on: {why}"
        )));
        self.kill_strays();
        self.restart_cold();
    }

    fn restart_cold(&mut self) {
        if let Err(error) = self.renew_worker().and_then(|socket| self.start_cold(socket)) {
            self.reporter.submit(Task::Warn(error.to_string()));
            self.worker_ends(Exit::Status(127));
        }
    }

    pub(super) fn hear_fork_server(&mut self) {
        for (role, pid) in self.fork_server.as_mut().map(ForkServer::answers).unwrap_or_default() {
            self.take_up(role, pid);
        }
    }

    /// Takes the process that the fork server has forked, or does without.
    fn take_up(&mut self, role: Role, pid: Option<Pid>) {
        match (role, pid) {
            (Role::Worker, Some(pid)) if !procfs::has_ended(pid) && joins_our_group(pid) => {
                self.worker.give_order(&self.worker_order(self.node.config()));
                self.release_worker(pid);
            }
            (Role::Worker, _) => self.restart_cold(),
            (Role::Standby(number), pid) => self.take_up_standby(number, pid),
            (Role::Saver(number), pid) => self.take_up_saver(number, pid),
        }
    }

    pub(super) fn replace_frozen_helpers(&mut self) {
        let (now, limit) = (self.now, self.node.config().unresponsive);
        self.drop_frozen_saver();
        if let Some(frozen) =
            self.fork_server.take_if(|fork_server| fork_server.holds_up_an_order(now, limit))
        {
            let rank = self.node.me().rank;
            let warning = format!("the fork server of rank {rank} was frozen, and is replaced");
            self.reporter.submit(Task::Warn(warning));
            frozen.kill().into_iter().for_each(|role| self.take_up(role, None));
            // If this fails, so does the next order, which says why.
            self.fork_server().or_log("replace the fork server");
        }
    }

    /// Returns the worker's exit, if it is among the children that have ended.
    pub(super) fn reap(&mut self) -> Option<Exit> {
        let mut worker = None;
        // The pager's lock keeps a command from being reaped before it is on the list.
        let pager = self.pager.clone();
        let mut pager = pager.lock();
        for (pid, exit) in children::reap() {
            if Some(pid) == self.worker.unreaped() {
                worker = Some(exit);
            } else if self.fork_server.as_ref().is_some_and(|fork_server| fork_server.pid == pid) {
                self.hear_fork_server();
                self.fork_server = None;
            } else if !self.reap_standby(pid, exit)
                && !self.reap_saver(pid, exit)
                && let Some(warning) = pager.reaped(pid, exit)
            {
                self.reporter.submit(Task::Warn(warning));
            }
        }
        drop(pager);
        if let Some(socket) = self.held_back.take_if(|_| self.standbys.dying.is_none()) {
            self.order_worker(Ok(socket));
        }
        worker
    }

    pub(super) fn worker_ends(&mut self, exit: Exit) {
        self.sentinel.iter_mut().for_each(|sentinel| sentinel.guard(None));
        let event = self.worker.ends(exit);
        if exit != Exit::SUCCESS {
            // Forked children hold the dead worker's sockets open.
            self.kill_strays();
        }
        self.node.handle_logged(event);
    }

    /// Kills what the worker has left behind, and says whether there was anything.
    pub(super) fn kill_strays(&mut self) -> bool {
        let spared = [
            self.sentinel.as_ref().map(|sentinel| sentinel.pid),
            self.fork_server.as_ref().map(|fork_server| fork_server.pid),
            self.standbys.pid(),
        ];
        let savers = self.savers.iter().map(|saver| saver.pid);
        let pager = self.pager.lock();
        let helpers = pager.pids().chain(self.host_check.pids());
        let spared: Vec<_> = spared.into_iter().chain(savers).flatten().chain(helpers).collect();
        // A saver that the fork server has yet to announce would be taken for a stray.
        let unborn = self.savers.has_unborn();
        let is_unborn = |pid| unborn && procfs::blocks_sigterm(pid);
        let strays =
            procfs::kill_descendants(Pid::this(), |pid| spared.contains(&pid) || is_unborn(pid));
        self.strays.extend(&strays);
        !strays.is_empty()
    }

    pub(super) fn kill_worker(&mut self) {
        match (self.worker.unreaped(), &self.fork_server) {
            // A sidecar does not inherit the worker's orphans.
            (Some(pid), _) if self.command.is_none() => {
                procfs::kill_descendants(pid, |_| false);
            }
            // A fork server that hangs would keep the worker from ever ending.
            (None, Some(fork_server)) if self.worker.is_unborn() => {
                signals::send(fork_server.pid, libc::SIGKILL);
            }
            _ => {}
        }
        self.worker.signal(libc::SIGKILL);
    }

    pub(super) fn end_children(&mut self, sweep: bool) {
        let own = [
            self.sentinel.take().map(|sentinel| sentinel.pid),
            self.fork_server.take().map(|server| server.pid),
            self.standbys.pid(),
        ];
        self.standbys.discard();
        children::end(&own.into_iter().flatten().collect::<Vec<_>>());
        let start = Instant::now();
        while sweep && self.kill_strays() && start.elapsed() < SWEEP {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.reporter.flush();
        let start = Instant::now();
        self.reap();
        while self.pager.lock().pids().next().is_some() && start.elapsed() < PAGING {
            std::thread::sleep(Duration::from_millis(10));
            self.reap();
        }
        self.pager.lock().tell_the_rest();
        self.reporter.flush();
    }
}

/// Signals to the job's process group must reach a worker, and so must the terminal's input.
fn joins_our_group(pid: Pid) -> bool {
    getpgid(Some(pid)) == Ok(getpgrp()) || setpgid(pid, getpgrp()).is_ok()
}
