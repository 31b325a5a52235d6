//! When Gloo and NCCL let a call start, finish or fail.

use std::collections::BTreeMap;

use rankwatch_core::Time;
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, Group, Op, Progress, Route, Signature, Status,
};
use rankwatch_core::types::ranks::Rank;

use crate::program::{FLOAT16, Request};
use crate::worker::Worker;

/// NCCL buffers this many elements, so that their sender does not wait.
pub const SMALL: u64 = 64;
const GLOO_THREADS: usize = 2;

/// A call as the ring shows it, and as the backend knows it.
pub struct Record {
    pub call: Call,
    pub status: Status,
    pub request: Request,
    /// Where it meets its partners, even if the hooks cannot tell.
    pub place: CallPosition,
    /// The index of the first record of its batch.
    pub batch: usize,
    /// When the kernels ahead of it on its stream are done.
    pub not_before: Time,
    pub started: bool,
    pub ends_at: Option<Time>,
    pub began_at: Option<Time>,
    pub awaited_at: Option<Time>,
}

#[derive(Default)]
pub struct Backend {
    /// The rank and record index of each call made at a place.
    meetings: BTreeMap<CallPosition, Vec<(Rank, usize)>>,
    /// When two ranks first made different calls at one place.
    pub diverged_at: Option<Time>,
}

fn bytes(signature: Signature) -> Option<u64> {
    Some(signature.count? * if signature.dtype? == FLOAT16 { 2 } else { 4 })
}

/// Whether two calls can exchange data, though it may be the wrong data.
fn fit(a: Signature, b: Signature, on_gpu: bool) -> bool {
    let shape = |side: Signature| match side.op {
        Op::Recv => (Op::Send, side.root, bytes(side)),
        Op::AllToAll => (side.op, None, None),
        _ => (side.op, side.root, bytes(side)),
    };
    shape(a) == shape(b) || !a.conflicts(b, on_gpu)
}

fn partners(me: Rank, record: &Record, group: &Group) -> Vec<Rank> {
    match record.place.channel.route {
        Route::Pair { from, to, .. } => vec![if from == me { to } else { from }],
        _ => group.members.iter().filter(|rank| *rank != me).collect(),
    }
}

/// The partners that must start the call before it can end here.
fn needed(me: Rank, record: &Record, group: &Group) -> Vec<Rank> {
    let Signature { op, root, count, .. } = record.call.signature;
    let buffered = group.on_gpu && count <= Some(SMALL);
    match (op, root) {
        (Op::Send, _) if buffered => vec![],
        (Op::Broadcast, Some(root)) if root == me && buffered => vec![],
        // NCCL's broadcast is a pipeline through all members.
        (Op::Broadcast, _) if group.on_gpu && !buffered => partners(me, record, group),
        (Op::Broadcast | Op::Scatter | Op::Gather, Some(root)) if root != me => vec![root],
        _ => partners(me, record, group),
    }
}

impl Backend {
    pub fn enter(&mut self, now: Time, workers: &[Worker], rank: Rank, index: usize) {
        let record = &workers[rank as usize].records[index];
        let meeting = self.meetings.entry(record.place).or_default();
        let mut others = meeting.iter().map(|&(rank, at)| &workers[rank as usize].records[at]);
        if others.any(|other| {
            other.call.signature.conflicts(record.call.signature, record.status.stream.is_some())
        }) {
            self.diverged_at.get_or_insert(now);
        }
        meeting.push((rank, index));
    }

    fn at<'a>(&self, workers: &'a [Worker], place: CallPosition, rank: Rank) -> Option<&'a Record> {
        let (_, index) = self.meetings.get(&place)?.iter().find(|(member, _)| *member == rank)?;
        Some(&workers[rank as usize].records[*index])
    }

    /// Moves an open call on by one step, if it can.
    pub fn advance(&mut self, now: Time, workers: &mut [Worker], me: Rank, index: usize) -> bool {
        let worker = &workers[me as usize];
        let record = &worker.records[index];
        let group = &worker.groups[&record.place.channel.group];
        let progress = match record.status.progress {
            Progress::Calling => self.accept(workers, me, record, group),
            Progress::Queued => is_next(now, worker, index).then_some(Progress::Running),
            _ if record.ends_at.is_some() => {
                let awaited = record.status.progress == Progress::Running;
                (awaited && record.ends_at <= Some(now)).then_some(Progress::Done)
            }
            _ if self.is_met(workers, me, record, group) => {
                let record = &mut workers[me as usize].records[index];
                record.ends_at = Some(now + record.request.takes);
                return true;
            }
            Progress::Running if !group.on_gpu && self.is_cut(workers, me, record, group) => {
                Some(Progress::Failed)
            }
            _ => return self.pick_source(now, workers, me, index),
        };
        progress
            .inspect(|progress| workers[me as usize].set_progress(now, index, *progress))
            .is_some()
    }

    fn accept(&self, all: &[Worker], me: Rank, record: &Record, group: &Group) -> Option<Progress> {
        let arrived = |rank: &Rank| self.at(all, record.place, *rank).is_some();
        let connected = || partners(me, record, group).iter().all(arrived);
        let (collective, first) = (record.place.channel.route == Route::All, record.place.seq == 1);
        if record.call.signature.op.forms_a_group() {
            connected().then_some(Progress::Done)
        } else if group.on_gpu {
            (!first || connected()).then_some(Progress::Queued)
        } else {
            Some(if collective { Progress::Queued } else { Progress::Posted })
        }
    }

    fn is_met(&self, workers: &[Worker], me: Rank, record: &Record, group: &Group) -> bool {
        let serves = |other: &Record| match other.status.cancelled {
            // A cancelled kernel sends garbage on.
            true => group.on_gpu,
            false => {
                other.started
                    && fit(
                        other.call.signature,
                        record.call.signature,
                        record.status.stream.is_some(),
                    )
            }
        };
        let served = |rank: &Rank| self.at(workers, record.place, *rank).is_some_and(serves);
        !matches!(record.place.channel.route, Route::AnySource { .. })
            && needed(me, record, group).iter().all(served)
    }

    fn is_cut(&self, workers: &[Worker], me: Rank, record: &Record, group: &Group) -> bool {
        let gone = |rank: &Rank| {
            let made = self.at(workers, record.place, *rank);
            workers[*rank as usize].has_closed(group.id)
                && made.is_none_or(|made| made.status.progress != Progress::Done)
        };
        match record.place.channel.route {
            Route::AnySource { .. } => partners(me, record, group).iter().all(gone),
            _ => needed(me, record, group).iter().any(gone),
        }
    }

    /// Pairs a receive from any source with a send that has no receive yet.
    fn pick_source(&mut self, now: Time, workers: &mut [Worker], me: Rank, index: usize) -> bool {
        let Channel { group, route } = workers[me as usize].records[index].place.channel;
        let Route::AnySource { to, tag } = route else { return false };
        let unmet = self.meetings.iter().find(|(place, calls)| {
            let from = calls[0].0;
            calls.len() == 1
                && place.channel == Channel { group, route: Route::Pair { from, to, tag } }
        });
        let Some((&place, _)) = unmet else { return false };
        workers[me as usize].records[index].place = place;
        self.enter(now, workers, me, index);
        true
    }
}

/// Whether a queued call's stream, or one of Gloo's threads, is free for it.
fn is_next(now: Time, worker: &Worker, index: usize) -> bool {
    let record = &worker.records[index];
    let earlier = worker.open.iter().filter(|index| **index < record.batch);
    let mut earlier = earlier.map(|index| &worker.records[*index]);
    match record.status.stream {
        Some(stream) => {
            record.not_before <= now && earlier.all(|other| other.status.stream != Some(stream))
        }
        None => {
            earlier.filter(|other| other.place.channel == record.place.channel).count()
                < GLOO_THREADS
        }
    }
}
