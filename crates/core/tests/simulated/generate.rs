//! Random programs that are correct: every rank makes its calls in one order that all share.

use std::time::Duration;

use fastrand::Rng;
use rankwatch_core::types::call::{GroupId, Op, Route};
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::backend::SMALL;
use crate::program::{Program, Request, Script, Step, ms};

const COLLECTIVES: [Op; 11] = [
    Op::AllReduce,
    Op::AllReduce,
    Op::AllReduce,
    Op::AllGather,
    Op::ReduceScatter,
    Op::AllToAll,
    Op::Broadcast,
    Op::Reduce,
    Op::Gather,
    Op::Scatter,
    Op::Barrier,
];
const FIRST_TAG: i32 = 10;
pub const LARGE: u64 = 1 << 20;

pub struct Generator {
    pub rng: Rng,
    pub program: Program,
    /// The groups that main threads use.
    pub groups: Vec<GroupId>,
    /// The Gloo group whose sends and receives cannot always be numbered.
    pub loose: Option<GroupId>,
    /// Each round of receives from any source has a tag of its own.
    last_tag: i32,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let world_size = if rng.u8(..50) == 0 { rng.u32(7..=12) } else { rng.u32(2..=5) };
        let mut program = Program {
            scripts: vec![Script::default(); world_size as usize],
            one_stream: rng.bool(),
            shutdown: ms(if rng.u8(..10) == 0 { rng.u64(..900) } else { rng.u64(..30) }),
            ..Program::default()
        };
        program.config.grace = Some(ms(300));
        let mut this = Self { rng, program, groups: Vec::new(), loose: None, last_tag: FIRST_TAG };
        this.form_groups();
        if this.one_in(5) {
            this.add_second_threads();
        }
        (0..this.rng.u8(3..14)).for_each(|_| this.add_round());
        this.finish();
        this
    }

    pub fn one_in(&mut self, times: u8) -> bool {
        self.rng.u8(..times) == 0
    }

    pub fn uses_any_source(&self) -> bool {
        self.last_tag > FIRST_TAG
    }

    /// Mostly short, and now and then long enough for a query.
    fn pause(&mut self) -> Duration {
        ms(if self.one_in(20) { self.rng.u64(150..700) } else { self.rng.u64(..15) })
    }

    pub fn members(&mut self, group: GroupId) -> Vec<Rank> {
        let mut members: Vec<_> = self.program.group(group).members.iter().collect();
        self.rng.shuffle(&mut members);
        members
    }

    fn form(&mut self, members: RankSet, on_gpu: bool) -> GroupId {
        let id = self.program.add_group(members.clone(), on_gpu);
        members.iter().for_each(|rank| self.program.script(rank).main.push(Step::Form(id)));
        id
    }

    fn form_groups(&mut self) {
        let on_gpu = self.rng.bool();
        let default = self.form(RankSet::all(self.program.world_size()), on_gpu);
        self.groups.push(default);
        for _ in 0..self.rng.u8(..4) {
            let mut members = self.members(default);
            members.truncate(self.rng.usize(2..=members.len()));
            let on_gpu = on_gpu && !self.one_in(4);
            let id = self.form(members.into_iter().collect(), on_gpu);
            self.groups.push(id);
        }
        let on_cpu = self.groups.iter().copied().rfind(|id| !self.program.group(*id).on_gpu);
        self.loose = on_cpu.filter(|_| self.one_in(3));
    }

    fn add_second_threads(&mut self) {
        let on_gpu = self.rng.bool();
        let group = self.form(RankSet::all(self.program.world_size()), on_gpu);
        for _ in 0..self.rng.u8(1..4) {
            let request = self.collective(group);
            for rank in self.members(group) {
                let steps = [Step::Python(self.pause()), Step::Start(vec![request]), Step::Wait];
                self.program.script(rank).second.extend(steps);
            }
        }
    }

    fn request(&mut self, group: GroupId, route: Route, op: Op) -> Request {
        let count = if self.rng.bool() { SMALL } else { LARGE };
        let takes = if count == LARGE { self.pause() } else { ms(1) };
        Request { takes, ..Request::new(group, route, op, count) }
    }

    pub fn collective(&mut self, group: GroupId) -> Request {
        let op = COLLECTIVES[self.rng.usize(..COLLECTIVES.len())];
        let mut request = self.request(group, Route::All, op);
        if matches!(op, Op::Broadcast | Op::Reduce | Op::Gather | Op::Scatter) {
            request.signature.root = Some(self.members(group)[0]);
        }
        request
    }

    /// A send and its receive.
    fn transfer(&mut self, group: GroupId, from: Rank, to: Rank, tag: i32) -> [Request; 2] {
        let send = self.request(group, Route::Pair { from, to, tag }, Op::Send);
        let mut receive = send;
        receive.signature.op = Op::Recv;
        [send, receive]
    }

    fn call(&mut self, rank: Rank, batch: Vec<Request>) {
        let group = batch[0].group;
        let on_gpu = self.program.group(group).on_gpu;
        let (kernel, pause) = (on_gpu && self.rng.bool(), self.pause());
        let before = if kernel { Step::Kernel(group, pause) } else { Step::Python(pause) };
        let before = self.one_in(3).then_some(before);
        let waits = self.one_in(3) == on_gpu;
        let steps = [before, Some(Step::Start(batch)), waits.then_some(Step::Wait)];
        self.program.script(rank).main.extend(steps.into_iter().flatten());
    }

    fn add_round(&mut self) {
        let group = self.groups[self.rng.usize(..self.groups.len())];
        let (members, loose) = (self.members(group), self.loose == Some(group));
        let on_gpu = self.program.group(group).on_gpu;
        let tag = match on_gpu {
            false if loose && self.one_in(3) => 1000,
            false => self.rng.i32(0..2),
            true => 0,
        };
        match self.rng.u8(..10) {
            0..3 => {
                let [send, receive] = self.transfer(group, members[0], members[1], tag);
                self.call(members[0], vec![send]);
                self.call(members[1], vec![receive]);
            }
            3 => self.add_ring(group, &members, tag),
            4..7 if loose => self.add_any_source(group, &members),
            _ => {
                let request = self.collective(group);
                members.into_iter().for_each(|rank| self.call(rank, vec![request]));
            }
        }
    }

    /// Each member sends to the next and receives from the last, in one batch.
    fn add_ring(&mut self, group: GroupId, members: &[Rank], tag: i32) {
        let size = members.len();
        let hop = |at: usize| self.transfer(group, members[at], members[(at + 1) % size], tag);
        let hops: Vec<_> = (0..size).map(hop).collect();
        for (at, rank) in members.iter().enumerate() {
            self.call(*rank, vec![hops[at][0], hops[(at + size - 1) % size][1]]);
        }
    }

    fn add_any_source(&mut self, group: GroupId, members: &[Rank]) {
        self.last_tag += 1;
        let (to, tag) = (members[0], self.last_tag);
        for &from in &members[1..self.rng.usize(2..=members.len())] {
            self.call(from, vec![Request::new(group, Route::Pair { from, to, tag }, Op::Send, 8)]);
            self.call(to, vec![Request::new(group, Route::AnySource { to, tag }, Op::Recv, 8)]);
        }
    }

    fn finish(&mut self) {
        let (destroys, catches) = (self.rng.bool(), self.one_in(4));
        for rank in 0..self.program.world_size() {
            let mine =
                self.groups.iter().filter(|id| self.program.group(**id).members.contains(rank));
            let mut steps = vec![Step::Wait];
            steps.extend(mine.filter(|_| destroys).map(|id| Step::Destroy(*id)));
            steps.push(Step::Python(self.pause()));
            let handler = catches.then(|| vec![Step::Python(self.pause())]);
            let script = self.program.script(rank);
            script.main.extend(steps);
            script.handlers.extend(handler);
        }
    }
}
