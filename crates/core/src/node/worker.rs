//! What a node knows of its own worker, and the failures that it can see without a query.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::protocol::view::Trait;
use crate::protocol::worker_message::{FaultNumber, FromWorker, ToWorker};
use crate::types::call::{Channel, GroupId, Op, Progress, Route, SiteId};
use crate::types::cause::{Cause, Claim, Exit, Raised};
use crate::types::duration::{Limit, spent};
use crate::types::formations::Formations;
use crate::types::idle::IdleWatch;
use crate::types::ranks::RankSet;
use crate::types::stack::{Stack, StackSample};
use crate::types::timers;

use super::hosts::Grouping;
use super::latecomers::Latecomers;
use super::timeouts::OwnTimeouts;
use super::{Action, Node};

pub(super) struct Phase {
    id: u64,
    pub name: String,
    pub entered_at: Time,
    pub timeout: Option<Limit>,
}

#[derive(Default)]
pub(super) struct Worker {
    pub sites: BTreeMap<SiteId, Stack>,
    pub formations: Formations,
    /// The exception that was in flight in all calls after this call id.
    pub in_flight: Option<(u64, Raised)>,
    /// Innermost last.
    pub phases: Vec<Phase>,
    pub debugging: bool,
    pub traced: bool,
    pub stopped: bool,
    pub frozen: bool,
    unfixable: bool,
    has_lost_gpu_slot: bool,
    pub own_timeouts: OwnTimeouts,
    pub idle: IdleWatch,
    pub latecomers: Latecomers,
    pub holds_gpu_memory: bool,
    pub exiting: bool,
    failing: bool,
    /// It has destroyed its default group.
    retired: bool,
    pub exit: Option<Exit>,
    pub reaped_at: Option<Time>,
    pub terminated_at: Option<Time>,
    pub killed: bool,
    pub stack_sample: Option<StackSample>,
    pub sampled_at: Option<Time>,
    pub backend_error: Option<String>,
    pub assertion: Option<String>,
    pub gpu_findings: Option<Vec<String>>,
    /// A failure that is not announced before the given time.
    pub held: Option<(Time, FaultNumber, Cause)>,
}

impl Node {
    pub(super) fn hear_worker(&mut self, message: FromWorker) {
        if let FromWorker::BackendError { call, .. } = &message
            && (self.is_cancelled(call) || self.journal.is_given_up(call))
        {
            return;
        }
        let worker = &mut self.attempt.worker;
        match message {
            // The keeper deals with these, as they need I/O.
            FromWorker::Join { .. }
            | FromWorker::Endpoints(_)
            | FromWorker::SlotsReady(_)
            | FromWorker::PreloadUnusable(_)
            | FromWorker::Secret(_)
            | FromWorker::UsesGpu(_)
            | FromWorker::StandbyWaits(_)
            | FromWorker::Sampled(_) => {}
            FromWorker::Group(group) => {
                // A script can catch its own `SystemExit` and go on.
                (worker.exiting, worker.failing, worker.retired) = (false, false, false);
                self.journal.add_group(group);
            }
            FromWorker::Destroyed(group, raised) => {
                let destroyed = self.journal.group(Channel { group, route: Route::All });
                worker.retired |= destroyed.is_some_and(|group| group.name.is_empty());
                self.journal.destroy_group(group, raised);
            }
            FromWorker::NewGroup(formation) => self.hear_new_group(formation),
            FromWorker::InFlight(call_id, raised) => {
                // What a handler does after the fault is no cause of it.
                if self
                    .attempt
                    .fault
                    .as_ref()
                    .is_none_or(|fault| !fault.is_told() || fault.reformed)
                {
                    worker.in_flight = raised.map(|raised| (call_id, raised));
                }
            }
            FromWorker::Check(request) => self.hear_check(request),
            FromWorker::Site(id, stack) => drop(worker.sites.insert(id, stack)),
            FromWorker::PhaseEntered { id, name, timeout } => {
                worker.phases.push(Phase { id, name, entered_at: self.now, timeout });
            }
            FromWorker::PhaseLeft { id } => worker.phases.retain(|phase| phase.id != id),
            FromWorker::Debugging(debugging) => worker.debugging = debugging,
            FromWorker::Failed(number, cause) => self.worker_fails(number, cause),
            FromWorker::GpuFindings(findings) => {
                worker.gpu_findings = Some(findings);
                self.ask();
            }
            FromWorker::Assertion(text) => {
                worker.assertion = Some(text);
                self.ask();
            }
            FromWorker::BackendError { call, text } => {
                worker.backend_error = Some(text);
                self.journal.note_failure(call);
                self.ask();
            }
            FromWorker::TimedOut { call, waited } => {
                worker.own_timeouts.note(call, waited);
                self.ask();
            }
            FromWorker::Refused => self.note_refusal(),
            FromWorker::Unfixable => worker.unfixable = true,
            FromWorker::StateMade => {
                self.commits.note_state();
                self.attempt.request.can_be_met = true;
            }
            FromWorker::RefusesRestart(number, why) => self.refuse_request(None, number, why),
            FromWorker::ProfileSample(stack) => self.note_profile_sample(&stack),
            FromWorker::GivesUpCopies => self.give_up_copies(),
            FromWorker::Replicas(sets) => self.replicas.declare(sets),
            FromWorker::Commit(commit) => {
                self.mark_commit(&commit);
                self.hear_commit(commit);
            }
            FromWorker::Offloaded(commit_id) => self.confirm_offload(self.rank, commit_id),
            FromWorker::LostGpuSlot => worker.has_lost_gpu_slot = true,
            FromWorker::Replay(note) => self.hear_replay_note(note),
            FromWorker::AwaitsCommit(waits) => self.hear_commit_wait(waits),
            FromWorker::HoldsGpuMemory(held) => worker.holds_gpu_memory = held,
            FromWorker::RoomForStandby { on_gpu } => self.attempt.standby.note_room(on_gpu),
            FromWorker::Preempted => self.preempt(None),
            FromWorker::Failing => worker.failing = true,
            FromWorker::Exiting => {
                worker.exiting = true;
                if self.attempt.fault.is_some() {
                    self.ask();
                }
            }
            FromWorker::Armed
            | FromWorker::Delivered
            | FromWorker::CallbacksDone
            | FromWorker::GpuStuck
            | FromWorker::Reformed => self.note_reaction(&message),
        }
    }

    pub(super) fn note_pulse(&mut self, silent: Duration, traced: bool) {
        let worker = &mut self.attempt.worker;
        worker.traced = traced;
        worker.stopped = traced || silent >= timers::HEARTBEAT_STOPPED;
        let frozen = worker.stopped && !traced && spent(self.config.unresponsive, silent);
        if frozen && !std::mem::replace(&mut worker.frozen, true) && worker.exit.is_none() {
            self.worker_fails(self.worker_fault_number(), Cause::Unresponsive(silent));
        }
    }

    pub(super) fn worker_dies(&mut self, exit: Option<Exit>, out_of_memory: bool) {
        self.attempt.worker.exiting = true;
        let (None, Some(exit)) = (self.attempt.worker.exit, exit) else { return };
        self.attempt.worker.exit = Some(exit);
        let ours = self.attempt.worker.killed || self.attempt.worker.terminated_at.is_some();
        let was_to_stop = self.preemption.has_begun()
            || self.attempt.grouping >= Grouping::Growing
            || self.attempt.request.has_reached_commit();
        let preempted = was_to_stop && (ours || exit == Exit::PREEMPTED);
        // Ray ends the processes that have done their work by force.
        let dismissed = self.config.sidecar && self.attempt.worker.retired;
        if exit != Exit::SUCCESS
            && (!ours || self.attempt.fault.is_none())
            && !preempted
            && !dismissed
        {
            self.worker_fails(self.worker_fault_number(), Cause::Died { exit, out_of_memory });
        }
        self.ask();
    }

    /// The fault that a failure of the worker belongs to, if it happens now.
    fn worker_fault_number(&self) -> FaultNumber {
        self.attempt.fault_number
            + u32::from(self.attempt.fault.as_ref().is_some_and(|fault| fault.reformed))
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.preemption.has_begun()
            || self.told_to_stop_at.is_some_and(|at| self.since(at) < timers::STOP_SIGNAL_WINDOW)
    }

    fn worker_fails(&mut self, number: FaultNumber, cause: Cause) {
        if matches!(cause, Cause::NonFinite { .. }) {
            self.spoil_unsealed_commit();
        }
        // A sidecar gets none of the job's signals, and only sees what they do.
        if self.config.sidecar && self.attempt.fault.is_none() && cause.is_a_stop() {
            self.told_to_stop_at = Some(self.now);
        }
        let mut open = self.journal.unfinished();
        let in_all_to_all = open.any(|open| open.call.signature.op == Op::AllToAll);
        drop(open);
        let pause = match cause {
            _ if self.attempt.fault.is_some() => Duration::ZERO,
            _ if self.is_stopping() && cause.follows_from_a_stop() => timers::STOP_SIGNAL_DELAY,
            Cause::NonFinite { ref what, .. } if self.replicas.holders_of(what).is_some() => {
                timers::NON_FINITE_DELAY
            }
            Cause::Died { exit: Exit::ABORT, .. } if in_all_to_all => {
                timers::ALL_TO_ALL_ABORT_DELAY
            }
            Cause::Died { exit: Exit::ABORT, .. } => timers::ABORT_DELAY,
            _ => Duration::ZERO,
        };
        // The first failure is the cause of any that follow it.
        self.attempt.worker.held.get_or_insert((self.now + pause, number, cause));
        self.raise_held_claim();
    }

    pub(super) fn raise_held_claim(&mut self) {
        let (now, in_fault) = (self.now, self.attempt.fault.is_some());
        let due = self.attempt.worker.held.take_if(|(at, ..)| *at <= now || in_fault);
        let Some((_, number, cause)) = due else { return };
        // A collective carries a NaN to all ranks, so finding one proves nothing of its source.
        let is_found_only = matches!(cause, Cause::NonFinite { .. }) && self.world_size > 1;
        let culprits = if is_found_only { RankSet::default() } else { RankSet::one(self.rank) };
        let claim = self.attempt.worker.own_timeouts.behind(&cause);
        let claim = claim.unwrap_or(Claim { culprits, cause: cause.clone() });
        self.raise(number, claim, None);
        let cancelled = self.journal.unfinished().any(|open| open.status.cancelled);
        let Some(fault) = self.attempt.fault.as_mut().filter(|fault| fault.alarm.number == number)
        else {
            return;
        };
        let follows_from_the_fault = match cause {
            Cause::CudaError(_) => cancelled,
            Cause::Died { exit: Exit::Status(_), .. } | Cause::Declared(_) => fault.delivered,
            // Nothing holds a sidecar's launcher back from ending the survivors.
            Cause::Died { .. } if self.config.sidecar => {
                let blamed = fault.alarm.claim.culprits.contains(self.rank);
                !blamed && (fault.delivered || cause.is_a_stop())
            }
            _ => false,
        };
        let together = now.saturating_sub(fault.heard_at) < timers::JOINT_FAILURE_WINDOW
            && !follows_from_the_fault;
        match (together, &fault.own, &fault.aftermath) {
            (true, None, _) => fault.own = Some(cause),
            (false, None, None) => fault.aftermath = Some(cause),
            _ => {}
        }
        self.ask();
    }

    /// Gives up a group that a timeout of the script's has closed.
    pub(super) fn give_up(&mut self, group: GroupId, claim: Claim) {
        let worker = &mut self.attempt.worker;
        worker.own_timeouts.note_announced(group);
        if self.journal.group(Channel { group, route: Route::All }).is_some() {
            worker.own_timeouts.blame(claim);
            self.journal.give_up(group);
            worker.backend_error.take_if(|_| self.journal.failed().is_none());
            self.tell(ToWorker::GivenUp(group));
        }
    }

    pub(super) fn find_latecomers_if_due(&mut self) {
        if self.attempt.fault.is_some() {
            return;
        }
        let first_open = self.journal.unfinished().next().map(|open| open.call);
        let latecomers = &mut self.attempt.worker.latecomers;
        if latecomers.are_due(self.now, first_open, self.config.warn_after) && self.speaks() {
            self.attempt.worker.latecomers.note_search(self.now);
            self.actions.push(Action::FindLatecomers);
        }
    }

    pub(super) fn sample_wait_ratio(&mut self) {
        if let Some(call) =
            self.journal.recent().next().filter(|_| self.attempt.wait_ratio.is_due(self.now))
        {
            let mut open = self.journal.unfinished();
            let waiting =
                open.any(|open| open.status.blocked || open.status.progress == Progress::Running);
            self.attempt.wait_ratio.sample(self.now, call.call_id, waiting);
        }
    }

    /// Whether the innermost phase with a timeout has time left.
    pub(super) fn phase_has_time(&self) -> Option<bool> {
        let mut phases = self.attempt.worker.phases.iter().rev();
        phases.find_map(|phase| Some(!spent(phase.timeout?, self.since(phase.entered_at))))
    }

    pub(super) fn worker_traits(&self) -> Vec<Trait> {
        let worker = &self.attempt.worker;
        let (alive, phase) = (worker.exit.is_none(), self.phase_has_time());
        // A dying worker that holds much memory is slow to go, but its status is known.
        // The job must not restart or end before its last commit has had the chance to count.
        let is_read = self.commits.awaited_digests().is_none();
        let ended = worker.reaped_at.is_some() && worker.held.is_none() && is_read;
        let traits = [
            (Trait::Ended, ended),
            (Trait::Exiting, worker.exiting && !ended),
            (Trait::Failing, worker.failing),
            (Trait::Stopped, alive && worker.stopped),
            (Trait::Frozen, worker.frozen),
            (Trait::Stopping, self.is_stopping()),
            (Trait::Excused, alive && (worker.debugging || worker.traced || phase == Some(true))),
            (Trait::Overran, phase == Some(false)),
            (Trait::Unfixable, worker.unfixable),
            (Trait::LostGpuSlot, worker.has_lost_gpu_slot),
            (Trait::HasStandby, self.attempt.standby.is_running()),
        ];
        traits.into_iter().filter_map(|(found, holds)| holds.then_some(found)).collect()
    }
}
