//! Notices that this rank does nothing at all. The judge finds whether that is true of every rank.

use std::time::Duration;

use crate::detect::slow_work;
use crate::protocol::view::{Stance, Trait};
use crate::types::call::Progress;
use crate::types::cause::{Cause, Claim};
use crate::types::duration::{Limit, spent};
use crate::types::idle::{Idleness, Milestones, StallLimits, Standstill};
use crate::types::stack::StackSample;
use crate::types::timers;

use super::{Action, Node};

impl Node {
    pub(super) fn measure_usage_if_due(&mut self) {
        let worker = &mut self.attempt.worker;
        if self.attempt.fault.is_some() || worker.exit.is_some() {
            return;
        }
        let oldest_open =
            self.journal.unfinished().find(|open| open.status.progress != Progress::Posted);
        let milestones = Milestones {
            latest_call: self.journal.recent().next().map_or(0, |call| call.call_id),
            oldest_open_call: oldest_open.map(|open| open.call.call_id),
            commits: self.commits.counted(),
            phase_entered_at: worker.phases.last().map(|phase| phase.entered_at),
            exiting: worker.exiting,
        };
        if worker.idle.is_due(self.now, milestones) {
            self.actions.push(Action::MeasureUsage);
        }
    }

    pub(super) fn note_usage(&mut self, busy: bool, storing: bool) {
        if storing {
            self.attempt.worker.idle.note_slow_work(self.now);
        }
        let busy = busy || self.journal.gpu_wait.is_some() || self.attempt.worker.stopped;
        self.attempt.worker.idle.note(self.now, busy);
        let Some(Idleness { shortest, overrun }) = self.idleness() else { return };
        let is_late = spent(self.config.warn_after, shortest) || spent(self.idle_limit(), shortest);
        let stands_still =
            self.config.auto_timeout && self.at_rest_for() >= timers::STANDSTILL_LOOK_INTERVAL;
        if (is_late || overrun > 0 || stands_still) && !self.is_exempt() {
            self.ask();
        }
    }

    /// A look shows work that the usage does not.
    pub(super) fn note_work_in(&mut self, stack_sample: &StackSample) {
        let idle = &mut self.attempt.worker.idle;
        if stack_sample.gpu_is_busy {
            idle.note_work();
        }
        if slow_work::is_on(&stack_sample.stack) {
            idle.note_slow_work(self.now);
        }
    }

    fn phase_limit(&self) -> Option<(Limit, Duration)> {
        let mut phases = self.attempt.worker.phases.iter().rev();
        phases.find_map(|phase| Some((phase.timeout?, self.since(phase.entered_at))))
    }

    fn is_exempt(&self) -> bool {
        self.attempt.worker.debugging
            || self.attempt.worker.traced
            || matches!(self.phase_limit(), Some((None, _)))
    }

    fn idleness(&self) -> Option<Idleness> {
        let shortest =
            self.attempt.worker.idle.idle_for().filter(|_| self.attempt.worker.exit.is_none())?;
        let overrun = match self.phase_limit() {
            Some((Some(limit), lasted)) if shortest >= limit.min(timers::PHASE_IDLE_TIMEOUT) => {
                lasted.div_duration_f64(limit.max(Duration::from_millis(1))) as u32
            }
            _ => 0,
        };
        Some(Idleness { shortest, overrun })
    }

    /// Unless the user has set a limit, only a job that loses little by a restart has one.
    fn idle_limit(&self) -> Limit {
        let groups_own = || {
            let mut calls = self.journal.recent();
            let is_default =
                |channel| self.journal.group(channel).is_some_and(|group| group.name.is_empty());
            calls
                .find(|call| is_default(call.position.channel))
                .map_or(Some(timers::DEFAULT_GROUP_TIMEOUT), |call| call.limit)
        };
        let can_resume = self.commits.good().is_some() && self.has_restarts_left();
        self.config.timeout.unwrap_or_else(|| can_resume.then(groups_own).flatten())
    }

    /// For how long the worker has been idle, with nothing to show that this is meant.
    fn at_rest_for(&self) -> Duration {
        let worker = &self.attempt.worker;
        let is_meant = worker.exiting
            || self.is_exempt()
            || self.phase_has_time() == Some(true)
            || worker.phases.iter().any(|phase| slow_work::is_named_so(&phase.name));
        if is_meant { Duration::ZERO } else { worker.idle.at_rest_for() }
    }

    /// Whether `--timeout auto` has found this rank stuck, where it will make no call.
    pub(super) fn is_stuck_at_rest(&self, claim: &Claim) -> bool {
        self.config.auto_timeout
            && matches!(claim.cause, Cause::Timeout { .. })
            && claim.culprits.contains(self.rank)
            && self.at_rest_for() >= timers::MIN_AUTO_TIMEOUT
    }

    pub(super) fn draw_standstill(&self) -> Option<Standstill> {
        let worker = &self.attempt.worker;
        if !self.config.auto_timeout || worker.exit.is_some() {
            return None;
        }
        let waits = self.journal.waits(self.now);
        let stalled = || waits.iter().map(|own| own.wait).filter(|wait| wait.stalled);
        let runs_on_gpu = stalled().any(|wait| {
            let group = self.journal.group(wait.position.channel);
            wait.stance == Stance::Running && group.is_some_and(|group| group.on_gpu)
        });
        let is_queued = stalled().any(|wait| matches!(wait.stance, Stance::Queued { .. }));
        // A thread that waits for a GPU spins, and not every such wait is seen.
        let spins = runs_on_gpu && worker.idle.idle_for().is_none();
        let lasted = if spins || stalled().any(|wait| wait.blocked) {
            self.since(worker.idle.progressed_at())
        } else if is_queued && !runs_on_gpu {
            // One of the script's kernels is at work.
            Duration::ZERO
        } else {
            self.at_rest_for()
        };
        Some(Standstill { lasted, is_under_way: self.journal.is_under_way() })
    }

    pub(super) fn stall_limits(&self) -> StallLimits {
        StallLimits { idle: self.idle_limit(), earlier: self.restarts.stalls().to_vec() }
    }

    pub(super) fn draw_idleness(
        &self,
        fresh: Option<&StackSample>,
        traits: &mut Vec<Trait>,
    ) -> Option<Idleness> {
        let idleness = self
            .idleness()
            .filter(|_| fresh.is_none_or(|stack_sample| !stack_sample.gpu_is_busy))?;
        traits.push(Trait::Idle);
        traits.extend(self.is_exempt().then_some(Trait::Exempt));
        Some(idleness)
    }
}
