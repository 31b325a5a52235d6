//! Asking for queries, leading them and answering them.

use std::time::Duration;

use crate::Time;
use crate::detect::judge::{Case, OpenCase};
use crate::detect::query::{BUDGET, Query};
use crate::protocol::peer_message::{Decision, Message, QueryId, Question};
use crate::protocol::status;
use crate::protocol::view::{JobView, Trait};
use crate::types::duration::spent;
use crate::types::ranks::{Rank, RankSet};

use super::{Action, Node};

/// How often a node asks again while something stays wrong.
pub(super) const REPEAT: Duration = Duration::from_millis(1000);
/// How often queries may find nothing. In a large job, some rank is always beginning to wait.
const IDLE_PACE: Duration = Duration::from_millis(200);
/// So much of that pace can be saved up, so that a small job never waits for it.
const IDLE_CREDIT: Duration = Duration::from_secs(4);
/// How long after its last query a leader is expected to lead the next.
const REIGN: Duration = Duration::from_millis(1500);
/// How long a query waits for this worker's stack.
const LOOK_PATIENCE: Duration = Duration::from_millis(1200);
/// How long a query waits for this worker to cancel.
const ARM_PATIENCE: Duration = Duration::from_millis(50);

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
        self.links.lively(self.now).next().is_none_or(|lowest| self.me.rank < lowest)
    }

    /// A lower leader that makes a query by this one useless. While the mesh forms, a share of
    /// all ranks has no lower neighbour yet, and each of them would query all the others.
    fn outranks(&self, leader: Rank) -> Option<Rank> {
        let (lower, seen_at) = self.asking.last_leader?;
        let outranked = lower < leader && self.since(seen_at) < REIGN;
        (outranked && !self.never_linked().is_empty()).then_some(lower)
    }

    /// Asks for a query that sees this node as it is now.
    pub(super) fn ask(&mut self) {
        let asked_at = *self.asking.unanswered.get_or_insert(self.now);
        if self.since(asked_at) >= REPEAT {
            return self.ask_anew();
        }
        self.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_query_id());
    }

    /// The last request may have been lost with a leader, so this one must look new.
    fn ask_anew(&mut self) {
        self.asking.unanswered = Some(self.now);
        self.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_query_id().max(self.asking.wanted));
    }

    pub(super) fn note_newcomer(&mut self, rank: Rank) {
        if self.latest_query_id() > 0 {
            self.asking.newcomers.push(rank);
        }
    }

    pub(super) fn hear_ask(&mut self, from: Rank, after: u64) {
        let missed = if self.asking.newcomers.contains(&from) { self.latest_query_id() } else { 0 };
        self.pass_ask(Some(from), after.max(missed));
    }

    fn pass_ask(&mut self, from: Option<Rank>, after: u64) {
        if after >= self.asking.wanted {
            self.asking.wanted = after + 1;
            self.flood(from, &Message::Ask { after });
        }
    }

    pub(super) fn ask_if_worried(&mut self) {
        let waits = self.journal.waits(self.now);
        let stalled: Vec<_> = waits.iter().filter(|own| own.wait.stalled).collect();
        let news = stalled.iter().any(|own| !self.asking.shown.contains(&own.call.call_id));
        self.asking.shown = stalled.iter().map(|own| own.call.call_id).collect();

        let quiet = self.since(self.asking.quiet_since);
        let deadline_passed = stalled.iter().any(|own| {
            let limit = own.limit(self.config.timeout);
            // An excuse must be renewed well before the limit runs out.
            let renew = spent(limit.map(|limit| limit / 4), quiet);
            let crossed =
                |it| spent(it, own.waited) && !spent(it, own.waited.saturating_sub(quiet));
            renew || crossed(limit) || crossed(self.config.warn_after)
        });
        let missed = self.links.missed(self.now, self.config.unreachable);
        let bereaved = missed > std::mem::replace(&mut self.asking.missed, missed);
        let worried = !stalled.is_empty()
            || self.asking.unanswered.is_some()
            || self.commits.paused
            || (self.doubts.are_open() && self.fault.is_none())
            || self.journal.failed().is_some()
            || missed > 0
            || self.links.quiet(self.now).next().is_some()
            || self.worker.reaped_at.is_some()
            || self.fault.as_ref().is_some_and(|fault| !fault.complete);
        if bereaved || (self.worker.exit.is_none() && (news || deadline_passed)) {
            self.ask();
        } else if worried && quiet >= REPEAT {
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
            if let (Some(query), Some(from)) = (self.queries.get_mut(&query_id), parent) {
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
            self.asking.newcomers.clear();
        }
        self.query_ids.insert(query_id.leader, query_id.number);
        if !question.status {
            self.asking.unanswered = None;
            self.asking.quiet_since = self.now;
            self.asking.last_leader = Some((query_id.leader, self.now));
        }
        let awaited = self.links.lively(self.now).filter(|rank| Some(*rank) != parent).collect();
        let query = Query::new(self.now, parent, question, budget, awaited);
        self.flood(parent, &Message::Query { query_id, question, budget: query.onward_budget() });
        self.queries.insert(query_id, query);
        if question.look && self.fault.is_none() && self.worker.exit.is_none() {
            self.actions.push(Action::Look);
        }
    }

    /// Any node can lead this one.
    pub(super) fn query_for_status(&mut self) {
        if !self.queries.values().any(|it| it.parent.is_none() && it.question.status) {
            let query_id = QueryId { number: self.latest_query_id() + 1, leader: self.me.rank };
            let question = Question { look: true, history: None, status: true };
            self.join_query(None, query_id, question, BUDGET);
            // A request that this query has overtaken is still to be met.
            if self.asking.wanted >= query_id.number {
                self.ask();
            }
        }
    }

    pub(super) fn run_queries(&mut self) {
        // A lone node finishes each query at once, and may plan the next for right away.
        for _ in 0..4 {
            self.start_query_if_due();
            for query in self.queries.values_mut() {
                self.links.quiet(self.now).for_each(|rank| query.answered_by(rank));
            }
            let done = |(_, it): &(&QueryId, &Query)| it.is_done(self.now, self.is_ready_for(it));
            let done: Vec<_> =
                self.queries.iter().filter(done).map(|(query_id, _)| *query_id).collect();
            if done.is_empty() {
                return;
            }
            done.into_iter().for_each(|query_id| self.finish_query(query_id));
        }
    }

    fn start_query_if_due(&mut self) {
        if !self.leads() || self.outranks(self.me.rank).is_some() {
            self.planned = None;
            return;
        }
        let own = self.query_ids.get(&self.me.rank).copied().unwrap_or_default();
        let affordable = self.fault.is_some() || self.asking.paid_at <= self.now + IDLE_CREDIT;
        let asked = self.asking.wanted > own && affordable;
        let due = self.planned.is_some_and(|(at, _)| at <= self.now);
        if (asked || due) && self.queries.values().all(|query| query.parent.is_some()) {
            let question = self.planned.take().map(|(_, question)| question).unwrap_or_default();
            let number = (self.latest_query_id() + 1).max(self.asking.wanted);
            self.join_query(None, QueryId { number, leader: self.me.rank }, question, BUDGET);
        }
    }

    fn is_ready_for(&self, query: &Query) -> bool {
        let waited = self.since(query.started);
        match &self.fault {
            Some(fault) => self.is_armed(fault) || waited >= ARM_PATIENCE,
            None if query.question.look && self.worker.exit.is_none() => {
                self.worker.sampled_at >= Some(query.started) || waited >= LOOK_PATIENCE
            }
            None => true,
        }
    }

    fn finish_query(&mut self, query_id: QueryId) {
        let Some(query) = self.queries.remove(&query_id) else { return };
        let mut view = self.draw(&query);
        view.merge(query.view);
        match query.parent {
            Some(parent) => self.send(parent, Message::Reply { query_id, view: Box::new(view) }),
            None if query.question.status => {
                let fault = self.fault.as_ref().map(|fault| fault.alarm.claim.headline());
                let status = status::of(&view, &self.config, self.world_size, fault);
                self.actions.push(Action::Status(status));
            }
            // A mesh that is still forming can have two leaders, and the lower one rules.
            None if view.covered.first() < Some(self.me.rank) => {}
            None => {
                view.admit_latecomers();
                self.rule(query_id, query.question, &view);
            }
        }
    }

    fn draw(&self, query: &Query) -> JobView {
        let me = RankSet::one(self.me.rank);
        let mut view = JobView {
            covered: me.clone(),
            backend_error: self.worker.backend_error.clone(),
            commits: self.draw_commits(),
            timed_out: self.worker.own_timeouts.draw(self.me.rank),
            ..JobView::default()
        };
        if let Some(percent) = self.wait_ratio.percent().filter(|_| query.question.status) {
            view.wait_ratios.add(percent, &me);
        }
        self.links.draw(self.now, self.config.unreachable, &mut view);
        self.journal.draw(self.now, &me, self.config.timeout, &mut view);
        let observed_fault = self.fault.is_some() && !self.config.policy.raises();
        if self.worker.exit.is_some() || observed_fault {
            view.waits.clear();
        } else if self.worker.exiting {
            // Python's exit does not wait for Gloo, or for a daemon thread that does.
            let on_gpu = |channel| self.journal.group(channel).is_some_and(|group| group.on_gpu);
            view.waits.retain(|wait, _| on_gpu(wait.position.channel));
        }
        self.draw_checks(query.question.history, &mut view);
        let fresh = self
            .worker
            .stack_sample
            .as_ref()
            .filter(|_| self.worker.sampled_at >= Some(query.started));
        if self.fault.is_some() || query.question.look {
            self.draw_latecomers(&mut view);
        }
        let mut traits = self.worker_traits();
        if let Some(fault) = &self.fault {
            self.draw_fault(fault, &mut traits, &mut view);
        } else if query.question.look {
            let moment = self.moment();
            let (activity, extras) = self.activity(&moment, fresh, None);
            view.activities.insert(activity, extras);
            traits.extend(fresh.filter(|it| it.alone).map(|_| Trait::Alone));
            traits.extend(self.foreign_library(&moment, fresh).map(|_| Trait::Foreign));
        }
        if self.fault.is_none() {
            view.idleness = self.draw_idleness(fresh, &mut traits);
        }
        traits.into_iter().for_each(|found| view.traits.add(found, &me));
        view
    }

    fn rule(&mut self, query_id: QueryId, question: Question, view: &JobView) {
        let case = Case {
            now: self.now,
            config: &self.config,
            world_size: self.world_size,
            expects_others: self.expects_others(),
            stall_limits: self.stall_limits(),
            question,
            view,
            fault: self.fault.as_ref().map(|fault| OpenCase {
                alarm: &fault.alarm,
                age: self.now.saturating_sub(fault.heard_at),
                announced: fault.announced,
                fate: fault.fate,
            }),
        };
        let conclusion = self.judge.decide(&case);
        self.planned = conclusion.again.map(|(pause, question)| (self.now + pause, question));
        let mut decision = conclusion.decision;
        decision.commits = self.commit_decision(view, conclusion.agreed);
        let restarts = decision.over && self.rule_on_sequel(view, &mut decision);
        if decision != Decision::default() {
            self.follow(None, Box::new(Decision { query_id, ..decision }));
        } else if self.planned.is_none() {
            self.asking.paid_at = self.asking.paid_at.max(self.now) + IDLE_PACE;
        }
        if restarts {
            self.restart();
        }
        if let Some(claim) = conclusion.claim {
            let side = (!view.cut_off().is_empty()).then_some(self.me.rank);
            self.raise(self.fault_number, claim, side);
        }
    }
}
