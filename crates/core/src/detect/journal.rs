//! A keeper's record of its own worker's calls.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::detect::steps::Steps;
use crate::protocol::view::{
    ChannelView, GroupView, History, JobView, Stance, Wait, Waiters, least,
};
use crate::types::call::{
    COMMITS, Call, CallPosition, Channel, FIRST_DIGEST, GpuWait, Group, GroupId, NO_DIGEST, Op,
    Progress, Signature, Status, UNNUMBERED,
};
use crate::types::cause::Raised;
use crate::types::duration::{Limit, spent};
use crate::types::ranks::{Cohorts, RankSet};
use crate::types::timers;

/// How many calls are kept, to find the first one on which ranks disagree.
const HISTORY: usize = 8192;
/// How many destroyed groups are remembered, for the ranks that may still need them.
const DESTROYED: usize = 256;
const RECENT_CHANNELS: usize = 16;
/// The wait for a commit is no call of the worker's, and sorts after all that are.
const COMMIT_CALL_ID: u64 = u64::MAX - 1;

/// A call that has not ended, or that a fault or an error cut short.
#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub call: Call,
    pub status: Status,
    since: Time,
}

#[derive(Clone, Copy, Debug, Default)]
struct ChannelLog {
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
    channels: BTreeMap<Channel, ChannelLog>,
    /// In the order of call ids.
    history: VecDeque<Call>,
    open: BTreeMap<u64, Open>,
    cancelled: BTreeMap<u64, Open>,
    /// The call whose backend error the worker is holding back.
    failed: Option<Call>,
    /// The first call that failed or was cancelled.
    spoiled: Option<u64>,
    /// The groups that a timeout of the script's has closed. Their failures spoil nothing.
    given_up: Vec<GroupId>,
    has_committed: bool,
    pub(crate) steps: Steps,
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
            self.channels.retain(|channel, _| channel.group != oldest);
        }
    }

    /// Notes a new call, or a new status of an open one. New calls come in the order of call ids.
    pub fn record(&mut self, now: Time, call: Call, status: Status) {
        if self.history.back().is_none_or(|last| last.call_id < call.call_id) {
            if self.history.len() == HISTORY {
                self.history.pop_front();
            }
            self.history.push_back(call);
        }
        let since =
            self.open.remove(&call.call_id).map_or(now, |open| match open.status.progress {
                Progress::Posted => now,
                _ => open.since,
            });
        let open = Open { call, status, since };
        self.steps.record(now, &call, status);
        let has_failed = status.progress == Progress::Failed && !self.is_given_up(&call);
        if status.cancelled || has_failed {
            self.spoiled = least(self.spoiled, Some(call.call_id));
        }
        if status.progress == Progress::Void {
            if let Some(index) = self.index_of(call.call_id) {
                self.history.remove(index);
            }
        } else if status.cancelled {
            self.cancelled.entry(call.call_id).or_insert(open);
        } else if status.progress.is_open() {
            self.open.insert(call.call_id, open);
        }
        if call.position.seq != UNNUMBERED || status.cancelled {
            self.log(now, open);
        }
    }

    fn log(&mut self, now: Time, open: Open) {
        let Open { call, status, .. } = open;
        let (seq, log) =
            (call.position.seq, self.channels.entry(call.position.channel).or_default());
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
    pub fn forget(&mut self, call_id: u64) {
        self.open.remove(&call_id);
    }

    pub fn note_failure(&mut self, call: Call) {
        self.failed = Some(call);
    }

    pub fn is_given_up(&self, call: &Call) -> bool {
        self.given_up.contains(&call.position.channel.group)
    }

    pub fn give_up(&mut self, group: GroupId) {
        self.given_up.retain(|known| self.groups.contains_key(known));
        self.given_up.push(group);
        self.failed = self.failed.filter(|call| !self.is_given_up(call));
        let first = self.spoiled.and_then(|call_id| self.history.get(self.index_of(call_id)?));
        if first.is_some_and(|call| self.is_given_up(call)) {
            self.spoiled = None;
        }
    }

    pub fn note_commit(&mut self, count: u64, world_size: u32) {
        let (id, members) = (COMMITS.group, || RankSet::all(world_size));
        let group = || Group { id, name: String::new(), members: members(), on_gpu: false };
        self.groups.entry(id).or_insert_with(group);
        self.channels.entry(COMMITS).or_default().issued = count;
        self.has_committed = true;
    }

    pub fn begin_commit_wait(&mut self, now: Time, count: u64) {
        let call = Call {
            call_id: COMMIT_CALL_ID,
            position: CallPosition { channel: COMMITS, seq: count },
            signature: Signature::bare(Op::Commit),
            digest: FIRST_DIGEST,
            splits: Default::default(),
            site: 0,
            limit: self
                .history
                .back()
                .map_or(Some(timers::DEFAULT_COMMIT_TIMEOUT), |call| call.limit),
        };
        self.open.insert(call.call_id, Open { call, status: Progress::Calling.into(), since: now });
    }

    pub fn end_commit_wait(&mut self) {
        self.open.remove(&COMMIT_CALL_ID);
    }

    /// Whether a call up to this call id has failed or was cancelled.
    pub fn is_spoiled_at(&self, call_id: u64) -> bool {
        self.spoiled.is_some_and(|first| first <= call_id)
    }

    /// The script has recovered, and what it commits from now on is its own affair.
    pub fn forgive(&mut self) {
        self.spoiled = None;
    }

    /// How far each comparable channel had come at this call id, with the digest.
    pub fn places_at(&self, call_id: u64) -> Vec<(CallPosition, u64)> {
        let places = self.latest().filter_map(|(position, digest)| {
            let mut later = self.recent().take_while(|call| call.call_id > call_id);
            if !later.any(|call| call.position.channel == position.channel) {
                return Some((position, digest));
            }
            let call = self.recent().find(|earlier| {
                earlier.call_id <= call_id && earlier.position.channel == position.channel
            })?;
            Some((call.position, call.digest))
        });
        places.collect()
    }

    /// Whether the worker has committed, or has made one call again and again as a loop does.
    pub fn is_under_way(&self) -> bool {
        let mut counts = BTreeMap::new();
        let is_repeated = |call: &Call| {
            let Signature { op, count, .. } = call.signature;
            let times = counts.entry((call.position.channel, call.site, op, count)).or_insert(0);
            *times += 1;
            // A script's set-up makes several of these from one line.
            *times >= if matches!(op, Op::Barrier | Op::Broadcast | Op::AllGather) { 10 } else { 3 }
        };
        self.has_committed || self.recent().any(is_repeated)
    }

    pub fn uses_a_gpu(&self) -> bool {
        self.groups.values().any(|group| group.on_gpu)
    }

    /// Drops what belongs to the groups of a fault that is closed.
    pub fn drop_groups(&mut self, ids: &[GroupId]) {
        self.groups.retain(|id, _| !ids.contains(id));
        self.destroyed.retain(|(id, _)| !ids.contains(id));
        self.channels.retain(|channel, _| !ids.contains(&channel.group));
        self.cancelled.clear();
        self.failed = self.failed.filter(|call| !ids.contains(&call.position.channel.group));
    }

    pub fn group(&self, channel: Channel) -> Option<&Group> {
        self.groups.get(&channel.group)
    }

    pub fn group_ids(&self) -> Vec<GroupId> {
        self.groups.keys().copied().collect()
    }

    pub fn describe(&self, call: &Call) -> String {
        call.position.describe(call.signature.op, self.group(call.position.channel))
    }

    /// Newest first.
    pub fn recent(&self) -> impl Iterator<Item = &Call> {
        self.history.iter().rev()
    }

    fn index_of(&self, call_id: u64) -> Option<usize> {
        self.history.binary_search_by_key(&call_id, |call| call.call_id).ok()
    }

    pub fn call_at(&self, position: CallPosition) -> Option<&Call> {
        self.recent().find(|call| call.position == position)
    }

    /// The calls that are open or were cancelled, oldest first.
    pub fn unfinished(&self) -> impl Iterator<Item = &Open> {
        self.cancelled.values().chain(self.open.values())
    }

    pub fn failed(&self) -> Option<&Call> {
        self.failed.as_ref()
    }

    /// Each comparable channel's latest call that can no longer turn out void, with its digest.
    pub fn latest(&self) -> impl Iterator<Item = (CallPosition, u64)> {
        let comparable = self.channels.iter().filter(|(_, log)| !log.opaque);
        comparable.filter_map(|(&channel, log)| {
            log.latest.map(|(seq, digest)| (CallPosition { channel, seq }, digest))
        })
    }

    /// The last finished call of each of the channels that were used last.
    pub fn last_finished(&self) -> Vec<CallPosition> {
        let done = self.channels.iter().filter_map(|(&channel, log)| {
            Some((log.done_at, CallPosition { channel, seq: log.done?.0 }))
        });
        let mut done: Vec<_> = done.collect();
        done.sort_unstable();
        done.into_iter().rev().take(RECENT_CHANNELS).map(|(_, position)| position).collect()
    }

    /// The last finished call of each channel in which one has finished since then.
    pub fn finished_since(&self, then: Time) -> Vec<CallPosition> {
        let used = self.channels.iter().filter(|(_, log)| log.done_at >= Some(then));
        used.filter_map(|(&channel, log)| Some(CallPosition { channel, seq: log.done?.0 }))
            .collect()
    }

    pub fn has_reached(&self, position: CallPosition) -> bool {
        let latest = self.channels.get(&position.channel).and_then(|log| log.latest);
        latest.is_some_and(|(seq, _)| seq >= position.seq)
    }

    /// Whether a call has finished that needs every rank of the job.
    pub fn has_met_everyone(&self, world_size: u32) -> bool {
        self.recent().take(16).any(|call| {
            matches!(call.signature.op, Op::AllReduce | Op::AllGather | Op::Barrier)
                && self
                    .group(call.position.channel)
                    .is_some_and(|group| group.members.len() == u64::from(world_size))
                && self.channels.get(&call.position.channel).is_some_and(|log| log.done.is_some())
        })
    }

    /// The oldest open call in each channel and direction, and the oldest that blocks a thread.
    pub fn waits(&self, now: Time) -> Vec<OwnWait> {
        let mut running_on = BTreeMap::new();
        let mut waits: BTreeMap<(Channel, bool, bool), OwnWait> = BTreeMap::new();
        for Open { call, status, since } in self.open.values().copied() {
            let stance = match status.progress {
                Progress::Posted => Stance::Posted,
                Progress::Queued => {
                    let behind = status.stream.and_then(|stream| running_on.get(&stream).copied());
                    Stance::Queued { behind }
                }
                _ => Stance::Running,
            };
            if let (Progress::Running, Some(stream)) = (status.progress, status.stream) {
                running_on.entry(stream).or_insert(call.position);
            }
            let done_at = self.channels.get(&call.position.channel).and_then(|log| log.done_at);
            let waited = now.saturating_sub(since.max(done_at.unwrap_or_default()));
            let wait = Wait {
                position: call.position,
                signature: call.signature,
                stance,
                blocked: self.blocks_a_thread(status),
                stalled: waited >= timers::CALL_STALLED && stance != Stance::Posted,
            };
            let (channel, receives) = (call.position.channel, call.signature.op == Op::Recv);
            let behind_an_unawaited_one = (waits.get(&(channel, receives, false)))
                .is_some_and(|own| !own.wait.blocked && own.wait.stance != Stance::Posted);
            let key = (channel, receives, wait.blocked && behind_an_unawaited_one);
            let oldest = waits.entry(key).or_insert(OwnWait { wait, call, waited });
            // Calls in a channel are met in order, so waiting for a later one waits for this one.
            if oldest.wait.stance == Stance::Posted && stance != Stance::Posted {
                *oldest = OwnWait { wait, call, waited };
            }
        }
        let mut waits: Vec<_> = waits.into_values().collect();
        waits.sort_by_key(|own| own.call.call_id);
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

    pub fn history_up_to(&self, now: Time, position: CallPosition) -> Option<History> {
        let firm = |call: &&Call| self.open.get(&call.call_id).is_none_or(|open| open.is_firm(now));
        let in_channel =
            self.history.iter().filter(|call| call.position.channel == position.channel);
        let calls: Vec<_> =
            in_channel.filter(|call| call.position.seq <= position.seq).filter(firm).collect();
        let last = calls.last().filter(|last| last.digest != NO_DIGEST)?;
        // Calls are missing where the keeper fell a whole ring behind.
        let unbroken = calls.iter().rev().zip((1..=last.position.seq).rev());
        let length = unbroken.take_while(|(call, seq)| call.position.seq == *seq).count();
        let calls = &calls[calls.len() - length..];
        Some(History {
            first: calls.first()?.position.seq,
            signatures: calls.iter().map(|call| call.signature).collect(),
            digest: (last.position.seq == position.seq).then_some(last.digest),
        })
    }

    /// Adds the groups, channels and waits of rank `me`. `timeout` replaces the groups' own.
    pub fn draw(&self, now: Time, me: &RankSet, timeout: Option<Limit>, view: &mut JobView) {
        for (&id, group) in &self.groups {
            let drawn = GroupView { group: group.clone(), destroyed: Cohorts::default() };
            view.groups.insert(id, drawn);
        }
        for (id, raised) in &self.destroyed {
            if let Some(group) = view.groups.get_mut(id) {
                group.destroyed.add(raised.clone(), me);
            }
        }
        for (&channel, log) in &self.channels {
            let mut drawn = ChannelView {
                opaque: log.opaque,
                first_cancelled: log.first_cancelled,
                last_done: log.done.map(|done| done.0),
                idle: log.done_at.map(|at| now.saturating_sub(at)),
                ..ChannelView::default()
            };
            drawn.issued.add(log.issued, me);
            drawn.digests.extend([log.latest, log.done].into_iter().flatten());
            view.channels.insert(channel, drawn);
        }
        let mut sampled = Vec::new();
        for open in self.unfinished().filter(|open| open.is_firm(now)) {
            let Call { position, digest, .. } = open.call;
            if let Some(channel) = view.channels.get_mut(&position.channel)
                && !sampled.contains(&position.channel)
            {
                sampled.push(position.channel);
                channel.digests.insert((position.seq, digest));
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
            view.waits.insert(own.wait, waiters);
        }
        if let Some(Call { position, signature, .. }) = self.failed {
            let stance = Stance::Failed;
            let wait = Wait { position, signature, stance, blocked: true, stalled: true };
            view.waits.insert(wait, Waiters { ranks: me.clone(), ..Waiters::default() });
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
        self.status.progress != Progress::Calling
            || now.saturating_sub(self.since) >= timers::CALL_STALLED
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
