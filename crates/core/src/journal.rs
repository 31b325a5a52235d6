//! A keeper's record of its own worker's calls.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::call::{
    COMMITS, Call, FIRST_DIGEST, GpuWait, Group, GroupId, Lane, NO_DIGEST, Op, Progress, Signature,
    Spot, Status, UNNUMBERED,
};
use crate::cause::Raised;
use crate::duration::{Limit, spent};
use crate::picture::{
    GroupPicture, History, LanePicture, Picture, STALL, Stance, Wait, Waiters, least,
};
use crate::ranks::{Cohorts, RankSet};

/// How many calls are kept, to find the first one on which ranks disagree.
const HISTORY: usize = 8192;
/// How many destroyed groups are remembered, for the ranks that may still need them.
const DESTROYED: usize = 256;
const RECENT_LANES: usize = 16;
/// The wait for a commit is no call of the worker's, and sorts after all that are.
const COMMIT_TICKET: u64 = u64::MAX - 1;
/// For a job that has made no call to take a timeout from.
const COMMIT_LIMIT: Duration = Duration::from_secs(1800);

/// A call that has not ended, or that a fault or an error cut short.
#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub call: Call,
    pub status: Status,
    since: Time,
}

#[derive(Clone, Copy, Debug, Default)]
struct LaneLog {
    issued: u64,
    opaque: bool,
    /// The latest call that can no longer turn out void.
    latest: Option<(u64, u64)>,
    /// The latest call that finished, and was not cancelled.
    done: Option<(u64, u64)>,
    done_at: Option<Time>,
    first_cancelled: Option<u64>,
}

/// One of this rank's waits.
pub struct OwnWait {
    pub wait: Wait,
    pub call: Call,
    pub waited: Duration,
}

#[derive(Default)]
pub struct Journal {
    groups: BTreeMap<GroupId, Group>,
    destroyed: VecDeque<(GroupId, Option<Raised>)>,
    lanes: BTreeMap<Lane, LaneLog>,
    /// In the order of tickets.
    history: VecDeque<Call>,
    open: BTreeMap<u64, Open>,
    cancelled: BTreeMap<u64, Open>,
    /// The call whose backend error the worker is holding back.
    failed: Option<Call>,
    /// The first call that failed or was cancelled.
    spoiled: Option<u64>,
    /// The groups that a timeout of the script's has closed. Their failures spoil nothing.
    given_up: Vec<GroupId>,
    pub gpu_wait: Option<GpuWait>,
    /// When the judge last excused this rank's waits.
    pub excused_at: Time,
}

impl Journal {
    pub fn add_group(&mut self, group: Group) {
        self.destroyed.retain(|(id, _)| *id != group.id);
        self.groups.insert(group.id, group);
    }

    pub fn destroy_group(&mut self, id: GroupId, raised: Option<Raised>) {
        self.destroyed.push_back((id, raised));
        if self.destroyed.len() > DESTROYED
            && let Some((oldest, _)) = self.destroyed.pop_front()
        {
            self.groups.remove(&oldest);
            self.lanes.retain(|lane, _| lane.group != oldest);
        }
    }

    /// Notes a new call, or a new status of an open one. New calls come in the order of tickets.
    pub fn record(&mut self, now: Time, call: Call, status: Status) {
        if self.history.back().is_none_or(|last| last.ticket < call.ticket) {
            if self.history.len() == HISTORY {
                self.history.pop_front();
            }
            self.history.push_back(call);
        }
        let since = self.open.remove(&call.ticket).map_or(now, |open| match open.status.progress {
            Progress::Posted => now,
            _ => open.since,
        });
        let open = Open { call, status, since };
        let has_failed = status.progress == Progress::Failed && !self.is_given_up(&call);
        if status.cancelled || has_failed {
            self.spoiled = least(self.spoiled, Some(call.ticket));
        }
        if status.progress == Progress::Void {
            if let Some(index) = self.index_of(call.ticket) {
                self.history.remove(index);
            }
        } else if status.cancelled {
            self.cancelled.entry(call.ticket).or_insert(open);
        } else if status.progress.is_open() {
            self.open.insert(call.ticket, open);
        }
        if call.spot.seq != UNNUMBERED || status.cancelled {
            self.log(now, open);
        }
    }

    fn log(&mut self, now: Time, open: Open) {
        let Open { call, status, .. } = open;
        let (seq, log) = (call.spot.seq, self.lanes.entry(call.spot.lane).or_default());
        if status.progress == Progress::Void {
            log.issued = if log.issued == seq { seq.saturating_sub(1) } else { log.issued };
            log.latest = log.latest.filter(|latest| latest.0 < seq);
            return;
        }
        log.issued = log.issued.max(seq);
        log.opaque |= call.digest == NO_DIGEST;
        if open.is_firm(now) {
            log.latest = log.latest.max(Some((seq, call.digest)));
        }
        if status.cancelled {
            log.first_cancelled = least(log.first_cancelled, Some(seq));
        } else if status.progress == Progress::Done {
            log.done = log.done.max(Some((seq, call.digest)));
            log.done_at = Some(now);
        }
    }

    /// Stops waiting for a call whose record was overwritten.
    pub fn forget(&mut self, ticket: u64) {
        self.open.remove(&ticket);
    }

    pub fn note_failure(&mut self, call: Call) {
        self.failed = Some(call);
    }

    pub fn is_given_up(&self, call: &Call) -> bool {
        self.given_up.contains(&call.spot.lane.group)
    }

    pub fn give_up(&mut self, group: GroupId) {
        self.given_up.retain(|known| self.groups.contains_key(known));
        self.given_up.push(group);
        self.failed = self.failed.filter(|call| !self.is_given_up(call));
        let first = self.spoiled.and_then(|ticket| self.history.get(self.index_of(ticket)?));
        if first.is_some_and(|call| self.is_given_up(call)) {
            self.spoiled = None;
        }
    }

    pub fn note_commit(&mut self, count: u64, world_size: u32) {
        let (id, members) = (COMMITS.group, || RankSet::all(world_size));
        let group = || Group { id, name: String::new(), members: members(), on_gpu: false };
        self.groups.entry(id).or_insert_with(group);
        self.lanes.entry(COMMITS).or_default().issued = count;
    }

    pub fn begin_commit_wait(&mut self, now: Time, count: u64) {
        let call = Call {
            ticket: COMMIT_TICKET,
            spot: Spot { lane: COMMITS, seq: count },
            signature: Signature::bare(Op::Commit),
            digest: FIRST_DIGEST,
            splits: Default::default(),
            site: 0,
            limit: self.history.back().map_or(Some(COMMIT_LIMIT), |call| call.limit),
        };
        self.open.insert(call.ticket, Open { call, status: Progress::Calling.into(), since: now });
    }

    pub fn end_commit_wait(&mut self) {
        self.open.remove(&COMMIT_TICKET);
    }

    /// Whether a call up to this ticket has failed or was cancelled.
    pub fn is_spoiled_at(&self, ticket: u64) -> bool {
        self.spoiled.is_some_and(|first| first <= ticket)
    }

    /// The script has recovered, and what it commits from now on is its own affair.
    pub fn forgive(&mut self) {
        self.spoiled = None;
    }

    /// How far each comparable lane had come at this ticket, with the digest.
    pub fn places_at(&self, ticket: u64) -> Vec<(Spot, u64)> {
        let places = self.latest().filter_map(|(spot, digest)| {
            let mut later = self.recent().take_while(|call| call.ticket > ticket);
            if !later.any(|call| call.spot.lane == spot.lane) {
                return Some((spot, digest));
            }
            let call = self.recent().find(|it| it.ticket <= ticket && it.spot.lane == spot.lane)?;
            Some((call.spot, call.digest))
        });
        places.collect()
    }

    pub fn calls_made(&self) -> u64 {
        let made = |lane: &Lane| *lane != COMMITS && self.groups.contains_key(&lane.group);
        self.lanes.iter().filter(|(lane, _)| made(lane)).map(|(_, log)| log.issued).sum()
    }

    pub fn uses_a_gpu(&self) -> bool {
        self.groups.values().any(|group| group.on_gpu)
    }

    /// Drops what belongs to the groups of a fault that is closed.
    pub fn drop_groups(&mut self, ids: &[GroupId]) {
        self.groups.retain(|id, _| !ids.contains(id));
        self.destroyed.retain(|(id, _)| !ids.contains(id));
        self.lanes.retain(|lane, _| !ids.contains(&lane.group));
        self.cancelled.clear();
        self.failed = self.failed.filter(|call| !ids.contains(&call.spot.lane.group));
    }

    pub fn group(&self, lane: Lane) -> Option<&Group> {
        self.groups.get(&lane.group)
    }

    pub fn group_ids(&self) -> Vec<GroupId> {
        self.groups.keys().copied().collect()
    }

    pub fn describe(&self, call: &Call) -> String {
        call.spot.describe(call.signature.op, self.group(call.spot.lane))
    }

    /// Newest first.
    pub fn recent(&self) -> impl Iterator<Item = &Call> {
        self.history.iter().rev()
    }

    fn index_of(&self, ticket: u64) -> Option<usize> {
        self.history.binary_search_by_key(&ticket, |call| call.ticket).ok()
    }

    pub fn call_at(&self, spot: Spot) -> Option<&Call> {
        self.recent().find(|call| call.spot == spot)
    }

    /// The calls that are open or were cancelled, oldest first.
    pub fn unfinished(&self) -> impl Iterator<Item = &Open> {
        self.cancelled.values().chain(self.open.values())
    }

    pub fn failed(&self) -> Option<&Call> {
        self.failed.as_ref()
    }

    /// Each comparable lane's latest call that can no longer turn out void, with its digest.
    pub fn latest(&self) -> impl Iterator<Item = (Spot, u64)> {
        let comparable = self.lanes.iter().filter(|(_, log)| !log.opaque);
        comparable.filter_map(|(&lane, log)| log.latest.map(|(seq, it)| (Spot { lane, seq }, it)))
    }

    /// The last finished call of each of the lanes that were used last.
    pub fn last_finished(&self) -> Vec<Spot> {
        let done = self
            .lanes
            .iter()
            .filter_map(|(&lane, log)| Some((log.done_at, Spot { lane, seq: log.done?.0 })));
        let mut done: Vec<_> = done.collect();
        done.sort_unstable();
        done.into_iter().rev().take(RECENT_LANES).map(|(_, spot)| spot).collect()
    }

    /// The last finished call of each lane in which one has finished since then.
    pub fn finished_since(&self, then: Time) -> Vec<Spot> {
        let used = self.lanes.iter().filter(|(_, log)| log.done_at >= Some(then));
        used.filter_map(|(&lane, log)| Some(Spot { lane, seq: log.done?.0 })).collect()
    }

    pub fn has_reached(&self, spot: Spot) -> bool {
        let latest = self.lanes.get(&spot.lane).and_then(|log| log.latest);
        latest.is_some_and(|(seq, _)| seq >= spot.seq)
    }

    /// Whether a call has finished that needs every rank of the job.
    pub fn has_met_everyone(&self, world_size: u32) -> bool {
        self.recent().take(16).any(|call| {
            matches!(call.signature.op, Op::AllReduce | Op::AllGather | Op::Barrier)
                && self
                    .group(call.spot.lane)
                    .is_some_and(|it| it.members.len() == u64::from(world_size))
                && self.lanes.get(&call.spot.lane).is_some_and(|log| log.done.is_some())
        })
    }

    /// The oldest open call in each lane and direction, and the oldest that blocks a thread.
    pub fn waits(&self, now: Time) -> Vec<OwnWait> {
        let mut running_on = BTreeMap::new();
        let mut waits: BTreeMap<(Lane, bool, bool), OwnWait> = BTreeMap::new();
        for Open { call, status, since } in self.open.values().copied() {
            let stance = match status.progress {
                Progress::Posted => Stance::Posted,
                Progress::Queued => {
                    let behind = status.stream.and_then(|it| running_on.get(&it).copied());
                    Stance::Queued { behind }
                }
                _ => Stance::Running,
            };
            if let (Progress::Running, Some(stream)) = (status.progress, status.stream) {
                running_on.entry(stream).or_insert(call.spot);
            }
            let done_at = self.lanes.get(&call.spot.lane).and_then(|log| log.done_at);
            let waited = now.saturating_sub(since.max(done_at.unwrap_or_default()));
            let wait = Wait {
                spot: call.spot,
                signature: call.signature,
                stance,
                blocked: self.blocks_a_thread(status),
                stalled: waited >= STALL && stance != Stance::Posted,
            };
            let (lane, receives) = (call.spot.lane, call.signature.op == Op::Recv);
            let behind_an_unawaited_one = (waits.get(&(lane, receives, false)))
                .is_some_and(|it| !it.wait.blocked && it.wait.stance != Stance::Posted);
            let key = (lane, receives, wait.blocked && behind_an_unawaited_one);
            let oldest = waits.entry(key).or_insert(OwnWait { wait, call, waited });
            // Calls in a lane are met in order, so waiting for a later one waits for this one.
            if oldest.wait.stance == Stance::Posted && stance != Stance::Posted {
                *oldest = OwnWait { wait, call, waited };
            }
        }
        let mut waits: Vec<_> = waits.into_values().collect();
        waits.sort_by_key(|own| own.call.ticket);
        waits
    }

    fn blocks_a_thread(&self, status: Status) -> bool {
        let in_cuda = match (self.gpu_wait, status.stream) {
            (Some(GpuWait::Device), Some(_)) => true,
            (Some(GpuWait::Stream(awaited)), Some(stream)) => awaited == stream,
            _ => false,
        };
        in_cuda || status.blocked || status.progress == Progress::Calling
    }

    pub fn history_up_to(&self, now: Time, spot: Spot) -> Option<History> {
        let firm = |call: &&Call| self.open.get(&call.ticket).is_none_or(|it| it.is_firm(now));
        let in_lane = self.history.iter().filter(|call| call.spot.lane == spot.lane);
        let calls: Vec<_> = in_lane.filter(|call| call.spot.seq <= spot.seq).filter(firm).collect();
        let last = calls.last().filter(|last| last.digest != NO_DIGEST)?;
        // Calls are missing where the keeper fell a whole ring behind.
        let unbroken = calls.iter().rev().zip((1..=last.spot.seq).rev());
        let length = unbroken.take_while(|(call, seq)| call.spot.seq == *seq).count();
        let calls = &calls[calls.len() - length..];
        Some(History {
            first: calls.first()?.spot.seq,
            signatures: calls.iter().map(|call| call.signature).collect(),
            digest: (last.spot.seq == spot.seq).then_some(last.digest),
        })
    }

    /// Adds the groups, lanes and waits of rank `me`. `timeout` replaces the groups' own.
    pub fn draw(&self, now: Time, me: &RankSet, timeout: Option<Limit>, picture: &mut Picture) {
        for (&id, group) in &self.groups {
            let drawn = GroupPicture { group: group.clone(), destroyed: Cohorts::default() };
            picture.groups.insert(id, drawn);
        }
        for (id, raised) in &self.destroyed {
            if let Some(group) = picture.groups.get_mut(id) {
                group.destroyed.add(raised.clone(), me);
            }
        }
        for (&lane, log) in &self.lanes {
            let mut drawn = LanePicture {
                opaque: log.opaque,
                first_cancelled: log.first_cancelled,
                last_done: log.done.map(|done| done.0),
                idle: log.done_at.map(|at| now.saturating_sub(at)),
                ..LanePicture::default()
            };
            drawn.issued.add(log.issued, me);
            drawn.digests.extend([log.latest, log.done].into_iter().flatten());
            picture.lanes.insert(lane, drawn);
        }
        let mut sampled = Vec::new();
        for open in self.unfinished().filter(|open| open.is_firm(now)) {
            let Call { spot, digest, .. } = open.call;
            if let Some(lane) = picture.lanes.get_mut(&spot.lane)
                && !sampled.contains(&spot.lane)
            {
                sampled.push(spot.lane);
                lane.digests.insert((spot.seq, digest));
            }
        }
        for own in self.waits(now) {
            let limit = own.limit(timeout);
            let unexcused = own.waited.min(now.saturating_sub(self.excused_at));
            let waiters = Waiters {
                ranks: me.clone(),
                longest: own.waited,
                long: spent(limit, own.waited),
                overdue: spent(limit, unexcused),
            };
            picture.waits.insert(own.wait, waiters);
        }
        if let Some(Call { spot, signature, .. }) = self.failed {
            let stance = Stance::Failed;
            let wait = Wait { spot, signature, stance, blocked: true, stalled: true };
            picture.waits.insert(wait, Waiters { ranks: me.clone(), ..Waiters::default() });
        }
    }

    /// Forgets the held-back error, once the worker has raised something in its place.
    pub fn clear_failure(&mut self) {
        self.failed = None;
    }
}

impl Open {
    /// A backend checks its arguments at once, so a call that has lasted is a real one.
    fn is_firm(&self, now: Time) -> bool {
        self.status.progress != Progress::Calling || now.saturating_sub(self.since) >= STALL
    }
}

impl OwnWait {
    /// How long this wait may last, given `--timeout`.
    pub fn limit(&self, timeout: Option<Limit>) -> Limit {
        match (self.wait.stance, self.call.signature.op) {
            (Stance::Posted, _) => None,
            (_, Op::InitProcessGroup) => self.call.limit,
            _ => timeout.unwrap_or(self.call.limit),
        }
    }
}
