//! A keeper for each worker, and the links between them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rankwatch_core::Time;
use rankwatch_core::detect::links::{Peer, neighbours};
use rankwatch_core::detect::stragglers::Straggler;
use rankwatch_core::node::history::Milestone;
use rankwatch_core::node::{Action, Event, Node, Outcome};
use rankwatch_core::protocol::peer_message::{Message, Regroup};
use rankwatch_core::protocol::restart::RestartNews;
use rankwatch_core::protocol::worker_message::{FaultInfo, FromWorker, ToWorker, WorkerConfig};
use rankwatch_core::types::cause::{Claim, Exit};
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::program::{Program, ms};
use crate::snapshots::Snapshots;
use crate::storage::Storage;
use crate::world::World;

pub const SIGKILL: i32 = 9;
pub const SIGTERM: i32 = 15;
const RANKS_PER_HOST: u32 = 2;

/// An event for a keeper. `None` only wakes it.
type Delivery = (Rank, Option<Box<Event>>);

/// A node, and what it has done so far.
pub struct Keeper {
    pub node: Node,
    inbox: VecDeque<Event>,
    due: Time,
    /// How many of the worker's records it has seen, and which of them were open.
    seen: usize,
    open: Vec<usize>,
    dead: bool,
    /// Its next worker has yet to start.
    pub restarting: bool,
    pub regroup: Option<Regroup>,
    /// The commit in the slot that each later worker was given.
    pub resumed: Vec<Option<CommitId>>,
    pub welcomes: Vec<WorkerConfig>,
    pub restart_news: Vec<RestartNews>,
    pub faults_told: Vec<(Time, FaultInfo)>,
    /// For each fault, whether it was settled as clean.
    pub settled: Vec<bool>,
    pub terminated_at: Option<Time>,
    pub killed_at: Option<Time>,
    pub outcome: Option<Outcome>,
}

pub struct Cluster<'a> {
    pub now: Time,
    pub world: World<'a>,
    pub keepers: Vec<Keeper>,
    pub storage: Storage,
    /// The ranks whose host fails its check.
    pub unhealthy: RankSet,
    /// The time of one hop, in microseconds.
    pub latency: Range<u64>,
    pub announced: Vec<Incident>,
    /// The incident files, as on a file system that all hosts share.
    pub files: BTreeMap<String, Incident>,
    /// Keeps every message, once it is `Some`.
    pub recording: Option<Vec<Message>>,
    pub warnings: Vec<String>,
    pub stragglers: Vec<(Time, Straggler)>,
    /// What the first alarm between keepers said, and what the last decision made of it.
    pub first_claim: Option<Claim>,
    pub last_claim: Option<Claim>,
    /// No message passes between the two sides of each.
    cuts: Vec<(RankSet, RankSet)>,
    /// What a link sends again once it is back.
    held: Vec<(Rank, Rank, Event)>,
    rng: fastrand::Rng,
    world_due: Option<Time>,
    /// By time, and then in the order of posting.
    agenda: BTreeMap<(Time, u64), Delivery>,
    posted: u64,
    /// When the last message on each link arrives.
    links: BTreeMap<(Rank, Rank), Time>,
}

impl Keeper {
    /// Before the job runs.
    pub fn rename_hosts(&mut self, host_of: impl Fn(Rank) -> String) {
        for event in &mut self.inbox {
            if let Event::Linked(peer) = event {
                peer.host = host_of(peer.rank);
            }
        }
    }
}

pub fn peer(rank: Rank) -> Peer {
    Peer { rank, host: format!("host-{}", rank / RANKS_PER_HOST), report_dir: Vec::new() }
}

fn are_parted(cuts: &[(RankSet, RankSet)], from: Rank, to: Rank) -> bool {
    cuts.iter().any(|(one, other)| {
        [(from, to), (to, from)].iter().any(|(a, b)| one.contains(*a) && other.contains(*b))
    })
}

impl<'a> Cluster<'a> {
    pub fn new(program: &'a Program, seed: u64) -> Self {
        let world_size = program.world_size();
        let keeper = |rank| {
            let links = neighbours(rank, world_size).into_iter().map(peer).map(Event::Linked);
            Keeper {
                node: Node::new(peer(rank), world_size, program.config.clone()),
                inbox: [Event::Joined { rank, world_size }].into_iter().chain(links).collect(),
                due: Time::ZERO,
                seen: 0,
                open: Vec::new(),
                dead: false,
                restarting: false,
                regroup: None,
                resumed: Vec::new(),
                welcomes: Vec::new(),
                restart_news: Vec::new(),
                faults_told: Vec::new(),
                settled: Vec::new(),
                terminated_at: None,
                killed_at: None,
                outcome: None,
            }
        };
        let mut cluster = Self {
            now: Time::ZERO,
            world: World::new(program),
            keepers: (0..world_size).map(keeper).collect(),
            storage: Storage::new(world_size, seed),
            unhealthy: RankSet::default(),
            latency: 50..3000,
            files: BTreeMap::new(),
            recording: None,
            cuts: Vec::new(),
            held: Vec::new(),
            announced: Vec::new(),
            warnings: Vec::new(),
            stragglers: Vec::new(),
            first_claim: None,
            last_claim: None,
            rng: fastrand::Rng::with_seed(seed),
            world_due: Some(Time::ZERO),
            agenda: BTreeMap::new(),
            posted: 0,
            links: BTreeMap::new(),
        };
        (0..world_size).for_each(|rank| cluster.post(Time::ZERO, rank, None));
        cluster
    }

    /// Before the job runs: this rank's links form only at the given time.
    pub fn link_late(&mut self, rank: Rank, at: Time) {
        for other in neighbours(rank, self.world.program.world_size()) {
            for (one, to) in [(rank, other), (other, rank)] {
                let is_link =
                    |event: &Event| matches!(event, Event::Linked(peer) if peer.rank == to);
                self.keepers[one as usize].inbox.retain(|event| !is_link(event));
                self.post(at, one, Some(Event::Linked(peer(to))));
            }
        }
    }

    /// Runs until `end`, or until every keeper has ended.
    pub fn run_until(&mut self, end: Time) {
        loop {
            let next = self.agenda.first_key_value().map(|((at, _), _)| *at);
            let next = next.map(|at| at.min(self.world_due.unwrap_or(at)));
            let Some(next) = next.filter(|at| *at <= end) else { break };
            self.now = next;
            if self.world_due == Some(next) {
                self.run_workers();
            } else if let Some((_, (rank, event))) = self.agenda.pop_first() {
                let keeper = &mut self.keepers[rank as usize];
                keeper.inbox.extend(event.map(|event| *event));
                if !keeper.inbox.is_empty() || keeper.due <= next {
                    self.run_keeper(rank);
                }
            }
        }
        self.now = end;
    }

    pub fn all_are_restarting(&self) -> bool {
        self.keepers.iter().all(|keeper| keeper.restarting)
    }

    /// Starts the next workers, and returns the last.
    pub fn restart_with(&mut self, program: &'a Program) -> World<'a> {
        let old = std::mem::replace(&mut self.world, World::new(program));
        let workers = self.world.workers.iter_mut().zip(&old.workers);
        for (keeper, (worker, last)) in self.keepers.iter_mut().zip(workers) {
            let ToWorker::Welcome(worker_config) = keeper.node.welcome(None) else { panic!() };
            worker.snapshots = last.snapshots.hand_on(&worker_config);
            let whole = |slot| worker.snapshots.slots[usize::from(slot)].expect("the slot is torn");
            keeper.resumed.push(worker_config.resume.map(whole));
            keeper.welcomes.push(worker_config);
            (keeper.restarting, keeper.seen, keeper.open) = (false, 0, Vec::new());
        }
        self.world_due = Some(self.now);
        old
    }

    pub fn first_fault(&self) -> Option<&(Time, FaultInfo)> {
        self.keepers
            .iter()
            .filter_map(|keeper| keeper.faults_told.first())
            .min_by_key(|(at, _)| *at)
    }

    /// How each keeper ended, if it did.
    pub fn exits(&self) -> Vec<Option<Exit>> {
        self.keepers
            .iter()
            .map(|keeper| keeper.outcome.as_ref().map(|outcome| outcome.exit))
            .collect()
    }

    pub fn tell(&mut self, rank: Rank, event: Event) {
        self.post(self.now, rank, Some(event));
    }

    pub fn ask_to_restart(&mut self, rank: Rank, resume_anyway: bool) -> RestartNews {
        let answer = self.keepers[rank as usize].node.ask_to_restart(resume_anyway);
        self.run_keeper(rank);
        answer
    }

    /// Sends a signal to a keeper, which passes it on to a worker that has no handler.
    pub fn signal(&mut self, rank: Rank, signal: i32) {
        self.keepers[rank as usize].inbox.push_back(Event::Signalled(signal));
        self.end_worker(rank, signal);
    }

    /// Kills a keeper, and its worker with it.
    pub fn kill_keeper(&mut self, rank: Rank) {
        self.end_worker(rank, SIGKILL);
        self.close_links(rank);
    }

    /// Stops a keeper, and leaves its connections open.
    pub fn silence(&mut self, rank: Rank) {
        self.keepers[rank as usize].dead = true;
    }

    pub fn cut(&mut self, one: &[Rank], other: &[Rank]) {
        self.cuts.push((one.iter().copied().collect(), other.iter().copied().collect()));
    }

    pub fn cut_off(&mut self, side: &[Rank]) {
        let others = (0..self.keepers.len() as Rank).filter(|rank| !side.contains(rank));
        self.cut(side, &others.collect::<Vec<_>>());
    }

    /// A keeper that has ended in the meantime takes its last words with it.
    pub fn heal(&mut self) {
        self.cuts.clear();
        for (from, to, event) in std::mem::take(&mut self.held) {
            if !self.keepers[from as usize].dead || matches!(event, Event::Unlinked(_)) {
                self.transmit(from, to, event);
            }
        }
    }

    pub fn end_worker(&mut self, rank: Rank, signal: i32) {
        self.world.workers[rank as usize].die(Exit::Signal(signal));
        self.world_due = Some(self.now);
    }

    fn close_links(&mut self, rank: Rank) {
        self.keepers[rank as usize].dead = true;
        for other in neighbours(rank, self.world.program.world_size()) {
            self.transmit(rank, other, Event::Unlinked(rank));
        }
    }

    fn post(&mut self, at: Time, rank: Rank, event: Option<Event>) {
        self.posted += 1;
        self.agenda.insert((at, self.posted), (rank, event.map(Box::new)));
    }

    fn transmit(&mut self, from: Rank, to: Rank, event: Event) {
        if are_parted(&self.cuts, from, to) {
            return self.held.push((from, to, event));
        }
        let hop = Duration::from_micros(self.rng.u64(self.latency.clone()));
        let last = self.links.entry((from, to)).or_default();
        *last = (self.now + hop).max(*last);
        let at = *last;
        self.post(at, to, Some(event));
    }

    fn run_workers(&mut self) {
        self.world_due = self.world.settle(self.now);
        for rank in 0..self.keepers.len() {
            let outbox = &mut self.world.workers[rank].outbox;
            if !outbox.is_empty() {
                self.keepers[rank].inbox.extend(outbox.drain(..));
                self.post(self.now, rank as Rank, None);
            }
        }
    }

    fn run_keeper(&mut self, rank: Rank) {
        let (keeper, worker) =
            (&mut self.keepers[rank as usize], &mut self.world.workers[rank as usize]);
        if keeper.dead {
            return;
        }
        keeper.node.advance(self.now, self.now.as_secs_f64());
        for index in keeper.open.drain(..).chain(keeper.seen..worker.records.len()) {
            let record = &worker.records[index];
            keeper.node.journal.record(self.now, record.call, record.status);
        }
        keeper.seen = worker.records.len();
        keeper.open.extend(worker.open.iter().filter(|_| !keeper.restarting));
        keeper.node.journal.gpu_wait = worker.gpu_wait();
        keeper.inbox.drain(..).for_each(|event| keeper.node.handle(event));
        if worker.exit.is_none() {
            worker.snapshots.finish_copy(&worker.open);
            let Snapshots { gpu_slots, slots, .. } = &mut worker.snapshots;
            if let Some(commit_id) = gpu_slots.tend(self.now, slots) {
                keeper.node.handle(Event::Worker(FromWorker::Offloaded(commit_id)));
                self.world_due = Some(self.now);
            }
        }
        if keeper.node.awaited_seal().is_some_and(|awaited| worker.snapshots.is_sealed(awaited)) {
            keeper.node.handle(Event::Sealed);
        }
        let actions = keeper.node.poll();
        let due = self.now + keeper.node.longest_sleep();
        if keeper.due <= self.now || due < keeper.due {
            keeper.due = due;
            self.post(due, rank, None);
        }
        actions.into_iter().for_each(|action| self.carry_out(rank, action));
        let reaches = |to| !self.keepers[to as usize].dead && !are_parted(&self.cuts, rank, to);
        let slots = &self.world.workers[rank as usize].snapshots.slots;
        for (to, event) in self.storage.tend(self.now, (rank, slots), reaches) {
            self.tell(to, event);
        }
    }

    fn carry_out(&mut self, rank: Rank, action: Action) {
        let keeper = &mut self.keepers[rank as usize];
        let worker = &mut self.world.workers[rank as usize];
        match action {
            Action::Send(to, message) => {
                match &message {
                    Message::Alarm(alarm) if self.first_claim.is_none() => {
                        self.first_claim = Some(alarm.claim.clone());
                    }
                    Message::Decision(decision) if decision.fault.is_some() => {
                        self.last_claim =
                            decision.fault.as_ref().map(|fault| fault.alarm.claim.clone());
                    }
                    _ => {}
                }
                for to in to {
                    self.transmit(rank, to, Event::Heard(rank, message.clone()));
                }
                self.recording.iter_mut().for_each(|messages| messages.push(message.clone()));
            }
            Action::Tell(ToWorker::Fault(info)) => {
                if worker.exit.is_none() {
                    worker.fault(self.now, info.number, self.world.program.config.policy.raises());
                    self.world_due = Some(self.now);
                }
                keeper.faults_told.push((self.now, info));
            }
            Action::Tell(ToWorker::Settled { clean, .. }) => keeper.settled.push(clean),
            Action::Tell(ToWorker::Profile) => {
                let sample = FromWorker::ProfileSample(worker.profile_sample(self.now));
                self.tell(rank, Event::Worker(sample));
            }
            Action::Tell(message) => {
                if worker.snapshots.hear(&message) {
                    self.world_due = Some(self.now);
                }
            }
            Action::Look => {
                let (stack_sample, pause) = (worker.stack_sample(), ms(self.rng.u64(1..30)));
                self.post(self.now + pause, rank, Some(Event::Sampled(stack_sample)));
            }
            Action::MeasureUsage => {
                let usage = worker.usage();
                self.post(self.now, rank, Some(usage));
            }
            Action::Terminate => {
                keeper.terminated_at = Some(self.now);
                if !worker.script.ignores_sigterm {
                    self.end_worker(rank, SIGTERM);
                }
            }
            Action::Kill => {
                keeper.killed_at = Some(self.now);
                self.end_worker(rank, SIGKILL);
            }
            Action::Warn(text) => self.warnings.push(text),
            Action::Report { name, incident, announce, .. } => {
                self.announced.extend(announce.then(|| (*incident).clone()));
                self.files.insert(name, *incident);
            }
            Action::Say(_) | Action::Status(_) | Action::FindLatecomers => {}
            Action::Census(_) | Action::Digest { .. } => {}
            Action::Record(entry) => {
                if let Milestone::Straggler(straggler) = entry.milestone {
                    self.stragglers.push((self.now, straggler));
                }
            }
            Action::FindPort | Action::StartStandby | Action::DropStandby => {}
            Action::CheckThrottling => self.tell(rank, Event::Throttling(Vec::new())),
            Action::RestartNews(news) => keeper.restart_news.push(news),
            Action::Restart { .. } => {
                assert!(worker.exit.is_some(), "rank {rank} restarts beside its old worker");
                keeper.open.clear();
                keeper.restarting = true;
            }
            Action::CheckHost { .. } => {
                let finding = self.unhealthy.contains(rank).then(|| "a bad GPU".to_owned());
                let pause = if finding.is_some() { self.rng.u64(..200) } else { 0 };
                self.post(self.now + ms(pause), rank, Some(Event::HostChecked(finding)));
            }
            Action::Regroup(regroup) => assert_eq!(keeper.regroup.replace(regroup), None),
            Action::Pin { .. }
            | Action::Copy { .. }
            | Action::Release { .. }
            | Action::Save(_)
            | Action::StopSaving => {
                let due = self.storage.carry_out(self.now, rank, action);
                // Any event wakes the keeper.
                self.post(due, rank, Some(Event::Signalled(0)));
            }
            Action::Finish(outcome) => {
                keeper.outcome = Some(outcome);
                self.close_links(rank);
            }
        }
    }
}
