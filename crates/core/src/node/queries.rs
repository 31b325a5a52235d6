//! Asking for queries, leading them and answering them.

use std::time::Duration;

use crate::Time;
use crate::detect::case::{Case, OpenCase};
use crate::detect::query::Query;
use crate::protocol::peer_message::{Decision, Message, QueryId, Question};
use crate::protocol::view::{JobView, Trait};
use crate::types::duration::spent;
use crate::types::ranks::{Rank, RankSet};
use crate::types::timers;

use super::{Action, Node};

#[derive(Default)]
pub(super) struct Asking {
    /// The first query that would satisfy every request that has passed through here.
    wanted: u64,
    /// When this node last asked, or was last queried.
    quiet_since: Time,
    /// When this node made a request after which no query has come by.
    unanswered: Option<Time>,
    /// Neighbours that have linked up since the last query, and so do not know its number.
    newcomers: Vec<Rank>,
    /// The oldest stalled call that a query has shown, or that this node has asked about.
    shown: Vec<u64>,
    /// How many neighbours were missed at the last look.
    missed: usize,
    last_leader: Option<(Rank, Time)>,
    /// When the queries that found nothing would have been through, at their pace.
    paid_at: Time,
}

impl Node {
    fn latest_query_id(&self) -> u64 {
        self.query_ids.values().copied().max().unwrap_or_default()
    }

    pub(super) fn leads(&self) -> bool {
        self.links.lively(self.now).next().is_none_or(|lowest| self.rank < lowest)
    }

    /// A lower leader that makes a query by this one useless. While links form, a share of
    /// all ranks has no lower neighbour yet, and each of them would query all the others.
    fn outranks(&self, leader: Rank) -> Option<Rank> {
        let (lower, seen_at) = self.attempt.asking.last_leader?;
        let outranked = lower < leader && self.since(seen_at) < timers::LEADER_LEASE;
        (outranked && !self.never_linked().is_empty()).then_some(lower)
    }

    /// Asks for a query that sees this node as it is now.
    pub(super) fn ask(&mut self) {
        let asked_at = *self.attempt.asking.unanswered.get_or_insert(self.now);
        if self.since(asked_at) >= timers::QUERY_RETRY {
            return self.ask_anew();
        }
        self.attempt.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_query_id());
    }

    /// The last request may have been lost with a leader, so this one must look new.
    fn ask_anew(&mut self) {
        self.attempt.asking.unanswered = Some(self.now);
        self.attempt.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_query_id().max(self.attempt.asking.wanted));
    }

    pub(super) fn note_newcomer(&mut self, rank: Rank) {
        if self.latest_query_id() > 0 {
            self.attempt.asking.newcomers.push(rank);
        }
    }

    pub(super) fn hear_ask(&mut self, from: Rank, after: u64) {
        let missed =
            if self.attempt.asking.newcomers.contains(&from) { self.latest_query_id() } else { 0 };
        self.pass_ask(Some(from), after.max(missed));
    }

    fn pass_ask(&mut self, from: Option<Rank>, after: u64) {
        if after >= self.attempt.asking.wanted {
            self.attempt.asking.wanted = after + 1;
            self.flood(from, &Message::Ask { after });
        }
    }

    pub(super) fn ask_if_worried(&mut self) {
        let waits = self.journal.waits(self.now);
        let stalled: Vec<_> = waits.iter().filter(|own| own.wait.stalled).collect();
        let news = stalled.iter().any(|own| !self.attempt.asking.shown.contains(&own.call.call_id));
        self.attempt.asking.shown = stalled.iter().map(|own| own.call.call_id).collect();

        let quiet = self.since(self.attempt.asking.quiet_since);
        let deadline_passed = stalled.iter().any(|own| {
            let limit = own.limit(self.config.timeout);
            // An excuse must be renewed well before the limit runs out.
            let renew = spent(limit.map(|limit| limit / 4), quiet);
            let crossed =
                |limit| spent(limit, own.waited) && !spent(limit, own.waited.saturating_sub(quiet));
            renew || crossed(limit) || crossed(self.config.warn_after)
        });
        let missed = self.links.missed(self.now, self.config.unreachable);
        let lost_a_neighbour = missed > std::mem::replace(&mut self.attempt.asking.missed, missed);
        let worried = !stalled.is_empty()
            || self.attempt.asking.unanswered.is_some()
            || self.commits.are_paused()
            || self.misses_offload()
            || (self.attempt.doubts.are_open() && self.attempt.fault.is_none())
            || self.journal.failed().is_some()
            || missed > 0
            || self.links.quiet(self.now).next().is_some()
            || self.attempt.worker.reaped_at.is_some()
            || self.attempt.fault.as_ref().is_some_and(|fault| !fault.is_complete());
        if lost_a_neighbour || (self.attempt.worker.exit.is_none() && (news || deadline_passed)) {
            self.ask();
        } else if worried && quiet >= timers::QUERY_RETRY {
            self.ask_anew();
        }
    }

    pub(super) fn join_query(
        &mut self,
        parent: Option<Rank>,
        query_id: QueryId,
        question: Question,
        budget: Duration,
    ) {
        if self.query_ids.get(&query_id.leader) >= Some(&query_id.number) {
            if let (Some(query), Some(from)) = (self.attempt.queries.get_mut(&query_id), parent) {
                query.answered_by(from);
            }
            return;
        }
        if let (Some(lower), Some(from), false) =
            (self.outranks(query_id.leader), parent, question.status)
        {
            let view = Box::new(JobView { covered: RankSet::one(lower), ..JobView::default() });
            return self.send(from, Message::Reply { query_id, view });
        }
        if query_id.number >= self.latest_query_id() {
            self.attempt.asking.newcomers.clear();
        }
        self.query_ids.insert(query_id.leader, query_id.number);
        if !question.status {
            self.attempt.asking.unanswered = None;
            self.attempt.asking.quiet_since = self.now;
            self.attempt.asking.last_leader = Some((query_id.leader, self.now));
        }
        let awaited = self.links.lively(self.now).filter(|rank| Some(*rank) != parent).collect();
        let query = Query::new(self.now, parent, question, budget, awaited);
        self.flood(parent, &Message::Query { query_id, question, budget: query.onward_budget() });
        self.attempt.queries.insert(query_id, query);
        if question.look && self.attempt.fault.is_none() && self.attempt.worker.exit.is_none() {
            self.actions.push(Action::Look);
        }
    }

    /// Any node can lead this one.
    pub(super) fn query_for_status(&mut self, look: bool) {
        let question = Question { look, history: None, status: true };
        if !self
            .attempt
            .queries
            .values()
            .any(|query| query.parent.is_none() && query.question == question)
        {
            let query_id = QueryId { number: self.latest_query_id() + 1, leader: self.rank };
            self.join_query(None, query_id, question, timers::QUERY_TIMEOUT);
            // A request that this query has overtaken is still to be met.
            if self.attempt.asking.wanted >= query_id.number {
                self.ask();
            }
        }
    }

    pub(super) fn run_queries(&mut self) {
        // A lone node finishes each query at once, and may plan the next for right away.
        for _ in 0..4 {
            self.start_query_if_due();
            for query in self.attempt.queries.values_mut() {
                self.links.quiet(self.now).for_each(|rank| query.answered_by(rank));
            }
            let done =
                |(_, query): &(&QueryId, &Query)| query.is_done(self.now, self.is_ready_for(query));
            let done: Vec<_> =
                self.attempt.queries.iter().filter(done).map(|(query_id, _)| *query_id).collect();
            if done.is_empty() {
                return;
            }
            done.into_iter().for_each(|query_id| self.finish_query(query_id));
        }
    }

    fn start_query_if_due(&mut self) {
        if !self.leads() || self.outranks(self.rank).is_some() {
            self.attempt.planned = None;
            return;
        }
        let own = self.query_ids.get(&self.rank).copied().unwrap_or_default();
        let affordable = self.attempt.fault.is_some()
            || self.attempt.asking.paid_at <= self.now + timers::IDLE_QUERY_BURST;
        let asked = self.attempt.asking.wanted > own && affordable;
        let due = self.attempt.planned.is_some_and(|(at, _)| at <= self.now);
        if (asked || due) && self.attempt.queries.values().all(|query| query.parent.is_some()) {
            let question =
                self.attempt.planned.take().map(|(_, question)| question).unwrap_or_default();
            let number = (self.latest_query_id() + 1).max(self.attempt.asking.wanted);
            self.join_query(
                None,
                QueryId { number, leader: self.rank },
                question,
                timers::QUERY_TIMEOUT,
            );
        }
    }

    fn is_ready_for(&self, query: &Query) -> bool {
        let waited = self.since(query.started);
        match &self.attempt.fault {
            Some(fault) => self.is_armed(fault) || waited >= timers::CANCEL_TIMEOUT,
            None if query.question.look && self.attempt.worker.exit.is_none() => {
                self.attempt.worker.sampled_at >= Some(query.started)
                    || waited >= timers::STACK_SAMPLE_TIMEOUT
            }
            None => true,
        }
    }

    fn finish_query(&mut self, query_id: QueryId) {
        let Some(query) = self.attempt.queries.remove(&query_id) else { return };
        let mut view = self.draw(&query);
        view.merge(query.view);
        match query.parent {
            Some(parent) => self.send(parent, Message::Reply { query_id, view: Box::new(view) }),
            None if query.question.status => self.answer_status(query.question, view),
            // While links are still forming there can be two leaders, and the lower one decides.
            None if view.covered.first() < Some(self.rank) => {}
            None => {
                view.admit_latecomers();
                self.decide(query_id, query.question, &view);
            }
        }
    }

    fn draw(&self, query: &Query) -> JobView {
        let me = RankSet::one(self.rank);
        let mut view = JobView {
            covered: me.clone(),
            backend_error: self.attempt.worker.backend_error.clone(),
            commits: self.commits.poll(),
            timed_out: self.attempt.worker.own_timeouts.draw(self.rank),
            standstill: self.draw_standstill(),
            ..JobView::default()
        };
        view.commits.held.extend(self.holdings());
        if query.question.status {
            self.draw_for_status(&mut view);
        } else {
            self.draw_replicas(&mut view);
        }
        self.links.draw(self.now, self.config.unreachable, &mut view);
        self.journal.draw(self.now, &me, self.config.timeout, &mut view);
        let observed_fault = self.attempt.fault.is_some() && !self.config.policy.raises();
        if self.attempt.worker.exit.is_some() || observed_fault {
            view.waits.clear();
        } else if self.attempt.worker.exiting {
            // Python's exit does not wait for Gloo, or for a daemon thread that does.
            let on_gpu = |channel| self.journal.group(channel).is_some_and(|group| group.on_gpu);
            view.waits.retain(|wait, _| on_gpu(wait.position.channel));
        }
        self.draw_checks(query.question.history, &mut view);
        let fresh = self
            .attempt
            .worker
            .stack_sample
            .as_ref()
            .filter(|_| self.attempt.worker.sampled_at >= Some(query.started));
        if self.attempt.fault.is_some() || query.question.look {
            self.attempt.worker.latecomers.draw(&mut view);
        }
        let mut traits = self.worker_traits();
        traits.extend(self.attempt.health.shown().into_iter().chain(self.attempt.grouping.shown()));
        if let Some(fault) = &self.attempt.fault {
            self.draw_fault(fault, &mut traits, &mut view);
        } else if query.question.look {
            let moment = self.moment();
            let (activity, extras) = self.activity(&moment, fresh, None);
            view.activities.insert(activity, extras);
            traits.extend(fresh.filter(|sample| sample.alone).map(|_| Trait::Alone));
            traits.extend(self.foreign_library(&moment, fresh).map(|_| Trait::Foreign));
        }
        if self.attempt.fault.is_none() {
            view.idleness = self.draw_idleness(fresh, &mut traits);
        }
        traits.into_iter().for_each(|found| view.traits.add(found, &me));
        view
    }

    fn decide(&mut self, query_id: QueryId, question: Question, view: &JobView) {
        let case = Case {
            now: self.now,
            config: &self.config,
            world_size: self.world_size,
            expects_others: self.expects_others(),
            stall_limits: self.stall_limits(),
            question,
            view,
            fault: self.attempt.fault.as_ref().map(|fault| OpenCase {
                alarm: &fault.alarm,
                age: self.now.saturating_sub(fault.heard_at),
                announced: fault.is_announced(),
                fate: fault.fate,
            }),
        };
        let mut conclusion = self.attempt.judge.decide(&case);
        self.auto_timeout.review(&case, self.commits.counted(), &mut conclusion);
        self.attempt.planned =
            conclusion.again.map(|(pause, question)| (self.now + pause, question));
        let mut decision = conclusion.decision;
        decision.commits = self.commit_decision(view, conclusion.agreed, &mut decision);
        self.decide_on_offload(view, &mut decision);
        self.save_early_for_the_lost(view);
        self.decide_on_replay(view, &mut decision);
        let restarts = decision.over && self.decide_on_restart(view, &mut decision);
        if decision != Decision::default() {
            self.follow(None, Box::new(Decision { query_id, ..decision }));
        } else if self.attempt.planned.is_none() {
            self.attempt.asking.paid_at =
                self.attempt.asking.paid_at.max(self.now) + timers::IDLE_QUERY_INTERVAL;
        }
        if restarts {
            self.restart(view);
        }
        if let Some(claim) = conclusion.claim {
            let side = (!view.cut_off().is_empty()).then_some(self.rank);
            self.raise(self.attempt.fault_number, claim, side);
        }
    }
}
