//! Asking for surveys, leading them and answering them.

use std::time::Duration;

use crate::Time;
use crate::duration::spent;
use crate::judge::{Case, OpenCase};
use crate::mesh_message::{Message, Question, Ruling, Wave};
use crate::picture::{Picture, Trait};
use crate::ranks::{Rank, RankSet};
use crate::status;
use crate::survey::{BUDGET, Survey};

use super::{Action, Node};

/// How often a node asks again while something stays wrong.
pub(super) const REPEAT: Duration = Duration::from_millis(1000);
/// How often surveys may find nothing. In a large job, some rank is always beginning to wait.
const IDLE_PACE: Duration = Duration::from_millis(200);
/// So much of that pace can be saved up, so that a small job never waits for it.
const IDLE_CREDIT: Duration = Duration::from_secs(4);
/// How long after its last survey a leader is expected to lead the next.
const REIGN: Duration = Duration::from_millis(1500);
/// How long a survey waits for this worker's stack.
const LOOK_PATIENCE: Duration = Duration::from_millis(1200);
/// How long a survey waits for this worker to cancel.
const ARM_PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Asking {
    /// The first survey that would satisfy every request that has passed through here.
    wanted: u64,
    /// When this node last asked, or was last surveyed.
    quiet_since: Time,
    /// When this node made a request after which no survey has come by.
    unanswered: Option<Time>,
    /// Neighbours that have linked up since the last survey, and so do not know its number.
    newcomers: Vec<Rank>,
    /// The oldest stalled call that a survey has shown, or that this node has asked about.
    shown: Vec<u64>,
    /// How many neighbours were missed at the last look.
    missed: usize,
    last_leader: Option<(Rank, Time)>,
    /// When the surveys that found nothing would have been through, at their pace.
    paid_at: Time,
}

impl Node {
    fn latest_wave(&self) -> u64 {
        self.waves.values().copied().max().unwrap_or_default()
    }

    pub(super) fn leads(&self) -> bool {
        self.links.lively(self.now).next().is_none_or(|lowest| self.me.rank < lowest)
    }

    /// A lower leader that makes a survey by this one useless. While the mesh forms, a share of
    /// all ranks has no lower neighbour yet, and each of them would survey all the others.
    fn outranks(&self, leader: Rank) -> Option<Rank> {
        let (lower, seen_at) = self.asking.last_leader?;
        let outranked = lower < leader && self.since(seen_at) < REIGN;
        (outranked && !self.never_linked().is_empty()).then_some(lower)
    }

    /// Asks for a survey that sees this node as it is now.
    pub(super) fn ask(&mut self) {
        let asked_at = *self.asking.unanswered.get_or_insert(self.now);
        if self.since(asked_at) >= REPEAT {
            return self.ask_anew();
        }
        self.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_wave());
    }

    /// The last request may have been lost with a leader, so this one must look new.
    fn ask_anew(&mut self) {
        self.asking.unanswered = Some(self.now);
        self.asking.quiet_since = self.now;
        self.pass_ask(None, self.latest_wave().max(self.asking.wanted));
    }

    pub(super) fn note_newcomer(&mut self, rank: Rank) {
        if self.latest_wave() > 0 {
            self.asking.newcomers.push(rank);
        }
    }

    pub(super) fn hear_ask(&mut self, from: Rank, after: u64) {
        let missed = if self.asking.newcomers.contains(&from) { self.latest_wave() } else { 0 };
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
        let news = stalled.iter().any(|own| !self.asking.shown.contains(&own.call.ticket));
        self.asking.shown = stalled.iter().map(|own| own.call.ticket).collect();

        let quiet = self.since(self.asking.quiet_since);
        let deadline_passed = stalled.iter().any(|own| {
            let limit = own.limit(self.terms.timeout);
            // An excuse must be renewed well before the limit runs out.
            let renew = spent(limit.map(|limit| limit / 4), quiet);
            let crossed =
                |it| spent(it, own.waited) && !spent(it, own.waited.saturating_sub(quiet));
            renew || crossed(limit) || crossed(self.terms.warn_after)
        });
        let missed = self.links.missed(self.now, self.terms.unreachable);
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

    pub(super) fn join_survey(
        &mut self,
        parent: Option<Rank>,
        wave: Wave,
        question: Question,
        budget: Duration,
    ) {
        if self.waves.get(&wave.leader) >= Some(&wave.number) {
            if let (Some(survey), Some(from)) = (self.surveys.get_mut(&wave), parent) {
                survey.answered_by(from);
            }
            return;
        }
        if let (Some(lower), Some(from), false) =
            (self.outranks(wave.leader), parent, question.status)
        {
            let picture = Box::new(Picture { covered: RankSet::one(lower), ..Picture::default() });
            return self.send(from, Message::Reply { wave, picture });
        }
        if wave.number >= self.latest_wave() {
            self.asking.newcomers.clear();
        }
        self.waves.insert(wave.leader, wave.number);
        if !question.status {
            self.asking.unanswered = None;
            self.asking.quiet_since = self.now;
            self.asking.last_leader = Some((wave.leader, self.now));
        }
        let awaited = self.links.lively(self.now).filter(|rank| Some(*rank) != parent).collect();
        let survey = Survey::new(self.now, parent, question, budget, awaited);
        self.flood(parent, &Message::Query { wave, question, budget: survey.onward_budget() });
        self.surveys.insert(wave, survey);
        if question.look && self.fault.is_none() && self.worker.exit.is_none() {
            self.actions.push(Action::Look);
        }
    }

    /// Any node can lead this one.
    pub(super) fn survey_for_status(&mut self) {
        if !self.surveys.values().any(|it| it.parent.is_none() && it.question.status) {
            let wave = Wave { number: self.latest_wave() + 1, leader: self.me.rank };
            let question = Question { look: true, history: None, status: true };
            self.join_survey(None, wave, question, BUDGET);
            // A request that this survey has overtaken is still to be met.
            if self.asking.wanted >= wave.number {
                self.ask();
            }
        }
    }

    pub(super) fn run_surveys(&mut self) {
        // A lone node finishes each survey at once, and may plan the next for right away.
        for _ in 0..4 {
            self.start_survey_if_due();
            for survey in self.surveys.values_mut() {
                self.links.quiet(self.now).for_each(|rank| survey.answered_by(rank));
            }
            let done = |(_, it): &(&Wave, &Survey)| it.is_done(self.now, self.is_ready_for(it));
            let done: Vec<_> = self.surveys.iter().filter(done).map(|(wave, _)| *wave).collect();
            if done.is_empty() {
                return;
            }
            done.into_iter().for_each(|wave| self.finish_survey(wave));
        }
    }

    fn start_survey_if_due(&mut self) {
        if !self.leads() || self.outranks(self.me.rank).is_some() {
            self.planned = None;
            return;
        }
        let own = self.waves.get(&self.me.rank).copied().unwrap_or_default();
        let affordable = self.fault.is_some() || self.asking.paid_at <= self.now + IDLE_CREDIT;
        let asked = self.asking.wanted > own && affordable;
        let due = self.planned.is_some_and(|(at, _)| at <= self.now);
        if (asked || due) && self.surveys.values().all(|survey| survey.parent.is_some()) {
            let question = self.planned.take().map(|(_, question)| question).unwrap_or_default();
            let number = (self.latest_wave() + 1).max(self.asking.wanted);
            self.join_survey(None, Wave { number, leader: self.me.rank }, question, BUDGET);
        }
    }

    fn is_ready_for(&self, survey: &Survey) -> bool {
        let waited = self.since(survey.started);
        match &self.fault {
            Some(fault) => self.is_armed(fault) || waited >= ARM_PATIENCE,
            None if survey.question.look && self.worker.exit.is_none() => {
                self.worker.sighted_at >= Some(survey.started) || waited >= LOOK_PATIENCE
            }
            None => true,
        }
    }

    fn finish_survey(&mut self, wave: Wave) {
        let Some(survey) = self.surveys.remove(&wave) else { return };
        let mut picture = self.draw(&survey);
        picture.merge(survey.picture);
        match survey.parent {
            Some(parent) => self.send(parent, Message::Reply { wave, picture: Box::new(picture) }),
            None if survey.question.status => {
                let fault = self.fault.as_ref().map(|fault| fault.alarm.claim.headline());
                let status = status::of(&picture, &self.terms, self.world_size, fault);
                self.actions.push(Action::Status(status));
            }
            // A mesh that is still forming can have two leaders, and the lower one rules.
            None if picture.covered.first() < Some(self.me.rank) => {}
            None => {
                picture.admit_latecomers();
                self.rule(wave, survey.question, &picture);
            }
        }
    }

    fn draw(&self, survey: &Survey) -> Picture {
        let me = RankSet::one(self.me.rank);
        let mut picture = Picture {
            covered: me.clone(),
            backend_error: self.worker.backend_error.clone(),
            commits: self.draw_commits(),
            timed_out: self.worker.own_timeouts.draw(self.me.rank),
            ..Picture::default()
        };
        if let Some(percent) = self.habit.percent().filter(|_| survey.question.status) {
            picture.habits.add(percent, &me);
        }
        self.links.draw(self.now, self.terms.unreachable, &mut picture);
        self.journal.draw(self.now, &me, self.terms.timeout, &mut picture);
        let observed_fault = self.fault.is_some() && !self.terms.policy.raises();
        if self.worker.exit.is_some() || observed_fault {
            picture.waits.clear();
        } else if self.worker.exiting {
            // Python's exit does not wait for Gloo, or for a daemon thread that does.
            let on_gpu = |lane| self.journal.group(lane).is_some_and(|group| group.on_gpu);
            picture.waits.retain(|wait, _| on_gpu(wait.spot.lane));
        }
        self.draw_checks(survey.question.history, &mut picture);
        let fresh = self
            .worker
            .sighting
            .as_ref()
            .filter(|_| self.worker.sighted_at >= Some(survey.started));
        if self.fault.is_some() || survey.question.look {
            self.draw_latecomers(&mut picture);
        }
        let mut traits = self.worker_traits();
        if let Some(fault) = &self.fault {
            self.draw_fault(fault, &mut traits, &mut picture);
        } else if survey.question.look {
            let moment = self.moment();
            let (scene, extras) = self.scene(&moment, fresh, None);
            picture.scenes.insert(scene, extras);
            traits.extend(fresh.filter(|it| it.alone).map(|_| Trait::Alone));
            traits.extend(self.foreign_library(&moment, fresh).map(|_| Trait::Foreign));
        }
        if self.fault.is_none() {
            picture.idleness = self.draw_idleness(fresh, &mut traits);
        }
        traits.into_iter().for_each(|found| picture.traits.add(found, &me));
        picture
    }

    fn rule(&mut self, wave: Wave, question: Question, picture: &Picture) {
        let case = Case {
            now: self.now,
            terms: &self.terms,
            world_size: self.world_size,
            expects_others: self.expects_others(),
            stall_limits: self.stall_limits(),
            question,
            picture,
            fault: self.fault.as_ref().map(|fault| OpenCase {
                alarm: &fault.alarm,
                age: self.now.saturating_sub(fault.heard_at),
                announced: fault.announced,
                fate: fault.fate,
            }),
        };
        let decision = self.judge.decide(&case);
        self.planned = decision.again.map(|(pause, question)| (self.now + pause, question));
        let mut ruling = decision.ruling;
        ruling.commits = self.decree(picture, decision.agreed);
        let restarts = ruling.over && self.rule_on_sequel(picture, &mut ruling);
        if ruling != Ruling::default() {
            self.follow(None, Box::new(Ruling { wave, ..ruling }));
        } else if self.planned.is_none() {
            self.asking.paid_at = self.asking.paid_at.max(self.now) + IDLE_PACE;
        }
        if restarts {
            self.restart();
        }
        if let Some(claim) = decision.claim {
            let side = (!picture.cut_off().is_empty()).then_some(self.me.rank);
            self.raise(self.fault_number, claim, side);
        }
    }
}
