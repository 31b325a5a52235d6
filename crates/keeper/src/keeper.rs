//! The keeper's loop: it turns what happens into events for the node, and its actions into deeds.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use nix::unistd::{Pid, getppid};
use rankwatch_core::Time;
use rankwatch_core::cause::Exit;
use rankwatch_core::links::{self, Peer};
use rankwatch_core::node::{Action, Event, Node, Outcome};
use rankwatch_core::ranks::Rank;
use rankwatch_core::stack::Sighting;
use rankwatch_core::worker_message::{FromWorker, ToWorker};

use crate::clock::{self, Clock};
use crate::mesh::Mesh;
use crate::reporter::{Reporter, Task};
use crate::signals::{self, Signals};
use crate::witness::Witness;
use crate::worker::{Life, Worker};
use crate::{Settings, job, procfs, stacks};

/// For everything but the mesh: those sources are read on every turn.
const LOCAL: Token = Token(0);
/// How long killed processes get to disappear.
const SWEEP: Duration = Duration::from_secs(5);

/// What the keeper's other threads report.
enum News {
    LifeLockFreed,
    Sighted(Sighting),
}

pub struct Keeper {
    node: Node,
    clock: Clock,
    now: Time,
    poll: Poll,
    waker: Arc<Waker>,
    news: (Sender<News>, Receiver<News>),
    signals: Signals,
    witness: Witness,
    worker: Worker,
    reporter: Reporter,
    mesh: Option<Mesh>,
    ports: Option<RangeInclusive<u16>>,
    token: Vec<u8>,
    /// torchrun, whose death leaves nobody to end the job. Other parents may come and go.
    launcher: Option<Pid>,
    awaiting_death: bool,
    /// Since when the worker owes a sighting.
    looking_since: Option<Time>,
    spying: bool,
}

impl Keeper {
    pub fn start(settings: Settings) -> io::Result<Self> {
        let Settings { mut terms, report_dir, ports, token, command } = settings;
        let launcher = job::under_torchrun().then(getppid);
        let signals = Signals::block()?;
        let mut witness = Witness::start()?;
        // Orphaned descendants of the worker become the keeper's, so none can be left behind.
        let _ = nix::sys::prctl::set_child_subreaper(true);
        let mut worker = Worker::start(command, signals.inherited)?;
        witness.guard(Some(worker.pid));

        let poll = Poll::new()?;
        let registry = poll.registry();
        registry.register(
            &mut SourceFd(&signals.descriptor.as_raw_fd()),
            LOCAL,
            Interest::READABLE,
        )?;
        registry.register(&mut worker.socket, LOCAL, Interest::READABLE)?;

        terms.attempt = job::number("TORCHELASTIC_RESTART_COUNT").unwrap_or(0);
        terms.job = job::name(&report_dir, terms.attempt);
        let me = Peer {
            rank: job::number("RANK").unwrap_or(0),
            host: job::host(),
            report_dir: report_dir.clone().into_os_string().into_vec(),
        };
        let world_size = job::number("WORLD_SIZE").unwrap_or(0).max(me.rank.saturating_add(1));
        worker.tell(&ToWorker::Welcome { report_dir: me.report_dir.clone(), policy: terms.policy });
        Ok(Self {
            node: Node::new(me, world_size, terms),
            clock: Clock::start(),
            now: Time::ZERO,
            waker: Arc::new(Waker::new(registry, LOCAL)?),
            poll,
            news: mpsc::channel(),
            signals,
            witness,
            worker,
            reporter: Reporter::start(report_dir)?,
            mesh: None,
            ports,
            token: token.unwrap_or_default().into_vec(),
            launcher,
            awaiting_death: false,
            looking_since: None,
            spying: false,
        })
    }

    pub fn run(mut self) -> Exit {
        let mut ready = Events::with_capacity(256);
        loop {
            self.now = self.clock.read();
            self.node.advance(self.now, clock::unix_time());
            self.watch_worker();
            if let Some(mesh) = &mut self.mesh {
                let events = ready.iter().flat_map(|event| mesh.serve(self.now, event.token()));
                events.for_each(|event| self.node.handle(event));
                mesh.drop_strangers(self.now);
            }
            loop {
                let actions = self.node.poll();
                if actions.is_empty() {
                    break;
                }
                if let Some(outcome) = actions.into_iter().filter_map(|it| self.act(it)).last() {
                    return self.finish(outcome);
                }
            }
            self.signals.forward(self.now, &mut self.witness, self.worker.unreaped());
            let patience = self.signals.patience().unwrap_or(self.node.patience());
            // The only error is an interruption, after a stop and a continue.
            let _ = self.poll.poll(&mut ready, Some(patience));
        }
    }

    /// The order matters: a death is handled after all that the worker said and did before it.
    fn watch_worker(&mut self) {
        let news: Vec<_> = self.news.1.try_iter().collect();
        let signals = self.signals.receive(self.now);
        let reaped = signals.contains(&libc::SIGCHLD).then(|| self.worker.reap()).flatten();
        let messages = self.worker.messages();
        self.worker.read_calls(self.now, &mut self.node.journal);

        signals.into_iter().for_each(|signal| self.node.handle(Event::Signalled(signal)));
        messages.into_iter().for_each(|message| self.hear_worker(message));
        for item in news {
            let event = match item {
                News::LifeLockFreed => self.worker.dies(),
                News::Sighted(sighting) => {
                    self.spying = false;
                    Some(Event::Sighted(sighting))
                }
            };
            event.into_iter().for_each(|event| self.node.handle(event));
        }
        if let Some(event) = reaped {
            self.witness.guard(None);
            if matches!(event, Event::Reaped { exit, .. } if exit != Exit::SUCCESS) {
                // Forked children hold the dead worker's sockets open.
                procfs::kill_descendants(Pid::this(), Some(self.witness.pid));
            }
            self.node.handle(event);
        }
        if let Some(pulse) = self.worker.pulse(self.now) {
            self.node.handle(pulse);
            if !std::mem::replace(&mut self.awaiting_death, true) {
                let ring = self.worker.ring;
                self.in_background(move || ring.await_death().then_some(News::LifeLockFreed));
            }
        }
        if self.launcher.take_if(|launcher| *launcher != getppid()).is_some() {
            self.node.handle(Event::LauncherDied);
        }
        self.look_from_outside_if_due();
    }

    fn in_background(&self, work: impl FnOnce() -> Option<News> + Send + 'static) {
        let (sender, waker) = (self.news.0.clone(), self.waker.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            if let Some(news) = work() {
                let _ = (sender.send(news), waker.wake());
            }
        });
    }

    fn hear_worker(&mut self, message: FromWorker) {
        match message {
            FromWorker::Join { rank, world_size, store_host } => {
                self.join(rank, world_size, store_host.as_deref());
            }
            FromWorker::Cards(cards) => {
                if let Some(mesh) = &mut self.mesh {
                    cards.iter().for_each(|card| mesh.dial(self.now, card));
                }
            }
            FromWorker::Sighted(sighting) => {
                self.looking_since = None;
                if stacks::waits_for_a_loader(&sighting.stack) && self.may_spy() {
                    let pid = self.worker.pid;
                    self.in_background(move || {
                        Some(News::Sighted(stacks::with_loaders(pid, sighting)))
                    });
                } else if !self.spying {
                    self.node.handle(Event::Sighted(sighting));
                }
            }
            message => self.node.handle(Event::Worker(message)),
        }
    }

    fn join(&mut self, rank: Rank, world_size: u32, store_host: Option<&str>) {
        self.node.handle(Event::Joined { rank, world_size });
        let (me, token) = (self.node.me().clone(), self.token.clone());
        if world_size > 1 {
            match Mesh::open(
                self.poll.registry(),
                me,
                world_size,
                store_host,
                self.ports.clone(),
                token,
            ) {
                Ok(mesh) => self.mesh = Some(mesh),
                Err(error) => self.reporter.submit(Task::Warn(format!(
                    "rank {rank} cannot join the mesh ({error}), so it runs as on stock PyTorch"
                ))),
            }
        }
        let card = self.mesh.as_ref().and_then(Mesh::card);
        self.worker.tell(&ToWorker::Card { card, neighbours: links::neighbours(rank, world_size) });
    }

    /// Claims the one thread that reads stacks from outside.
    fn may_spy(&mut self) -> bool {
        !std::mem::replace(&mut self.spying, true)
    }

    fn look_from_outside_if_due(&mut self) {
        let Some(since) = self.looking_since else { return };
        let (pid, thread) = (self.worker.pid, self.worker.ring.driver.load(Relaxed));
        if self.worker.life != Life::Alive || self.worker.ring.heartbeat() == 0 {
            self.looking_since = None;
            self.node.handle(Event::Sighted(stacks::after_death(thread, &self.worker.dump)));
        } else if self.now >= since + stacks::PATIENCE
            && let Ok(dump) = self.worker.dump.try_clone()
            && self.may_spy()
        {
            self.looking_since = None;
            self.in_background(move || {
                Some(News::Sighted(stacks::from_outside(pid, thread, &dump)))
            });
        }
    }

    fn act(&mut self, action: Action) -> Option<Outcome> {
        match action {
            Action::Send(to, message) => self.mesh.as_mut()?.send(to, &message),
            Action::Tell(message) => self.worker.tell(&message),
            Action::Look => {
                self.looking_since.get_or_insert(self.now);
                self.worker.tell(&ToWorker::Look);
                self.look_from_outside_if_due();
            }
            Action::Terminate => signals::send(self.worker.unreaped()?, libc::SIGTERM),
            // Its descendants follow when it is reaped.
            Action::Kill => signals::send(self.worker.unreaped()?, libc::SIGKILL),
            Action::Warn(text) => self.reporter.submit(Task::Warn(text)),
            Action::Report { name, incident, announce } => {
                let alone = !self.node.has_joined();
                self.reporter.submit(Task::Report { name, incident, announce, alone });
            }
            Action::Finish(outcome) => return Some(outcome),
        }
        None
    }

    fn finish(mut self, outcome: Outcome) -> Exit {
        if let Some((name, incident)) = outcome.incident {
            self.reporter.submit(Task::ErrorFile { name, incident, rank: self.node.me().rank });
        }
        signals::send(self.witness.pid, libc::SIGKILL);
        let _ = nix::sys::wait::waitpid(self.witness.pid, None);
        let deadline = Instant::now() + SWEEP;
        while outcome.sweep
            && procfs::kill_descendants(Pid::this(), None)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.worker.reap();
        self.reporter.finish();
        self.mesh.into_iter().for_each(Mesh::leave);
        outcome.exit
    }
}
