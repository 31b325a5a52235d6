//! A fault from its alarm until it is closed or the job has ended.

use crate::Time;
use crate::detect::case::Case;
use crate::detect::verdict;
use crate::protocol::peer_message::{Alarm, Fate, FaultDecision, Message};
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::{FaultInfo, FaultNumber, FromWorker, ToWorker};
use crate::types::call::{Call, GroupId};
use crate::types::cause::{Cause, Claim};
use crate::types::config::Policy;
use crate::types::duration::spent;
use crate::types::incident::{Incident, Outcome};
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::StackSample;
use crate::types::timers;

use super::moment::Moment;
use super::replay::Reached;
use super::{Action, Node};

/// A handler may try the old group a few times, as in nested `finally` blocks. A loop does more.
const SPINS: u32 = 5;

/// How far this keeper has come with telling its worker.
enum Telling {
    Due,
    Told,
    /// And the worker has been looked at since.
    Sampled(StackSample),
}

/// How far the job has come with its verdict.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Gathering,
    /// The evidence is in, or no longer waited for.
    Complete,
    Announced,
}

/// Whether the script goes on calling a cancelled group.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Refusals {
    None,
    Counting { since: Time, count: u32 },
    Spinning,
}

pub(super) struct Fault {
    pub alarm: Alarm,
    pub heard_at: Time,
    /// This rank as it was when it heard.
    moment: Moment,
    reached: Reached,
    /// The groups that the fault has made useless.
    groups: Vec<GroupId>,
    /// How this worker failed together with the culprit, or as the culprit.
    pub own: Option<Cause>,
    /// How it failed as a result of the fault.
    pub aftermath: Option<Cause>,
    telling: Telling,
    armed: bool,
    held_gpu_memory: bool,
    refusals: Refusals,
    pub delivered: bool,
    pub callbacks_done: bool,
    pub reformed: bool,
    stuck: bool,
    settled: bool,
    pub fate: Fate,
    verdict: Verdict,
    /// `None` before the first decision, and where the job was told to stop.
    pub incident: Option<Box<Incident>>,
    /// The ranks that `incident` has evidence from.
    covered: RankSet,
    /// The incident as this keeper last wrote it.
    written: Option<Box<Incident>>,
}

impl Fault {
    pub fn is_told(&self) -> bool {
        !matches!(self.telling, Telling::Due)
    }

    pub fn is_complete(&self) -> bool {
        self.verdict >= Verdict::Complete
    }

    pub fn is_announced(&self) -> bool {
        self.verdict == Verdict::Announced
    }

    fn stack_sample(&self) -> Option<&StackSample> {
        match &self.telling {
            Telling::Sampled(stack_sample) => Some(stack_sample),
            Telling::Due | Telling::Told => None,
        }
    }
}

impl Node {
    pub(super) fn raise(&mut self, number: FaultNumber, claim: Claim, side: Option<Rank>) {
        let (job, attempt) = (self.config.job.clone(), self.config.attempt);
        let own = claim.culprits == RankSet::one(self.rank);
        let finished = if own { self.journal.last_finished() } else { Vec::new() };
        let time = self.unix_time;
        self.open_fault(None, Alarm { job, attempt, number, time, claim, finished, side });
    }

    /// Opens the fault, unless it is old news.
    pub(super) fn open_fault(&mut self, from: Option<Rank>, alarm: Alarm) {
        if alarm.number < self.attempt.fault_number + u32::from(self.attempt.fault.is_some()) {
            return;
        }
        self.close_fault();
        self.attempt.fault_number = alarm.number;
        self.flood(from, &Message::Alarm(alarm.clone()));
        if matches!(self.config.policy, Policy::Teardown | Policy::Kill) || self.has_restarts_left()
        {
            self.attempt.ending_since.get_or_insert(self.now);
        }
        self.attempt.fault = Some(Fault {
            alarm,
            heard_at: self.now,
            moment: self.moment(),
            reached: self.reached(),
            groups: self.journal.group_ids(),
            own: None,
            aftermath: None,
            telling: Telling::Due,
            armed: false,
            held_gpu_memory: self.attempt.worker.holds_gpu_memory
                || self.is_ahead_on_gpu()
                || self.attempt.standby.holds_gpu_memory(),
            refusals: Refusals::None,
            delivered: false,
            callbacks_done: false,
            reformed: false,
            stuck: false,
            settled: false,
            fate: Fate::Open,
            verdict: Verdict::Gathering,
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
        let Some(fault) = self.attempt.fault.as_ref().filter(|fault| !fault.is_told()) else {
            return;
        };
        let Alarm { number, claim, finished, .. } = &fault.alarm;
        let finishing = self.journal.unfinished().any(|open| {
            let position = open.call.position;
            let covered = finished
                .iter()
                .any(|done| done.channel == position.channel && done.seq >= position.seq);
            covered && !open.status.cancelled
        });
        if finishing && self.since(fault.heard_at) < timers::FINISH_CALL_TIMEOUT {
            return;
        }
        let abandoned = fault.fate == Fate::Ending;
        let info = FaultInfo {
            number: *number,
            kind: claim.cause.kind().to_owned(),
            culprits: claim.culprits.clone(),
            headline: claim.headline() + &claim.cause.in_torchs_words(),
            report: fault.alarm.file_name(),
            expected: self.is_stopping() && claim.cause.follows_from_a_stop(),
            urgent: matches!(claim.cause, Cause::Stall { .. }) || self.is_stuck_at_rest(claim),
            awaits_restart: self.has_restarts_left(),
        };
        self.tell(ToWorker::Fault(info));
        self.actions.push(Action::Look);
        if abandoned {
            self.tell(ToWorker::Abandon);
        }
        let (moment, groups) = (self.moment(), self.journal.group_ids());
        if let Some(fault) = &mut self.attempt.fault {
            (fault.telling, fault.moment, fault.groups) = (Telling::Told, moment, groups);
        }
    }

    fn close_fault(&mut self) {
        let Some(fault) = self.attempt.fault.take() else { return };
        let undecided = || (!fault.is_complete()).then(|| Box::new(self.own_incident(&fault)));
        let incident = fault.incident.clone().or_else(undecided);
        if let Some(incident) = incident.filter(|_| !fault.is_announced() && self.speaks()) {
            let name = fault.alarm.file_name();
            self.actions.push(Action::Report {
                name,
                incident,
                announce: true,
                page: self.leads(),
            });
        }
        self.restarts.replays.forget_fault();
        self.attempt.fault_number += 1;
        self.journal.drop_groups(&fault.groups);
        (self.attempt.tallies, self.attempt.doubts) = Default::default();
        (self.attempt.worker.formations, self.attempt.worker.in_flight) = Default::default();
        self.attempt.judge = Default::default();
        self.attempt.steps.gradients = None;
        self.attempt.worker.backend_error = None;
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
        let (commit, outcome) = (self.commit_count(), Some(Outcome::Continuing));
        Incident { commit, outcome, ..verdict::incident(&case, &fault.alarm) }
    }

    pub(super) fn note_reaction(&mut self, message: &FromWorker) {
        let Some(fault) = &mut self.attempt.fault else { return };
        match message {
            FromWorker::Armed => {
                fault.armed = true;
                self.journal.clear_failure();
            }
            FromWorker::Delivered => fault.delivered = true,
            FromWorker::CallbacksDone => fault.callbacks_done = true,
            FromWorker::GpuStuck => {
                fault.stuck = true;
                if self.attempt.ending_since.is_none() {
                    let rank = self.rank;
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
        let Some(fault) = self.attempt.fault.as_mut().filter(|fault| !fault.reformed) else {
            return;
        };
        let (since, count) = match fault.refusals {
            Refusals::None => (self.now, 1),
            Refusals::Counting { since, count } => (since, count + 1),
            Refusals::Spinning => return,
        };
        if count >= SPINS && spent(self.config.grace, self.now.saturating_sub(since)) {
            fault.refusals = Refusals::Spinning;
            self.ask();
        } else {
            fault.refusals = Refusals::Counting { since, count };
        }
    }

    pub(super) fn sampled(&mut self, stack_sample: StackSample) {
        self.note_work_in(&stack_sample);
        self.attempt.worker.stack_sample = Some(stack_sample.clone());
        self.attempt.worker.sampled_at = Some(self.now);
        if let Some(fault) =
            self.attempt.fault.as_mut().filter(|fault| matches!(fault.telling, Telling::Told))
        {
            fault.telling = Telling::Sampled(stack_sample);
            self.ask();
        }
    }

    /// Whether a call's group has been cancelled, so that its failure is no news.
    pub(super) fn is_cancelled(&self, call: &Call) -> bool {
        let channel = call.position.channel;
        let in_fault = self
            .attempt
            .fault
            .as_ref()
            .is_some_and(|fault| fault.armed && fault.groups.contains(&channel.group));
        in_fault || self.journal.group(channel).is_none()
    }

    pub(super) fn is_armed(&self, fault: &Fault) -> bool {
        fault.armed || self.attempt.worker.exit.is_some() || self.attempt.worker.frozen
    }

    pub(super) fn draw_fault(&self, fault: &Fault, traits: &mut Vec<Trait>, view: &mut JobView) {
        let me = RankSet::one(self.rank);
        let (activity, extras) = self.activity(&fault.moment, fault.stack_sample(), Some(fault));
        view.activities.insert(activity, extras);
        if fault.own.is_some() || fault.alarm.claim.culprits.contains(self.rank) {
            view.hosts.add(self.identity.host.clone(), &me);
        }
        self.draw_replay(&fault.alarm.claim, fault.own.as_ref(), fault.reached, view);
        view.claims.extend(fault.own.clone().map(|cause| Claim { culprits: me, cause }));
        let awaits_nvml = matches!(fault.own, Some(Cause::CudaError(_)))
            && self.attempt.worker.gpu_findings.is_none()
            && self.attempt.worker.exit.is_none();
        let holds = [
            (Trait::Armed, self.is_armed(fault)),
            (Trait::Sampled, fault.stack_sample().is_some() && !awaits_nvml),
            (Trait::Reformed, fault.reformed),
            (Trait::Spinning, fault.refusals == Refusals::Spinning && !fault.reformed),
            (Trait::HeldGpuMemory, fault.held_gpu_memory),
            (Trait::Stuck, fault.stuck),
        ];
        traits.extend(holds.into_iter().filter_map(|(found, holds)| holds.then_some(found)));
    }

    pub(super) fn follow_fault_decision(&mut self, decision: FaultDecision, is_own: bool) {
        self.open_fault(None, decision.alarm.clone());
        let (number, speaks) = (decision.alarm.number, self.speaks());
        let Some(fault) = self.attempt.fault.as_mut().filter(|fault| fault.alarm.number == number)
        else {
            return;
        };
        let other_side = fault.is_announced() && fault.alarm.side != decision.alarm.side;
        // Where a partition heals, each side keeps the verdict that it has printed.
        if !other_side {
            // The worker has been told the file's name, so that stays.
            fault.alarm.claim = decision.alarm.claim;
            fault.alarm.time = decision.alarm.time;
        }
        if decision.complete {
            fault.verdict = fault.verdict.max(Verdict::Complete);
        }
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
            let announce = fault.verdict == Verdict::Complete;
            if announce {
                fault.verdict = Verdict::Announced;
            }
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
            self.attempt.ending_since = Some(fault.heard_at);
        }
        let was = std::mem::replace(&mut fault.fate, decision.fate);
        match decision.fate {
            Fate::Ending if was != Fate::Ending => {
                self.attempt.ending_since.get_or_insert(self.now);
                self.actions.extend(fault.is_told().then_some(Action::Tell(ToWorker::Abandon)));
            }
            Fate::Closed => {
                self.close_fault();
                self.attempt.ending_since = None;
            }
            _ => {}
        }
    }
}
