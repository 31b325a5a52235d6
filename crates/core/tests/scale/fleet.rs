//! Very many real nodes, with the simplest of workers and a network of equal links.
//!
//! Every message is encoded and decoded. Each keeper has a processor of its own, and can be
//! charged the time that its turns really take. The kernel and the cipher are not simulated.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use rankwatch_core::Time;
use rankwatch_core::detect::links::{Peer, neighbours};
use rankwatch_core::node::{Action, Event, Node};
use rankwatch_core::protocol::peer_message::{Message, Regroup};
use rankwatch_core::protocol::wire::{self, Decoder};
use rankwatch_core::protocol::worker_message::{Commit, FromWorker, ToWorker};
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, Group, Op, Progress, Route, Signature, Status,
};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::ranks::{Rank, RankSet};
use rankwatch_core::types::stack::{Frame, StackSample};
use rustix::time::{ClockId, clock_gettime};

pub const RANKS_PER_HOST: u32 = 8;
/// The time of one hop. Everything happens at a multiple of it, and is rounded up to that.
const HOP: Duration = Duration::from_micros(100);
/// Each step makes one call in each group.
const STEP: Duration = Duration::from_millis(100);
const TIME_TO_CANCEL: Duration = Duration::from_millis(5);
const TIME_TO_COPY: Duration = Duration::from_millis(20);
const TIME_TO_LOOK: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct Plan {
    pub world_size: u32,
    pub config: JobConfig,
    /// Each host has a group of its own, besides the default one.
    pub host_groups: bool,
    /// Hosts join at random moments within this time, and wait in their first call until then.
    pub joining: Duration,
    /// Keepers are charged their computing time, which makes runs differ.
    pub charged: bool,
    pub seed: u64,
}

enum Delivery {
    Wake,
    Join,
    Linked(Rank),
    Local(Box<Event>),
    Frame(Rank, Rc<[u8]>),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    pub replies: u64,
}

#[derive(Default)]
pub struct Keeper {
    /// `None` before it has joined.
    node: Option<Box<Node>>,
    lost: bool,
    dead_worker: bool,
    due: Time,
    busy_until: Time,
    /// The last step that its worker has finished, and the call that it waits in.
    step: u64,
    open: Option<Call>,
    call_id: u64,
    pub links: u32,
    pub received: Traffic,
    /// How many links the first alarm had crossed.
    pub hops: Option<u32>,
    pub told_at: Option<Time>,
    pub announced_at: Option<Time>,
    pub holder: Option<Rank>,
    pub regroup: Option<Box<Regroup>>,
}

pub struct Fleet {
    plan: Plan,
    pub now: Time,
    pub keepers: Vec<Keeper>,
    /// The first incident that a host announced.
    pub incident: Option<Incident>,
    /// No call that ends after this moment ever ends.
    broken_at: Time,
    agenda: BTreeMap<Time, Vec<(Rank, Delivery)>>,
    decoder: Decoder,
    random: fastrand::Rng,
}

fn peer(rank: Rank) -> Peer {
    Peer { rank, host: format!("node-{}", rank / RANKS_PER_HOST), report_dir: b"/reports".into() }
}

fn round_up(time: Time, unit: Duration) -> Time {
    unit * (time.as_nanos() as u64).div_ceil(unit.as_nanos() as u64) as u32
}

fn processor_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn stack_sample() -> StackSample {
    let frame = |line| Frame::new("/workspace/project/train.py", line, "train_step");
    StackSample { stack: (0..10).map(frame).collect(), ..StackSample::default() }
}

impl Fleet {
    pub fn new(plan: Plan) -> Self {
        let mut fleet = Self {
            now: Time::ZERO,
            keepers: (0..plan.world_size).map(|_| Keeper::default()).collect(),
            incident: None,
            broken_at: Time::MAX,
            agenda: BTreeMap::new(),
            decoder: Decoder::default(),
            random: fastrand::Rng::with_seed(plan.seed),
            plan,
        };
        for host in 0..fleet.hosts() {
            let at = fleet.plan.joining.mul_f64(fleet.random.f64());
            fleet.ranks_of(host).for_each(|rank| fleet.post(at, rank, Delivery::Join));
        }
        fleet
    }

    fn hosts(&self) -> u32 {
        self.plan.world_size.div_ceil(RANKS_PER_HOST)
    }

    fn ranks_of(&self, host: u32) -> std::ops::Range<Rank> {
        host * RANKS_PER_HOST..((host + 1) * RANKS_PER_HOST).min(self.plan.world_size)
    }

    pub fn survivors(&self) -> impl Iterator<Item = &Keeper> {
        self.keepers.iter().filter(|keeper| !keeper.lost)
    }

    /// Silences one host in a hundred, rank 0's among them, and returns their ranks.
    pub fn lose_hosts(&mut self) -> RankSet {
        let mut others: Vec<_> = (1..self.hosts()).collect();
        self.random.shuffle(&mut others);
        let hosts = [0].into_iter().chain(others).take((self.hosts() as usize / 100).max(1));
        let lost: RankSet = hosts.flat_map(|host| self.ranks_of(host)).collect();
        self.lose(&lost);
        lost
    }

    /// Silences one host in a hundred, of which none holds another's copies.
    pub fn lose_hosts_but_not_their_holders(&mut self) -> RankSet {
        let (mut lost, mut holders) = (RankSet::default(), RankSet::default());
        while lost.len() < u64::from((self.hosts() / 100).max(1) * RANKS_PER_HOST) {
            let host = if lost.is_empty() { 0 } else { self.random.u32(..self.hosts()) };
            let ranks: RankSet = self.ranks_of(host).collect();
            let theirs = self.holders_of(&ranks);
            if !ranks.overlaps(&holders) && !theirs.overlaps(&lost) {
                lost |= &ranks;
                holders |= &theirs;
            }
        }
        self.lose(&lost);
        lost
    }

    pub fn holders_of(&self, ranks: &RankSet) -> RankSet {
        ranks.iter().map(|rank| self.keepers[rank as usize].holder.unwrap()).collect()
    }

    pub fn lose(&mut self, ranks: &RankSet) {
        ranks.iter().for_each(|rank| self.keepers[rank as usize].lost = true);
        self.broken_at = self.now;
    }

    /// Every worker makes a commit that needs no comparing of calls.
    pub fn commit(&mut self) -> CommitId {
        let commit_id = CommitId { count: 1, ..CommitId::default() };
        let commit = Commit {
            commit_id,
            call_id: 0,
            origin: 0,
            last: false,
            written: true,
            took: Duration::ZERO,
            waits: false,
            gpu_slot: None,
            lag: Default::default(),
        };
        for rank in 0..self.plan.world_size {
            let made = Event::Worker(FromWorker::Commit(commit));
            for event in [Event::SlotsReady(4), made, Event::Sealed] {
                self.post(self.now + HOP, rank, Delivery::Local(Box::new(event)));
            }
        }
        commit_id
    }

    pub fn end_workers(&mut self) {
        for rank in 0..self.plan.world_size {
            let end = Event::Reaped { exit: Exit::Status(1), out_of_memory: false };
            self.post(self.now + HOP, rank, Delivery::Local(Box::new(end)));
            self.keepers[rank as usize].dead_worker = true;
        }
    }

    /// Kills a worker on a host that is not lost, and returns its rank.
    pub fn kill_a_worker(&mut self) -> Rank {
        let mut ranks = std::iter::repeat_with(|| self.random.u32(..self.plan.world_size));
        let rank = ranks.find(|rank| !self.keepers[*rank as usize].lost).unwrap();
        let death = Event::Reaped { exit: Exit::Signal(9), out_of_memory: false };
        self.post(self.now + HOP, rank, Delivery::Local(Box::new(death)));
        self.keepers[rank as usize].dead_worker = true;
        self.broken_at = self.now;
        rank
    }

    /// Runs until each surviving host has announced a verdict, and returns when the last one did.
    pub fn run_to_verdict(&mut self) -> Time {
        let deadline = self.now + Duration::from_secs(20);
        loop {
            self.run_for(Duration::from_millis(5));
            let speakers = self.keepers.iter().step_by(RANKS_PER_HOST as usize);
            let times = speakers.filter(|keeper| !keeper.lost).map(|keeper| keeper.announced_at);
            if let Some(times) = times.collect::<Option<Vec<_>>>() {
                return times.into_iter().max().unwrap();
            }
            assert!(self.now < deadline, "some host has no verdict");
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(entry) = self.agenda.first_entry().filter(|entry| *entry.key() <= end) {
            let (now, mut deliveries) = entry.remove_entry();
            self.now = now;
            deliveries.sort_by_key(|(rank, _)| *rank);
            let mut deliveries = deliveries.into_iter().peekable();
            while let Some(&(rank, _)) = deliveries.peek() {
                let own = std::iter::from_fn(|| deliveries.next_if(|delivery| delivery.0 == rank));
                self.turn(rank, own.map(|(_, delivery)| delivery).collect());
            }
        }
        self.now = end;
    }

    /// The most that one keeper has received since the last call, of each measure.
    pub fn take_peak_traffic(&mut self) -> Traffic {
        let each = self.keepers.iter_mut().map(|keeper| std::mem::take(&mut keeper.received));
        each.fold(Traffic::default(), |a, b| Traffic {
            messages: a.messages.max(b.messages),
            bytes: a.bytes.max(b.bytes),
            replies: a.replies.max(b.replies),
        })
    }

    /// Frees every node, and returns the most bytes that one of them held.
    pub fn into_peak_memory(self) -> u64 {
        let freed = |keeper: Keeper| allocation_counter::measure(|| drop(keeper)).bytes_current;
        self.keepers.into_iter().map(freed).map(i64::unsigned_abs).max().unwrap()
    }

    fn post(&mut self, at: Time, rank: Rank, delivery: Delivery) {
        self.agenda.entry(round_up(at, HOP)).or_default().push((rank, delivery));
    }

    fn groups(&self, rank: Rank) -> impl Iterator<Item = Group> + use<> {
        let (host, members) = (rank / RANKS_PER_HOST, RankSet::all(self.plan.world_size));
        let all = Group { id: 1, name: String::new(), members, on_gpu: true };
        let own = self.plan.host_groups.then(|| Group {
            id: 2 + u64::from(host),
            name: "mesh_tp".into(),
            members: self.ranks_of(host).collect(),
            on_gpu: true,
        });
        own.into_iter().chain([all])
    }

    fn join(&mut self, rank: Rank) {
        let world_size = self.plan.world_size;
        let mut node = Box::new(Node::new(peer(rank), world_size, self.plan.config.clone()));
        node.advance(self.now, 0.0);
        node.handle(Event::Joined { rank, world_size });
        self.groups(rank).for_each(|group| node.handle(Event::Worker(FromWorker::Group(group))));
        self.keepers[rank as usize].node = Some(node);
        for other in neighbours(rank, world_size) {
            if self.keepers[other as usize].node.is_some() {
                self.post(self.now + HOP, other, Delivery::Linked(rank));
                self.post(self.now + HOP, rank, Delivery::Linked(other));
            }
        }
    }

    /// Shows the node what its worker has done since its last turn.
    fn catch_up(&mut self, rank: Rank, node: &mut Node, now: Time) {
        let steps = |at: Time| at.saturating_sub(self.plan.joining).div_duration_f64(STEP) as u64;
        let finished = steps(now.min(self.broken_at));
        let own_group = self.plan.host_groups.then(|| 2 + u64::from(rank / RANKS_PER_HOST));
        let keeper = &mut self.keepers[rank as usize];
        let mut call = |group, seq| {
            keeper.call_id += 1;
            let position = CallPosition { channel: Channel { group, route: Route::All }, seq };
            let (signature, digest) = (Signature::bare(Op::AllReduce), 2 * seq + 1);
            Call {
                call_id: keeper.call_id,
                position,
                signature,
                digest,
                splits: Default::default(),
                site: 0,
                limit: None,
            }
        };
        while keeper.step < finished || (keeper.open.is_none() && !keeper.dead_worker) {
            if let Some(open) = keeper.open.take() {
                node.journal.record(now, open, Progress::Done.into());
                keeper.step += 1;
            }
            if let Some(group) = own_group {
                node.journal.record(now, call(group, keeper.step + 1), Progress::Done.into());
            }
            let next = *keeper.open.insert(call(1, keeper.step + 1));
            node.journal.record(now, next, Progress::Running.into());
        }
    }

    fn turn(&mut self, rank: Rank, deliveries: Vec<Delivery>) {
        if deliveries.iter().any(|delivery| matches!(delivery, Delivery::Join)) {
            self.join(rank);
        }
        let keeper = &mut self.keepers[rank as usize];
        let idle = keeper.due > self.now
            && deliveries.iter().all(|delivery| matches!(delivery, Delivery::Wake));
        let Some(mut node) = keeper.node.take_if(|_| !keeper.lost && !idle) else { return };
        let now = self.now.max(keeper.busy_until);
        let began = self.plan.charged.then(processor_time);

        node.advance(now, now.as_secs_f64());
        self.catch_up(rank, &mut node, now);
        let mut alarmed_by = None;
        for delivery in deliveries {
            let event = self.receive(rank, delivery);
            if let Some(Event::Heard(from, Message::Alarm(_))) = &event {
                alarmed_by.get_or_insert(*from);
            }
            event.into_iter().for_each(|event| node.handle(event));
        }
        let (mut frames, mut others) = (Vec::new(), Vec::new());
        for action in node.poll() {
            match action {
                Action::Send(to, message) => frames.push((to, wire::encode(&message).unwrap())),
                action => others.push(action),
            }
        }

        let done = now + began.map(|began| processor_time() - began).unwrap_or_default();
        let hops = alarmed_by.map(|from| self.keepers[from as usize].hops.unwrap_or(0) + 1);
        // Keepers that wake together send their heartbeats together, which saves turns.
        let due = round_up(done + HOP, node.longest_sleep());
        let keeper = &mut self.keepers[rank as usize];
        keeper.hops = keeper.hops.or(keeper.dead_worker.then_some(0)).or(hops);
        (keeper.node, keeper.busy_until) = (Some(node), done);
        if keeper.due <= self.now || due < keeper.due {
            keeper.due = due;
            self.post(due, rank, Delivery::Wake);
        }
        for (to, frame) in frames {
            let frame = Rc::<[u8]>::from(frame);
            let arrivals = self.agenda.entry(round_up(done + HOP, HOP)).or_default();
            arrivals.extend(to.into_iter().map(|to| (to, Delivery::Frame(rank, frame.clone()))));
        }
        others.into_iter().for_each(|action| self.carry_out(rank, action, done));
    }

    fn receive(&mut self, rank: Rank, delivery: Delivery) -> Option<Event> {
        let keeper = &mut self.keepers[rank as usize];
        match delivery {
            Delivery::Wake | Delivery::Join => None,
            Delivery::Local(event) => Some(*event),
            Delivery::Linked(other) => {
                keeper.links += 1;
                Some(Event::Linked(peer(other)))
            }
            Delivery::Frame(from, frame) => {
                self.decoder.feed(&frame);
                let message = self.decoder.take().unwrap().unwrap();
                keeper.received.messages += 1;
                keeper.received.bytes += frame.len() as u64;
                keeper.received.replies += u64::from(matches!(message, Message::Reply { .. }));
                Some(Event::Heard(from, message))
            }
        }
    }

    fn carry_out(&mut self, rank: Rank, action: Action, now: Time) {
        let keeper = &mut self.keepers[rank as usize];
        let (pause, event) = match action {
            Action::Tell(ToWorker::Fault(_)) => {
                keeper.told_at.get_or_insert(now);
                if let (Some(call), Some(node)) = (keeper.open, &mut keeper.node) {
                    let cancelled = Status { cancelled: true, ..Progress::Running.into() };
                    node.journal.record(now, call, cancelled);
                }
                (TIME_TO_CANCEL, Event::Worker(FromWorker::Armed))
            }
            Action::Look => (TIME_TO_LOOK, Event::Sampled(stack_sample())),
            Action::Report { incident, announce: true, .. } => {
                keeper.announced_at = Some(now);
                self.incident.get_or_insert(*incident);
                return;
            }
            Action::Copy { commit_id, to, .. } => {
                keeper.holder = Some(to);
                let arrival = Delivery::Local(Box::new(Event::Holding(commit_id, rank)));
                self.post(now + TIME_TO_COPY, to, arrival);
                (TIME_TO_COPY + HOP, Event::Copied(commit_id))
            }
            Action::CheckHost { .. } => (HOP, Event::HostChecked(None)),
            Action::Regroup(regroup) => return keeper.regroup = Some(Box::new(regroup)),
            Action::Warn(text) => panic!("rank {rank} warns: {text}"),
            _ => return,
        };
        self.post(now + pause, rank, Delivery::Local(Box::new(event)));
    }
}
