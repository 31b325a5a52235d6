//! A fault from its alarm until it is closed or the job has ended.

use std::time::Duration;

use crate::Time;
use crate::detect::judge::Case;
use crate::detect::verdict;
use crate::protocol::peer_message::{Alarm, Fate, FaultDecision, Message};
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::{FaultNumber, FromWorker, Notice, ToWorker};
use crate::types::call::{Call, GroupId};
use crate::types::cause::{Cause, Claim};
use crate::types::config::Policy;
use crate::types::duration::spent;
use crate::types::incident::Incident;
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::StackSample;

use super::activity::Moment;
use super::{Action, Node};

/// How long a call that the culprit has finished gets to finish here.
const FINISHING: Duration = Duration::from_millis(40);

/// A handler may try the old group a few times, as in nested `finally` blocks. A loop does more.
const SPINS: u32 = 5;

pub(super) struct Fault {
    pub alarm: Alarm,
    pub heard_at: Time,
    /// This rank as it was when it heard.
    moment: Moment,
    calls_made: u64,
    stack_sample: Option<StackSample>,
    /// The groups that the fault has made useless.
    groups: Vec<GroupId>,
    /// How this worker failed together with the culprit, or as the culprit.
    pub own: Option<Cause>,
    /// How it failed as a result of the fault.
    pub aftermath: Option<Cause>,
    /// The worker has been told.
    pub told: bool,
    armed: bool,
    held_gpu_memory: bool,
    /// When the script first called a cancelled group again, and how often it has been seen to.
    refusals: Option<(Time, u32)>,
    spinning: bool,
    pub delivered: bool,
    pub callbacks_done: bool,
    pub reformed: bool,
    stuck: bool,
    settled: bool,
    pub fate: Fate,
    pub complete: bool,
    pub announced: bool,
    /// `None` before the first decision, and where the job was told to stop.
    pub incident: Option<Box<Incident>>,
    /// The ranks that `incident` has evidence from.
    covered: RankSet,
    /// The incident as this keeper last wrote it.
    written: Option<Box<Incident>>,
}

impl Node {
    pub(super) fn raise(&mut self, number: FaultNumber, claim: Claim, side: Option<Rank>) {
        let (job, attempt) = (self.config.job.clone(), self.config.attempt);
        let own = claim.culprits == RankSet::one(self.me.rank);
        let finished = if own { self.journal.last_finished() } else { Vec::new() };
        let time = self.unix_time;
        self.sound(None, Alarm { job, attempt, number, time, claim, finished, side });
    }

    /// Opens the fault, unless it is old news.
    pub(super) fn sound(&mut self, from: Option<Rank>, alarm: Alarm) {
        if alarm.number < self.fault_number + u32::from(self.fault.is_some()) {
            return;
        }
        self.close_fault();
        self.fault_number = alarm.number;
        self.flood(from, &Message::Alarm(alarm.clone()));
        if matches!(self.config.policy, Policy::Teardown | Policy::Kill) || self.has_restarts_left()
        {
            self.ending_since.get_or_insert(self.now);
        }
        self.fault = Some(Fault {
            alarm,
            heard_at: self.now,
            moment: self.moment(),
            calls_made: self.journal.calls_made(),
            stack_sample: None,
            groups: self.journal.group_ids(),
            own: None,
            aftermath: None,
            told: false,
            armed: false,
            held_gpu_memory: self.worker.holds_gpu_memory,
            refusals: None,
            spinning: false,
            delivered: false,
            callbacks_done: false,
            reformed: false,
            stuck: false,
            settled: false,
            fate: Fate::Open,
            complete: false,
            announced: false,
            incident: None,
            covered: RankSet::default(),
            written: None,
        });
        self.tell_worker_if_due();
        self.ask();
    }

    /// Lets the calls end that the culprit has finished, since cancelling one taints the rank for
    /// nothing, and raises `Fault` a line before the script expects it.
    pub(super) fn tell_worker_if_due(&mut self) {
        let Some(fault) = self.fault.as_ref().filter(|fault| !fault.told) else { return };
        let Alarm { number, claim, finished, .. } = &fault.alarm;
        let finishing = self.journal.unfinished().any(|open| {
            let position = open.call.position;
            let covered =
                finished.iter().any(|it| it.channel == position.channel && it.seq >= position.seq);
            covered && !open.status.cancelled
        });
        if finishing && self.since(fault.heard_at) < FINISHING {
            return;
        }
        let abandoned = fault.fate == Fate::Ending;
        let notice = Notice {
            number: *number,
            kind: claim.cause.kind().to_owned(),
            culprits: claim.culprits.clone(),
            headline: claim.headline() + &claim.cause.in_torchs_words(),
            report: fault.alarm.file_name(),
            expected: self.is_stopping() && claim.cause.follows_from_a_stop(),
            urgent: matches!(claim.cause, Cause::Stall { .. }),
            hurry: self.has_restarts_left(),
        };
        self.tell(ToWorker::Fault(notice));
        self.actions.push(Action::Look);
        if abandoned {
            self.tell(ToWorker::Abandon);
        }
        let (moment, groups) = (self.moment(), self.journal.group_ids());
        if let Some(fault) = &mut self.fault {
            (fault.told, fault.moment, fault.groups) = (true, moment, groups);
        }
    }

    fn close_fault(&mut self) {
        let Some(fault) = self.fault.take() else { return };
        let undecided = || (!fault.complete).then(|| Box::new(self.own_incident(&fault)));
        let incident = fault.incident.clone().or_else(undecided);
        if let Some(incident) = incident.filter(|_| !fault.announced && self.speaks()) {
            let name = fault.alarm.file_name();
            self.actions.push(Action::Report {
                name,
                incident,
                announce: true,
                page: self.leads(),
            });
        }
        self.fault_number += 1;
        self.journal.drop_groups(&fault.groups);
        (self.tallies, self.doubts) = Default::default();
        (self.worker.formations, self.worker.in_flight) = Default::default();
        self.judge = Default::default();
        self.worker.backend_error = None;
    }

    /// What this keeper alone knows of a fault that the next one overtakes before any decision.
    fn own_incident(&self, fault: &Fault) -> Incident {
        let mut view = JobView::default();
        self.draw_fault(fault, &mut Vec::new(), &mut view);
        let case = Case {
            now: self.now,
            config: &self.config,
            world_size: self.world_size,
            expects_others: false,
            stall_limits: Default::default(),
            question: Default::default(),
            view: &view,
            fault: None,
        };
        verdict::incident(&case, &fault.alarm)
    }

    pub(super) fn note_reaction(&mut self, message: &FromWorker) {
        let Some(fault) = &mut self.fault else { return };
        match message {
            FromWorker::Armed => {
                fault.armed = true;
                self.journal.clear_failure();
            }
            FromWorker::Delivered => fault.delivered = true,
            FromWorker::CallbacksDone => fault.callbacks_done = true,
            FromWorker::GpuStuck => {
                fault.stuck = true;
                if self.ending_since.is_none() {
                    let rank = self.me.rank;
                    let why = "is stuck in GPU work that no abort can end, so the job is ending";
                    self.actions.push(Action::Say(format!("rank {rank} {why}")));
                }
                self.ask();
            }
            _ => {
                fault.reformed = true;
                self.journal.forgive();
                self.ask();
            }
        }
    }

    pub(super) fn note_refusal(&mut self) {
        let Some(fault) = self.fault.as_mut().filter(|fault| !fault.reformed) else { return };
        let (since, count) = fault.refusals.get_or_insert((self.now, 0));
        *count += 1;
        let spins = *count >= SPINS && spent(self.config.grace, self.now.saturating_sub(*since));
        if spins && !std::mem::replace(&mut fault.spinning, true) {
            self.ask();
        }
    }

    pub(super) fn sampled(&mut self, stack_sample: StackSample) {
        if stack_sample.gpu_is_busy {
            self.worker.idle.note_work();
        }
        self.worker.stack_sample = Some(stack_sample.clone());
        self.worker.sampled_at = Some(self.now);
        if let Some(fault) = self.fault.as_mut().filter(|it| it.told && it.stack_sample.is_none()) {
            fault.stack_sample = Some(stack_sample);
            self.ask();
        }
    }

    /// Whether a call's group has been cancelled, so that its failure is no news.
    pub(super) fn is_cancelled(&self, call: &Call) -> bool {
        let channel = call.position.channel;
        let in_fault =
            self.fault.as_ref().is_some_and(|it| it.armed && it.groups.contains(&channel.group));
        in_fault || self.journal.group(channel).is_none()
    }

    pub(super) fn is_armed(&self, fault: &Fault) -> bool {
        fault.armed || self.worker.exit.is_some() || self.worker.frozen
    }

    pub(super) fn draw_fault(&self, fault: &Fault, traits: &mut Vec<Trait>, view: &mut JobView) {
        let me = RankSet::one(self.me.rank);
        let (activity, extras) =
            self.activity(&fault.moment, fault.stack_sample.as_ref(), Some(fault));
        view.activities.insert(activity, extras);
        if fault.own.is_some() || fault.alarm.claim.culprits.contains(self.me.rank) {
            view.hosts.add(self.me.host.clone(), &me);
        }
        if fault.own.is_some() {
            view.calls_made.add(fault.calls_made, &me);
        }
        view.claims.extend(fault.own.clone().map(|cause| Claim { culprits: me, cause }));
        let awaits_nvml = matches!(fault.own, Some(Cause::CudaError(_)))
            && self.worker.gpu_findings.is_none()
            && self.worker.exit.is_none();
        let holds = [
            (Trait::Armed, self.is_armed(fault)),
            (Trait::Witnessed, fault.stack_sample.is_some() && !awaits_nvml),
            (Trait::Reformed, fault.reformed),
            (Trait::Spinning, fault.spinning && !fault.reformed),
            (Trait::HeldGpuMemory, fault.held_gpu_memory),
            (Trait::Stuck, fault.stuck),
        ];
        traits.extend(holds.into_iter().filter_map(|(it, holds)| holds.then_some(it)));
    }

    pub(super) fn follow_fault_decision(&mut self, decision: FaultDecision, is_own: bool) {
        self.sound(None, decision.alarm.clone());
        let (number, speaks) = (decision.alarm.number, self.speaks());
        let Some(fault) = self.fault.as_mut().filter(|fault| fault.alarm.number == number) else {
            return;
        };
        let other_side = fault.announced && fault.alarm.side != decision.alarm.side;
        // Where a partition heals, each side keeps the verdict that it has printed.
        if !other_side {
            // The worker has been told the file's name, so that stays.
            fault.alarm.claim = decision.alarm.claim;
            fault.alarm.time = decision.alarm.time;
        }
        fault.complete |= decision.complete;
        if let Some(clean) = decision.clean
            && !std::mem::replace(&mut fault.settled, true)
        {
            self.actions.push(Action::Tell(ToWorker::Settled { number, clean }));
        }
        if let Some(newer) = decision.incident.filter(|_| !other_side) {
            // Evidence is not given up just because its keeper has left since.
            let incident = match fault.incident.take() {
                Some(older) if !fault.covered.is_subset(&decision.covered) => older,
                _ => {
                    fault.covered = decision.covered;
                    Box::new(newer)
                }
            };
            let announce = fault.complete && !std::mem::replace(&mut fault.announced, true);
            fault.incident = Some(incident.clone());
            if speaks && (announce || fault.written != fault.incident) {
                fault.written = fault.incident.clone();
                let name = fault.alarm.file_name();
                self.actions.push(Action::Report {
                    name,
                    incident,
                    announce,
                    page: announce && is_own,
                });
            }
        }
        if decision.grace_is_over {
            self.ending_since = Some(fault.heard_at);
        }
        let was = std::mem::replace(&mut fault.fate, decision.fate);
        match decision.fate {
            Fate::Ending if was != Fate::Ending => {
                self.ending_since.get_or_insert(self.now);
                self.actions.extend(fault.told.then_some(Action::Tell(ToWorker::Abandon)));
            }
            Fate::Closed => {
                self.close_fault();
                self.ending_since = None;
            }
            _ => {}
        }
    }
}
