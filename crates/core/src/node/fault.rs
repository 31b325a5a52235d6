//! A fault from its alarm until it is closed or the job has ended.

use std::time::Duration;

use crate::Time;
use crate::call::{Call, GroupId};
use crate::cause::{Cause, Claim};
use crate::duration::spent;
use crate::incident::Incident;
use crate::judge::Case;
use crate::mesh_message::{Alarm, Fate, FaultRuling, Message};
use crate::picture::{Picture, Trait};
use crate::ranks::{Rank, RankSet};
use crate::stack::Sighting;
use crate::terms::Policy;
use crate::verdict;
use crate::worker_message::{FaultNumber, FromWorker, Notice, ToWorker};

use super::scene::Moment;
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
    sighting: Option<Sighting>,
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
    /// `None` before the first ruling, and where the job was told to stop.
    pub incident: Option<Box<Incident>>,
    /// The ranks that `incident` has evidence from.
    covered: RankSet,
    /// The incident as this keeper last wrote it.
    written: Option<Box<Incident>>,
}

impl Node {
    pub(super) fn raise(&mut self, number: FaultNumber, claim: Claim, side: Option<Rank>) {
        let (job, attempt) = (self.terms.job.clone(), self.terms.attempt);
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
        if matches!(self.terms.policy, Policy::Teardown | Policy::Kill) || self.has_restarts_left()
        {
            self.ending_since.get_or_insert(self.now);
        }
        self.fault = Some(Fault {
            alarm,
            heard_at: self.now,
            moment: self.moment(),
            calls_made: self.journal.calls_made(),
            sighting: None,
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
            let spot = open.call.spot;
            let covered = finished.iter().any(|it| it.lane == spot.lane && it.seq >= spot.seq);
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
        let unruled = || (!fault.complete).then(|| Box::new(self.own_incident(&fault)));
        let incident = fault.incident.clone().or_else(unruled);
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

    /// What this keeper alone knows of a fault that the next one overtakes before any ruling.
    fn own_incident(&self, fault: &Fault) -> Incident {
        let mut picture = Picture::default();
        self.draw_fault(fault, &mut Vec::new(), &mut picture);
        let case = Case {
            now: self.now,
            terms: &self.terms,
            world_size: self.world_size,
            expects_others: false,
            stall_limits: Default::default(),
            question: Default::default(),
            picture: &picture,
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
        let spins = *count >= SPINS && spent(self.terms.grace, self.now.saturating_sub(*since));
        if spins && !std::mem::replace(&mut fault.spinning, true) {
            self.ask();
        }
    }

    pub(super) fn sighted(&mut self, sighting: Sighting) {
        if sighting.gpu_is_busy {
            self.worker.idle.note_work();
        }
        self.worker.sighting = Some(sighting.clone());
        self.worker.sighted_at = Some(self.now);
        if let Some(fault) = self.fault.as_mut().filter(|it| it.told && it.sighting.is_none()) {
            fault.sighting = Some(sighting);
            self.ask();
        }
    }

    /// Whether a call's group has been cancelled, so that its failure is no news.
    pub(super) fn is_cancelled(&self, call: &Call) -> bool {
        let lane = call.spot.lane;
        let in_fault =
            self.fault.as_ref().is_some_and(|it| it.armed && it.groups.contains(&lane.group));
        in_fault || self.journal.group(lane).is_none()
    }

    pub(super) fn is_armed(&self, fault: &Fault) -> bool {
        fault.armed || self.worker.exit.is_some() || self.worker.frozen
    }

    pub(super) fn draw_fault(&self, fault: &Fault, traits: &mut Vec<Trait>, picture: &mut Picture) {
        let me = RankSet::one(self.me.rank);
        let (scene, extras) = self.scene(&fault.moment, fault.sighting.as_ref(), Some(fault));
        picture.scenes.insert(scene, extras);
        if fault.own.is_some() || fault.alarm.claim.culprits.contains(self.me.rank) {
            picture.hosts.add(self.me.host.clone(), &me);
        }
        if fault.own.is_some() {
            picture.calls_made.add(fault.calls_made, &me);
        }
        picture.claims.extend(fault.own.clone().map(|cause| Claim { culprits: me, cause }));
        let awaits_nvml = matches!(fault.own, Some(Cause::CudaError(_)))
            && self.worker.gpu_findings.is_none()
            && self.worker.exit.is_none();
        let holds = [
            (Trait::Armed, self.is_armed(fault)),
            (Trait::Witnessed, fault.sighting.is_some() && !awaits_nvml),
            (Trait::Reformed, fault.reformed),
            (Trait::Spinning, fault.spinning && !fault.reformed),
            (Trait::HeldGpuMemory, fault.held_gpu_memory),
            (Trait::Stuck, fault.stuck),
        ];
        traits.extend(holds.into_iter().filter_map(|(it, holds)| holds.then_some(it)));
    }

    pub(super) fn follow_fault_ruling(&mut self, ruling: FaultRuling, is_own: bool) {
        self.sound(None, ruling.alarm.clone());
        let (number, speaks) = (ruling.alarm.number, self.speaks());
        let Some(fault) = self.fault.as_mut().filter(|fault| fault.alarm.number == number) else {
            return;
        };
        let other_side = fault.announced && fault.alarm.side != ruling.alarm.side;
        // Where a partition heals, each side keeps the verdict that it has printed.
        if !other_side {
            // The worker has been told the file's name, so that stays.
            fault.alarm.claim = ruling.alarm.claim;
            fault.alarm.time = ruling.alarm.time;
        }
        fault.complete |= ruling.complete;
        if let Some(clean) = ruling.clean
            && !std::mem::replace(&mut fault.settled, true)
        {
            self.actions.push(Action::Tell(ToWorker::Settled { number, clean }));
        }
        if let Some(newer) = ruling.incident.filter(|_| !other_side) {
            // Evidence is not given up just because its keeper has left since.
            let incident = match fault.incident.take() {
                Some(older) if !fault.covered.is_subset(&ruling.covered) => older,
                _ => {
                    fault.covered = ruling.covered;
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
        if ruling.grace_is_over {
            self.ending_since = Some(fault.heard_at);
        }
        let was = std::mem::replace(&mut fault.fate, ruling.fate);
        match ruling.fate {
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
