//! Collects the ranks' waits along the tree of commits, and profiles those that rank 0 names.
//!
//! A query would do too, but no verdict is ever to wait for this.

use std::time::Duration;

use crate::Time;
use crate::detect::profile::Profiler;
use crate::detect::stragglers::WINDOW;
use crate::protocol::peer_message::Message;
use crate::protocol::waits::{Pair, WaitsReply};
use crate::protocol::worker_message::ToWorker;
use crate::types::call::Progress;
use crate::types::commit;
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::Frame;
use crate::types::timers;

use super::history::Milestone;
use super::{Action, Node};

#[derive(Default)]
pub(super) struct Gathering {
    asked_at: Time,
    reply: WaitsReply,
    /// The children that have yet to add to it.
    awaited: RankSet,
    profiler: Option<Profiler>,
    throttling: Option<Vec<String>>,
}

impl Node {
    fn looks_for_stragglers(&self) -> bool {
        self.config.warn_after.is_some()
            && self.world_size > 1
            && self.attempt.fault.is_none()
            && !self.attempt.worker.exiting
    }

    /// A job that stands still is not profiled for ever.
    fn is_profiled(&self) -> bool {
        let limit = self.shortest_window().max(self.journal.steps.pace() * WINDOW as u32) * 3;
        self.attempt.waits.profiler.is_some() && self.since(self.attempt.waits.asked_at) < limit
    }

    fn shortest_window(&self) -> Duration {
        timers::MIN_WAITS_INTERVAL.max(timers::WAITS_INTERVAL_PER_RANK * self.world_size)
    }

    pub(super) fn look_for_stragglers(&mut self) {
        if !self.looks_for_stragglers() {
            return;
        }
        let running = self.journal.unfinished().filter_map(|open| {
            let runs = open.status.progress == Progress::Running && !open.status.cancelled;
            Some((open.call.call_id, open.status.stream.filter(|_| runs)?))
        });
        let running: Vec<_> = running.collect();
        self.journal.steps.sample(self.now, running.into_iter());

        let (is_profiled, pace) = (self.is_profiled(), self.journal.steps.pace());
        if let Some(profiler) = &mut self.attempt.waits.profiler
            && is_profiled
            && profiler.asks(self.now, pace)
        {
            self.tell(ToWorker::Profile);
        }
        let Gathering { asked_at, reply, awaited, .. } = &self.attempt.waits;
        let pause = if awaited.is_empty() { Duration::ZERO } else { timers::QUERY_TIMEOUT };
        if self.rank == 0
            && self.journal.steps.count() >= WINDOW
            && self.since(*asked_at) >= self.shortest_window().max(pause)
        {
            self.hear_waits_request(reply.number + 1);
        }
    }

    /// How long the keeper may sleep before the next sample.
    pub(super) fn next_sample_in(&self) -> Duration {
        if !self.looks_for_stragglers() {
            return Duration::MAX;
        }
        let profiler = self.attempt.waits.profiler.as_ref().filter(|_| self.is_profiled());
        let stack = profiler.map(|profiler| profiler.due().saturating_sub(self.now));
        let soonest = stack.into_iter().chain(self.journal.steps.sample_interval()).min();
        soonest.unwrap_or(Duration::MAX).max(timers::URGENT_TICK)
    }

    pub(super) fn hear_waits_request(&mut self, number: u64) {
        let children: RankSet = commit::children(self.rank, self.world_size).collect();
        children.iter().for_each(|child| self.send(child, Message::WaitsWanted(number)));
        let gathering = &mut self.attempt.waits;
        let profile = gathering.profiler.as_ref().map(|profiler| {
            profiler.profile(self.rank, self.identity.host.clone(), gathering.throttling.clone())
        });
        gathering.reply = WaitsReply {
            number,
            waits: self.journal.steps.take(self.rank).into_iter().collect(),
            profiles: profile.into_iter().collect(),
        };
        (gathering.asked_at, gathering.awaited) = (self.now, children);
        self.reply_with_waits_if_due();
    }

    pub(super) fn hear_waits(&mut self, from: Rank, mut theirs: WaitsReply) {
        let Gathering { reply, awaited, .. } = &mut self.attempt.waits;
        if theirs.number == reply.number && awaited.contains(from) {
            *awaited = &*awaited - &RankSet::one(from);
            reply.waits.append(&mut theirs.waits);
            reply.profiles.append(&mut theirs.profiles);
            self.reply_with_waits_if_due();
        }
    }

    fn reply_with_waits_if_due(&mut self) {
        let gathering = &mut self.attempt.waits;
        if !gathering.awaited.is_empty() {
            return;
        }
        let emptied = WaitsReply { number: gathering.reply.number, ..WaitsReply::default() };
        let reply = std::mem::replace(&mut gathering.reply, emptied);
        if let Some(parent) = commit::parent(self.rank) {
            return self.send(parent, Message::Waits(reply));
        }
        let before = self.stragglers.profiled();
        if let Some(straggler) = self.stragglers.judge(&reply) {
            self.actions.push(Action::Say(format!("straggler: {}", straggler.summary)));
            self.record(Milestone::Straggler(straggler));
        }
        if self.stragglers.profiled() != before {
            self.profile(self.stragglers.profiled());
        }
    }

    pub(super) fn profile(&mut self, pair: Option<Pair>) {
        for child in commit::children(self.rank, self.world_size) {
            self.send(child, Message::Profile(pair));
        }
        let own = pair.filter(|pair| [pair.suspect, pair.usual].contains(&self.rank));
        let is_suspect = own.is_some_and(|pair| pair.suspect == self.rank);
        self.attempt.waits.profiler = own.map(|_| Profiler::default());
        self.attempt.waits.throttling = (!is_suspect).then(Vec::new);
        self.actions.extend(is_suspect.then_some(Action::CheckThrottling));
    }

    pub(super) fn note_throttling(&mut self, clauses: Vec<String>) {
        self.attempt.waits.throttling.get_or_insert(clauses);
    }

    pub(super) fn note_profile_sample(&mut self, stack: &[Frame]) {
        let worker = &self.attempt.worker;
        let site = self.journal.steps.site().and_then(|site| worker.sites.get(&site));
        let phase = worker.phases.last().map(|phase| phase.name.as_str());
        if let Some(profiler) = &mut self.attempt.waits.profiler {
            profiler.add(stack, site.map(Vec::as_slice).unwrap_or_default(), phase);
        }
    }
}
