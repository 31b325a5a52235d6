//! The keeper's loop: it turns what happens into events for the node, and its actions into I/O.

mod copying;
mod digesting;
mod family;
mod log;
mod monitor;
mod pooling;
mod regroup;
mod savers;
mod standby;
mod state_dir;

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use nix::unistd::{Pid, getppid};
use parking_lot::Mutex;
use rankwatch_core::Time;
use rankwatch_core::detect::links::{self, Peer};
use rankwatch_core::node::{Action, Event, Node, Outcome};
use rankwatch_core::protocol::restart::RestartNews;
use rankwatch_core::protocol::status::Status;
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::stack::{Stack, StackSample};
use rankwatch_memory::pool::Pool;

use crate::agent::Agent;
use crate::copies::Copies;
use crate::health::{HealthNews, HostCheck};
use crate::job;
use crate::launch_line::Link;
use crate::lock::Lock;
use crate::peers::Peers;
use crate::processes::fork_server::ForkServer;
use crate::processes::forwarding::Signals;
use crate::processes::sentinel::Sentinel;
use crate::processes::stacks;
use crate::processes::usage::Usage;
use crate::processes::worker::{Life, Worker};
use crate::reporting::pager::Pager;
use crate::reporting::reporter::{Reporter, Task};
use crate::reporting::status_socket::{self, Greeting, Request, Requester};
use crate::settings::{Settings, WorkerSource};
use crate::sys::clock::{self, Clock};
use crate::sys::memory::Memory;
use crate::sys::or_log::OrLog;
use crate::sys::procfs;

use log::HandleLogged;
use monitor::{Monitor, MonitorNews};
use pooling::Pooling;
use regroup::Regrouping;
use savers::Savers;
use standby::Standbys;
use state_dir::Turn;

/// For everything but the links to peers: those sources are read on every turn.
const LOCAL: Token = Token(0);

/// What the keeper's other threads report.
enum News {
    /// About the worker of this generation.
    Worker(u32, WorkerNews),
    Asked(Request),
    Monitor(MonitorNews),
    Turn(Result<Option<Lock>, String>),
    /// With this keeper's seat in it.
    Pool(io::Result<(Pool, usize)>),
    /// A lost rank's slot, for the save with this number.
    Rebuilt {
        number: u32,
        rank: Rank,
        slot: io::Result<File>,
    },
}

enum WorkerNews {
    LifeLockFreed,
    Sampled(StackSample),
    Latecomers(Vec<(Rank, Stack)>),
    Digested(CommitId, Vec<u64>),
}

pub struct Keeper {
    node: Node,
    clock: Clock,
    now: Time,
    poll: Poll,
    waker: Arc<Waker>,
    news: (Sender<News>, Receiver<News>),
    signals: Signals,
    /// A sidecar has neither a sentinel nor a command.
    sentinel: Option<Sentinel>,
    command: Option<Command>,
    fork_server_command: Option<Command>,
    worker: Worker,
    /// Counts the workers.
    generation: u32,
    fork_server: Option<ForkServer>,
    standbys: Standbys,
    /// The socket of a worker that is forked once a discarded standby has gone.
    held_back: Option<UnixStream>,
    /// What this attempt's worker has left behind, and has been killed.
    strays: Vec<Pid>,
    /// The fork server's imports have not fitted a worker, so restarts are cold.
    restarts_are_cold: bool,
    savers: Savers,
    memory: Memory,
    pooling: Pooling,
    copies: Copies,
    /// The generation of the last worker that was told to make room for copies.
    told_of_copies: Option<u32>,
    /// The same, for the news that all links are up.
    told_of_links: Option<u32>,
    state_dir: Option<PathBuf>,
    turn: Turn,
    /// To the `exec -- COMMAND` that waits for this sidecar.
    launch_line: Option<Link>,
    regrouping: Regrouping,
    reporter: Reporter,
    monitor: Monitor,
    pager: Arc<Mutex<Pager>>,
    status_wanted: Vec<Sender<Status>>,
    requesters: Vec<Requester>,
    peers: Option<Peers>,
    ports: Option<RangeInclusive<u16>>,
    token: Vec<u8>,
    /// torchrun, whose death leaves nobody to end the job. Other parents may come and go.
    launcher: Option<Pid>,
    /// Since when the worker owes a stack sample.
    looking_since: Option<Time>,
    spying: bool,
    usage: Usage,
    host_check: HostCheck,
}

impl Keeper {
    pub fn start(settings: Settings, agent: Option<Agent>) -> io::Result<Self> {
        let Settings {
            mut config,
            launch,
            report_dir,
            ports,
            token,
            state_dir,
            on_incident,
            on_event,
            metrics,
            host_check,
            worker_source,
        } = settings;
        let is_parent = matches!(worker_source, WorkerSource::Start(_));
        let launcher = (is_parent && job::under_torchrun()).then(getppid);
        let signals = Signals::block()?;
        let sentinel = is_parent.then(Sentinel::start).transpose()?;
        // Orphaned descendants of the worker become the keeper's, so none can be left behind.
        nix::sys::prctl::set_child_subreaper(true).or_log("adopt the worker's orphans");
        let poll = Poll::new()?;
        let registry = poll.registry();
        let descriptor = signals.descriptor.as_raw_fd();
        registry.register(&mut SourceFd(&descriptor), LOCAL, Interest::READABLE)?;

        (config.saves, config.sidecar) = (state_dir.is_some(), !is_parent);
        job::complete(&mut config, launch, &report_dir);
        let regrouping = Regrouping::new(agent, &mut config)?;
        let me = Peer {
            rank: job::number("RANK").unwrap_or(0),
            host: job::host(),
            report_dir: report_dir.clone().into_os_string().into_vec(),
        };
        let world_size = job::number("WORLD_SIZE").unwrap_or(0).max(me.rank.saturating_add(1));
        let (ours, theirs) = UnixStream::pair()?;
        let (command, fork_server_command, socket, adopted) = match worker_source {
            WorkerSource::Start(command) => (Some(command), None, ours, None),
            WorkerSource::Adopt { pid, socket, python } => (None, Some(python), socket, Some(pid)),
        };
        let pager = Arc::new(Mutex::new(Pager::new(on_incident, on_event)));
        let waker = Arc::new(Waker::new(registry, LOCAL)?);
        let for_copies = waker.clone();
        let mut keeper = Self {
            copies: Copies::new(move || for_copies.wake().or_log("wake the keeper's loop")),
            told_of_copies: None,
            told_of_links: None,
            memory: Memory::new(config.saves)?,
            pooling: Pooling::default(),
            node: Node::new(me, world_size, config),
            clock: Clock::start(),
            now: Time::ZERO,
            waker,
            worker: Worker::new(socket, (registry, LOCAL))?,
            host_check: HostCheck::new(host_check, (registry, LOCAL))?,
            poll,
            news: mpsc::channel(),
            signals,
            sentinel,
            command,
            fork_server_command,
            generation: 0,
            fork_server: None,
            standbys: Standbys::default(),
            held_back: None,
            strays: Vec::new(),
            restarts_are_cold: false,
            savers: Savers::default(),
            turn: Turn::NotAsked,
            launch_line: (!is_parent && state_dir.is_some()).then(Link::connect).flatten(),
            state_dir,
            regrouping,
            monitor: Monitor::new(report_dir.clone(), metrics),
            reporter: Reporter::start(report_dir, pager.clone())?,
            pager,
            status_wanted: Vec::new(),
            requesters: Vec::new(),
            peers: None,
            ports,
            token: token.unwrap_or_default().into_vec(),
            launcher,
            looking_since: None,
            spying: false,
            usage: Usage::default(),
        };
        match adopted {
            Some(pid) => keeper.release_worker(Pid::from_raw(pid)),
            None => {
                keeper.meet_agent()?;
                keeper.await_turn_early().map_err(io::Error::other)?;
                match keeper.fork_server {
                    Some(_) => keeper.start_warm(),
                    None => keeper.start_cold(theirs)?,
                }
            }
        }
        if keeper.node.config().restarts > 0 || keeper.node.config().elastic {
            // Without one, a restart is cold.
            keeper.fork_server().or_log("start the fork server");
        }
        let post = keeper.news_sender();
        // Without it, only `rankwatch status` is missed, which says so.
        status_socket::open(move |request| post(News::Asked(request)))
            .or_log("open the status socket");
        Ok(keeper)
    }

    pub fn run(mut self) -> Exit {
        let mut ready = Events::with_capacity(256);
        loop {
            self.now = self.clock.read();
            self.node.advance(self.now, clock::unix_time());
            self.watch_worker();
            self.replace_frozen_helpers();
            self.tend_standby();
            self.tend_monitor();
            self.hear_host_check();
            if let Some(exit) = self.hear_agent() {
                return exit;
            }
            if let Some(peers) = &mut self.peers {
                let events = ready.iter().flat_map(|event| peers.serve(self.now, event.token()));
                events.for_each(|event| self.node.handle_logged(event));
                peers.tend(self.now);
            }
            self.take_calls();
            self.tend_copies();
            loop {
                let actions = self.node.poll();
                if actions.is_empty() {
                    break;
                }
                if let Some(outcome) =
                    actions.into_iter().filter_map(|action| self.act(action)).last()
                {
                    return self.finish(outcome);
                }
            }
            self.publish_stage();
            self.publish_needs();
            match &mut self.sentinel {
                Some(sentinel) => self.signals.forward(self.now, sentinel, &mut self.worker),
                None => self.signals.discard(),
            }
            let timeout = self.signals.timeout().unwrap_or(self.node.longest_sleep());
            let timeout = timeout.min(self.monitor.longest_sleep(self.now));
            // The only error is an interruption, after a stop and a continue.
            self.poll.poll(&mut ready, Some(timeout)).or_log("wait for events");
        }
    }

    /// The order matters: a death is handled after all that the worker said and did before it.
    fn watch_worker(&mut self) {
        let news: Vec<_> = self.news.1.try_iter().collect();
        let signals = self.signals.receive(self.now);
        self.hear_fork_server();
        let reaped = signals.contains(&libc::SIGCHLD).then(|| self.reap()).flatten();
        let adopted = self.command.is_none();
        let reaped = reaped.or_else(|| adopted.then(|| self.worker.exit_seen_from_outside())?);
        let messages = self.worker.messages();
        if let Some(warning) = self.worker.garbage_warning(self.node.me().rank) {
            self.reporter.submit(Task::Warn(warning));
        }
        self.worker.read_calls(self.now, &mut self.node.journal);

        signals.into_iter().for_each(|signal| self.node.handle_logged(Event::Signalled(signal)));
        messages.into_iter().for_each(|message| self.hear_worker(message));
        if self.node.awaited_seal().is_some_and(|(slot, seal)| self.memory.is_sealed(slot, seal)) {
            self.worker.read_calls(self.now, &mut self.node.journal);
            self.node.handle_logged(Event::Sealed);
        }
        news.into_iter().for_each(|item| self.hear_thread(item));
        reaped.into_iter().for_each(|exit| self.worker_ends(exit));
        if let Some(pulse) = self.worker.pulse(self.now) {
            self.node.handle_logged(pulse);
            if !self.worker.awaited {
                let ring = self.worker.ring.clone();
                let wait = move || ring.await_death().then_some(WorkerNews::LifeLockFreed);
                // Until there is a thread for it, a death is seen a little later, from outside.
                self.worker.awaited = self.in_background(wait).is_ok();
            }
        }
        if self.launcher.take_if(|launcher| *launcher != getppid()).is_some() {
            self.node.handle_logged(Event::LauncherDied);
        }
        self.look_from_outside_if_due();
    }

    fn hear_host_check(&mut self) {
        for news in self.host_check.poll() {
            match news {
                HealthNews::Warning(text) => self.reporter.submit(Task::Warn(text)),
                HealthNews::Throttling(found) => self.node.handle_logged(Event::Throttling(found)),
                HealthNews::Checked(why) => self.node.handle_logged(Event::HostChecked(why)),
            }
        }
    }

    fn news_sender(&self) -> impl Fn(News) + Send + 'static {
        let (sender, waker) = (self.news.0.clone(), self.waker.clone());
        move |news| {
            sender.send(news).or_log("post to the keeper's loop");
            waker.wake().or_log("wake the keeper's loop");
        }
    }

    fn in_background(
        &self,
        work: impl FnOnce() -> Option<WorkerNews> + Send + 'static,
    ) -> io::Result<()> {
        let (post, generation) = (self.news_sender(), self.generation);
        let report = move || work().map(|news| post(News::Worker(generation, news)));
        std::thread::Builder::new().spawn(report).map(drop)
    }

    fn hear_thread(&mut self, news: News) {
        match news {
            News::Worker(generation, _) if generation != self.generation => {}
            News::Worker(_, WorkerNews::LifeLockFreed) => {
                self.worker.dies().into_iter().for_each(|event| self.node.handle_logged(event));
            }
            News::Worker(_, WorkerNews::Sampled(stack_sample)) => {
                self.spying = false;
                self.node.handle_logged(Event::Sampled(stack_sample));
            }
            News::Worker(_, WorkerNews::Latecomers(found)) => {
                self.node.handle_logged(Event::Latecomers(found))
            }
            News::Worker(_, WorkerNews::Digested(commit_id, digests)) => {
                self.node.handle_logged(Event::Digested(commit_id, digests));
            }
            News::Turn(decision) => self.take_turn(decision),
            News::Pool(joined) => self.take_pool(joined),
            News::Rebuilt { number, rank, slot } => self.start_saver(number, rank, slot),
            News::Monitor(news) => self.hear_monitor(news),
            News::Asked(Request::Greeting(reply)) => {
                let greeting = Greeting {
                    job: self.node.config().job.clone(),
                    rank: self.node.me().rank,
                    world_size: self.node.world_size(),
                    joined: self.node.has_joined(),
                    command: self.worker.unreaped().map(procfs::command_line).unwrap_or_default(),
                };
                reply.send(greeting).or_log("greet a status request");
            }
            News::Asked(Request::Restart { resume_anyway, mut requester }) => {
                let answer = self.node.ask_to_restart(resume_anyway);
                self.requesters.extend(requester.tell(&answer).then_some(requester));
            }
            News::Asked(Request::Status(reply)) => {
                self.status_wanted.push(reply);
                self.node.handle_logged(Event::StatusWanted);
            }
        }
    }

    fn hear_worker(&mut self, message: FromWorker) {
        match message {
            FromWorker::Join { rank, world_size, store_host } => {
                self.join(rank, world_size, store_host.as_deref());
            }
            FromWorker::Endpoints(endpoints) => {
                if let Some(peers) = &mut self.peers {
                    endpoints.iter().for_each(|endpoint| peers.dial(self.now, endpoint));
                }
            }
            FromWorker::SlotsReady(count) => self.node.handle_logged(Event::SlotsReady(count)),
            FromWorker::UsesGpu(uuid) => self.host_check.watch(uuid),
            FromWorker::PreloadUnusable(why) => self.start_over_cold(&why),
            FromWorker::Sampled(stack_sample) => {
                self.looking_since = None;
                if self.spying {
                    return;
                }
                if stacks::waits_for_a_loader(&stack_sample) {
                    let (pid, own) = (self.worker.pid, stack_sample.clone());
                    self.spy(move || stacks::with_loaders(pid, own), stack_sample);
                } else {
                    self.node.handle_logged(Event::Sampled(stack_sample));
                }
            }
            message => {
                self.regrouping.has_state |= message == FromWorker::StateMade;
                if message == FromWorker::StateMade {
                    self.pass_pool_on();
                }
                if message == FromWorker::StateMade && self.state_dir.is_some() {
                    self.ask_for_turn();
                    // It imports what a saver needs, so that a save can begin at once.
                    self.fork_server().or_log("start the fork server");
                }
                self.node.handle_logged(Event::Worker(message));
            }
        }
    }

    fn join(&mut self, rank: Rank, world_size: u32, store_host: Option<&str>) {
        if self.node.has_joined() {
            // The links outlast a restart.
            let same = (rank, world_size) == (self.node.me().rank, self.node.world_size());
            let peers = self.peers.as_ref().filter(|_| same);
            let endpoint = peers.and_then(Peers::endpoint);
            let neighbours = peers.map(Peers::unlinked).unwrap_or_default();
            return self.worker.tell(&ToWorker::Endpoint { endpoint, neighbours });
        }
        self.node.handle_logged(Event::Joined { rank, world_size });
        let (me, token) = (self.node.me().clone(), self.token.clone());
        if world_size > 1 {
            match Peers::open(
                self.poll.registry(),
                me,
                world_size,
                store_host,
                self.ports.clone(),
                token,
            ) {
                Ok(peers) => self.peers = Some(peers),
                Err(error) => self.reporter.submit(Task::Warn(format!(
                    "rank {rank} cannot link to the other ranks ({error}), so it runs as on stock PyTorch"
                ))),
            }
        }
        let endpoint = self.peers.as_ref().and_then(Peers::endpoint);
        self.worker.tell(&ToWorker::Endpoint {
            endpoint,
            neighbours: links::neighbours(rank, world_size),
        });
    }

    /// Reads stacks from outside, on the one thread for that. If it cannot start, `fallback` must
    /// do.
    fn spy(&mut self, read: impl FnOnce() -> StackSample + Send + 'static, fallback: StackSample) {
        self.spying = self.in_background(|| Some(WorkerNews::Sampled(read()))).is_ok();
        if !self.spying {
            self.node.handle_logged(Event::Sampled(fallback));
        }
    }

    fn look_from_outside_if_due(&mut self) {
        let Some(since) = self.looking_since else { return };
        let (pid, thread) = (self.worker.pid, self.worker.ring.issuer.load(Relaxed));
        if self.worker.life != Life::Alive || self.worker.ring.heartbeat() == 0 {
            self.looking_since = None;
            self.node.handle_logged(Event::Sampled(stacks::after_death(thread, &self.worker.dump)));
        } else if self.now >= since + stacks::ANSWER_TIMEOUT
            && let Ok(dump) = self.worker.dump.try_clone()
            && !self.spying
        {
            self.looking_since = None;
            self.spy(move || stacks::from_outside(pid, thread, &dump), StackSample::default());
        }
    }

    fn act(&mut self, action: Action) -> Option<Outcome> {
        log::action(&action);
        match action {
            Action::Send(to, message) => self.peers.as_mut()?.send(&to, &message),
            Action::Tell(message) => self.worker.tell(&message),
            Action::Look => {
                self.looking_since.get_or_insert(self.now);
                self.worker.tell(&ToWorker::Look);
                self.look_from_outside_if_due();
            }
            Action::MeasureUsage => {
                let busy = self.worker.unreaped().is_none_or(|pid| self.usage.measure(pid));
                let storing = !busy && self.node.config().auto_timeout && self.usage.is_storing();
                self.node.handle_logged(Event::Usage { busy, storing });
            }
            Action::FindLatecomers => {
                let job = self.node.config().job.clone();
                // Without a thread, the report names those ranks and not their lines.
                self.in_background(move || {
                    Some(WorkerNews::Latecomers(status_socket::latecomers(&job)))
                })
                .or_log("look for ranks that have not joined");
            }
            Action::Terminate => self.worker.signal(libc::SIGTERM),
            Action::Kill => self.kill_worker(),
            Action::Warn(text) => self.reporter.submit(Task::Warn(text)),
            Action::Say(text) => self.reporter.submit(Task::Say(text)),
            Action::Report { name, incident, announce, page } => {
                let alone = !self.node.has_joined();
                self.reporter.submit(Task::Report { name, incident, announce, page, alone });
            }
            Action::Restart { takes_standby } => {
                self.restart(takes_standby);
                self.host_check.compute();
            }
            Action::FindPort => self.find_port(),
            Action::StartStandby => self.want_script_ahead(),
            Action::DropStandby => self.standbys.discard(),
            Action::CheckHost { runs_command } => {
                self.host_check.begin(runs_command, self.node.config().unresponsive);
                self.hear_host_check();
            }
            Action::CheckThrottling => self.host_check.ask_about_throttling(),
            Action::RestartNews(news) => self.requesters.retain_mut(|asker| asker.tell(&news)),
            Action::Regroup(regroup) => self.ask_to_regroup(regroup),
            Action::Digest { commit_id, slot, spans } => self.digest(commit_id, slot, spans),
            Action::Pin { commit_id, slot } => self.pin(commit_id, slot),
            Action::Copy { commit_id, to, .. } => self.copy(commit_id, to),
            Action::Release { keep } => self.copies.release(&keep),
            Action::Save(task) => self.start_savers(task),
            Action::StopSaving => self.savers = Savers::default(),
            Action::Status(status) => {
                self.status_wanted
                    .drain(..)
                    .for_each(|reply| reply.send(status.clone()).or_log("pass the status on"));
            }
            Action::Census(census) => self.take_census(census),
            Action::Record(entry) => self.record(*entry),
            Action::Finish(outcome) => return Some(outcome),
        }
        None
    }

    fn finish(mut self, outcome: Outcome) -> Exit {
        if let Some((name, incident)) = outcome.incident.clone() {
            self.reporter.submit(Task::ErrorFile { name, incident, rank: self.node.me().rank });
        }
        let ended = RestartNews::Ended { has_succeeded: outcome.exit == Exit::SUCCESS };
        self.requesters.retain_mut(|asker| asker.tell(&ended));
        tracing::debug!(bytes = self.copies.bytes_sent(), "sent in copies");
        self.peers.take().into_iter().for_each(|peers| peers.leave(self.now));
        if let Some(link) = self.launch_line.as_mut().filter(|_| outcome.unsaved) {
            link.tell_unsaved();
        }
        self.savers = Savers::default();
        self.host_check.stop();
        self.leave_state_dir(outcome.incident.as_ref().map(|(_, incident)| &**incident));
        self.end_children(outcome.sweep);
        outcome.exit
    }
}
