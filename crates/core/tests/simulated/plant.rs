//! Plants one fault in one rank of a correct program.

use rankwatch_core::types::call::{GroupId, Op, Route};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::Rank;

use crate::generate::{Generator, LARGE};
use crate::program::{FLOAT16, FOREVER, INT32, Request, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Dtype,
    Size,
    Root,
    Reduction,
    Op,
    Skip,
    Extra,
    Swap,
    BothSend,
    EarlyExit,
    EarlyDestroy,
    Stuck,
    EndlessKernel,
    Death,
}

impl Flaw {
    pub const ALL: [Self; 14] = [
        Self::Dtype,
        Self::Size,
        Self::Root,
        Self::Reduction,
        Self::Op,
        Self::Skip,
        Self::Extra,
        Self::Swap,
        Self::BothSend,
        Self::EarlyExit,
        Self::EarlyDestroy,
        Self::Stuck,
        Self::EndlessKernel,
        Self::Death,
    ];
}

/// The number of a reduction.
const MAX: u8 = 4;
pub const SEGFAULT: Exit = Exit::Signal(11);

impl Generator {
    /// Returns the rank that has the flaw, or `None` if this program has no place for it.
    pub fn plant(&mut self, flaw: Flaw) -> Option<Rank> {
        let rank = self.rng.u32(..self.program.world_size());
        let mut steps = self.program.script(rank).main.clone();
        let calls = steps.iter().enumerate().filter_map(|(at, step)| match step {
            Step::Start(batch) if self.suits(flaw, &batch[0]) => Some((at, batch[0])),
            _ => None,
        });
        let calls: Vec<_> = calls.collect();
        let (at, request) = self.rng.choice(calls)?;
        let mut insert = |new: Vec<Step>| drop(steps.splice(at..at, new));
        match flaw {
            Flaw::Skip => drop(steps.remove(at)),
            Flaw::Extra => {
                let extra = if self.rng.bool() { request } else { self.collective(request.group) };
                insert(vec![Step::Start(vec![extra]), Step::Wait]);
            }
            Flaw::Swap => return self.swap(rank),
            Flaw::BothSend => return Some(self.both_send(rank, request.group)),
            Flaw::Stuck => insert(vec![Step::Python(FOREVER)]),
            Flaw::EndlessKernel => insert(vec![Step::Kernel(request.group, FOREVER)]),
            Flaw::Death => insert(vec![Step::Exit(SEGFAULT)]),
            Flaw::EarlyExit => drop(steps.splice(at.., [Step::Wait])),
            Flaw::EarlyDestroy => {
                let in_group = |step: &Step| match step {
                    Step::Start(batch) => batch[0].group == request.group,
                    Step::Destroy(group) => *group == request.group,
                    _ => false,
                };
                let rest: Vec<_> = steps.drain(at..).filter(|step| !in_group(step)).collect();
                steps.extend([Step::Wait, Step::Destroy(request.group)].into_iter().chain(rest));
            }
            _ => {
                if let Step::Start(batch) = &mut steps[at] {
                    self.alter(flaw, &mut batch[0]);
                }
            }
        }
        self.program.script(rank).main = steps;
        Some(rank)
    }

    fn suits(&self, flaw: Flaw, request: &Request) -> bool {
        let comparable = request.route == Route::All || self.loose != Some(request.group);
        match flaw {
            Flaw::Root => request.signature.root.is_some(),
            Flaw::Reduction => request.signature.reduction.is_some(),
            Flaw::Op => request.route == Route::All,
            // Ranks may pass different sizes to all_to_all.
            Flaw::Size => comparable && request.signature.op != Op::AllToAll,
            Flaw::Dtype | Flaw::Skip | Flaw::Extra => comparable,
            Flaw::EndlessKernel => self.program.group(request.group).on_gpu,
            _ => true,
        }
    }

    fn alter(&mut self, flaw: Flaw, request: &mut Request) {
        let signature = &mut request.signature;
        match flaw {
            Flaw::Dtype => signature.dtype = Some(if self.rng.bool() { INT32 } else { FLOAT16 }),
            // On Gloo a receive may be the larger.
            Flaw::Size if signature.op == Op::Send => {
                signature.count = signature.count.map(|count| count * 2)
            }
            Flaw::Size => signature.count = signature.count.map(|count| count / 2),
            Flaw::Reduction => signature.reduction = Some(MAX),
            Flaw::Root => {
                signature.root = self
                    .members(request.group)
                    .into_iter()
                    .find(|rank| Some(*rank) != signature.root);
            }
            _ => {
                let op = if signature.op == Op::AllGather { Op::AllReduce } else { Op::AllGather };
                *signature = Request::new(request.group, Route::All, op, LARGE).signature;
            }
        }
    }

    /// Adds steps to a rank's script, after its last call.
    fn append(&mut self, rank: Rank, requests: impl IntoIterator<Item = Request>, waits: bool) {
        let steps = &mut self.program.script(rank).main;
        let end = steps.iter().rposition(|step| matches!(step, Step::Wait)).unwrap_or_default();
        let call = |request| [Some(Step::Start(vec![request])), waits.then_some(Step::Wait)];
        steps.splice(end..end, requests.into_iter().flat_map(call).flatten());
    }

    /// Adds a call on each of two groups, which `rank` makes in the other order.
    fn swap(&mut self, rank: Rank) -> Option<Rank> {
        let mut groups = self.groups.clone();
        groups.retain(|id| self.program.group(*id).members.contains(rank));
        self.rng.shuffle(&mut groups);
        let mut requests = [self.collective(groups[0]), self.collective(*groups.get(1)?)];
        let waits = !self.one_in(3);
        for other in (0..self.program.world_size()).filter(|other| *other != rank) {
            let mut mine = requests.to_vec();
            mine.retain(|request| self.program.group(request.group).members.contains(other));
            self.append(other, mine, waits);
        }
        requests.reverse();
        self.append(rank, requests, waits);
        Some(rank)
    }

    fn both_send(&mut self, rank: Rank, group: GroupId) -> Rank {
        let peer =
            self.members(group).into_iter().find(|member| *member != rank).expect("two members");
        let request =
            |from, to, op| Request::new(group, Route::Pair { from, to, tag: 0 }, op, LARGE);
        for (me, other) in [(rank, peer), (peer, rank)] {
            self.append(me, [request(me, other, Op::Send), request(other, me, Op::Recv)], true);
        }
        rank
    }
}
