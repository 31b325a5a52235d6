//! Says what this node's rank is doing, for the cohorts of a report or a warning.

use crate::detect::diagnose::origin;
use crate::protocol::replay::BadLaunch;
use crate::protocol::view::{Activity, Extras, Stance};
use crate::types::call::{Call, Progress};
use crate::types::cause::Cause;
use crate::types::incident::ShownCall;
use crate::types::ranks::RankSet;
use crate::types::stack::{Stack, StackSample, at};

use super::Node;
use super::fault::Fault;
use super::moment::{Doing, Moment};

/// How many of its last calls a cohort shows.
const SHOWN_CALLS: usize = 6;

impl Node {
    pub(super) fn moment(&self) -> Moment {
        let journal = &self.journal;
        let waits = journal.waits(self.now);
        let running = waits.iter().filter(|own| own.wait.stance == Stance::Running);
        let running = running.min_by_key(|own| !own.wait.blocked).map(|own| own.call);
        let queued = waits.iter().find(|own| matches!(own.wait.stance, Stance::Queued { .. }));
        let on_gpu =
            |call: &Call| journal.group(call.position.channel).is_some_and(|group| group.on_gpu);
        let current = journal.failed().copied().or(running);
        // A call cannot be queued behind one that was made after it.
        let first = waits
            .iter()
            .find(|own| own.wait.stance != Stance::Posted)
            .filter(|own| own.wait.stalled && own.wait.stance == Stance::Queued { behind: None });
        let in_kernel = first.map(|own| own.call).filter(|call| {
            on_gpu(call) && current.is_none_or(|current| call.call_id < current.call_id)
        });
        let now_doing = match (self.attempt.worker.exit, current, queued) {
            (Some(exit), ..) => Doing::Ended(exit),
            _ if self.attempt.worker.frozen => Doing::Frozen,
            _ if in_kernel.is_some() => Doing::Kernel(in_kernel),
            (_, Some(call), _) => Doing::Waiting(call),
            (_, _, Some(own)) if on_gpu(&own.call) => Doing::Kernel(Some(own.call)),
            (_, _, Some(own)) => Doing::Waiting(own.call),
            _ if journal.gpu_wait.is_some() => Doing::Kernel(None),
            _ if self.attempt.worker.exiting => Doing::Exiting,
            _ => Doing::Python,
        };
        let phase = self.attempt.worker.phases.last().map(|phase| match self.phase_has_time() {
            Some(false) => format!("in phase {:?}, past its timeout", phase.name),
            _ => format!("in phase {:?}", phase.name),
        });
        // A host runs far ahead of its GPU, so the calls that matter end near the first open one.
        let first_open = journal.unfinished().find(|open| open.status.progress != Progress::Posted);
        let horizon = first_open.map_or(u64::MAX, |open| open.call.call_id + 1);
        let calls = self.shown_calls(horizon);
        Moment { now_doing, phase, calls }
    }

    /// The last calls up to the given call id, oldest first.
    fn shown_calls(&self, horizon: u64) -> Vec<(Call, &'static str)> {
        let journal = &self.journal;
        let state = |call: &Call| {
            let open = journal.unfinished().find(|open| open.call.call_id == call.call_id);
            match open.map(|open| open.status.progress) {
                _ if journal.failed() == Some(call) => "failed",
                Some(Progress::Queued | Progress::Posted) => "queued",
                Some(_) => "running",
                None => "done",
            }
        };
        let recent = journal.recent().filter(|call| call.call_id <= horizon).take(SHOWN_CALLS);
        let mut calls: Vec<_> = recent.map(|call| (*call, state(call))).collect();
        calls.reverse();
        calls
    }

    /// The library in which this rank may be waiting for others, unseen by the hooks.
    pub(super) fn foreign_library<'a>(
        &self,
        moment: &Moment,
        stack_sample: Option<&'a StackSample>,
    ) -> Option<&'a String> {
        let in_kernel = matches!(moment.now_doing, Doing::Kernel(_));
        stack_sample.and_then(|sample| {
            sample.inside.as_ref().or(sample.foreign_kernels.as_ref().filter(|_| in_kernel))
        })
    }

    fn site(&self, call: &Call) -> Option<Stack> {
        self.attempt.worker.sites.get(&call.site).cloned()
    }

    fn doing(&self, moment: &Moment) -> String {
        let last = moment.calls.iter().rfind(|(_, state)| *state == "done");
        let after = last.map(|(call, _)| format!(" after {}", self.journal.describe(call)));
        let after = after.unwrap_or_default();
        match &moment.now_doing {
            Doing::Waiting(call) => format!("waiting in {}", self.journal.describe(call)),
            Doing::Kernel(Some(call)) => {
                format!("held up by a GPU kernel that runs before {}", self.journal.describe(call))
            }
            Doing::Kernel(None) => format!("waiting for a GPU kernel{after}"),
            Doing::Python => format!("running Python{after}"),
            Doing::Frozen => format!("stopped or frozen{after}"),
            Doing::Exiting => format!("exiting{after}"),
            Doing::Ended(exit) => format!("{exit}{after}"),
        }
    }

    pub(super) fn activity(
        &self,
        moment: &Moment,
        stack_sample: Option<&StackSample>,
        fault: Option<&Fault>,
    ) -> (Activity, Extras) {
        let seen =
            stack_sample.map(|sample| sample.stack.clone()).filter(|stack| !stack.is_empty());
        let last_site = || moment.calls.iter().rev().find_map(|(call, _)| self.site(call));
        let mut stack = seen.or_else(last_site).unwrap_or_default();
        let mut doing = self.doing(moment);
        let mut calls = moment.calls.clone();
        let mut extras = Extras { ranks: RankSet::one(self.rank), ..Extras::default() };
        let mut handling = stack_sample.and_then(|sample| sample.handling.as_ref());

        let claim = fault.map(|fault| &fault.alarm.claim);
        let blamed =
            claim.filter(|claim| claim.culprits.contains(self.rank)).map(|claim| &claim.cause);
        let differing = match claim.map(|claim| &claim.cause) {
            Some(Cause::Mismatch { position, .. } | Cause::SplitsMismatch { position, .. }) => {
                self.journal.call_at(*position)
            }
            _ => None,
        };
        let own = fault.and_then(|fault| fault.own.as_ref());
        match (differing, own.or(blamed)) {
            (Some(call), _) => {
                doing = format!("called {} as call #{}", call.signature, call.position.seq);
                stack = self.site(call).unwrap_or(stack);
                calls = self.shown_calls(call.call_id);
                calls.last_mut().into_iter().for_each(|last| last.1 = "differs");
            }
            (_, Some(Cause::Exception(raised))) => {
                (doing, stack, handling) = (format!("raised {raised}"), raised.stack.clone(), None);
            }
            (_, Some(Cause::Declared(raised))) => {
                (doing, stack, handling) =
                    (format!("declared {raised}"), raised.stack.clone(), None);
            }
            (_, Some(Cause::Died { exit, .. })) if !matches!(moment.now_doing, Doing::Ended(_)) => {
                doing = exit.to_string();
            }
            (_, Some(Cause::CudaError(error))) => {
                let assertion = self.attempt.worker.assertion.as_deref();
                let launch = self.attempt.steps.bad_launch.as_ref();
                let launch = launch.filter(|_| !error.is_from_hardware());
                let (origin, details) =
                    origin::find(error, assertion, launch.is_some(), &self.journal);
                let place = launch.map(|one| format!(" in {}", one.words)).unwrap_or_default();
                doing = format!("lost its CUDA context{place}: {}", error.meaning);
                (handling, extras.origin, extras.details) = (None, Some(origin), details);
                if let Some(BadLaunch { words, name, stack: launcher }) = launch {
                    extras.launch = Some(format!("{words}, launched{}", at(launcher)));
                    extras.details.extend(name.iter().map(|name| format!("Kernel: {name}")));
                    stack.clone_from(launcher);
                }
                extras.details.extend(assertion.map(|text| format!("Assertion: {text}")));
                extras.details.extend(self.attempt.worker.gpu_findings.iter().flatten().cloned());
            }
            _ => {}
        }

        if let Some(Cause::GroupMismatch { name, .. }) = claim.map(|claim| &claim.cause)
            && let Some(call) = self.attempt.worker.formations.named(*name)
        {
            (doing, stack) = (format!("passed {} to new_group", call.listed), call.stack.clone());
        }
        let aftermath = match fault.and_then(|fault| fault.aftermath.as_ref()) {
            Some(Cause::CudaError(error)) => {
                Some(format!("and lost its CUDA context after the cancel: {}", error.meaning))
            }
            _ => None,
        };
        let foreign = self.foreign_library(moment, stack_sample);
        let remarks = [
            moment.phase.clone(),
            handling.map(|error| format!("inside an except block for {error}")),
            foreign.map(|name| format!("possibly waiting for other ranks inside {name}")),
            aftermath,
        ];
        remarks.into_iter().flatten().for_each(|remark| doing = format!("{doing}, {remark}"));
        extras.phase = self.attempt.worker.phases.last().map(|phase| phase.name.clone());
        extras.loaders = stack_sample.map(|sample| sample.children.clone()).unwrap_or_default();
        extras.calls = (calls.iter())
            .map(|(call, state)| ShownCall {
                call: self.journal.describe(call),
                signature: call.signature.to_string(),
                state: (*state).to_owned(),
            })
            .collect();
        (Activity { doing, stack }, extras)
    }
}
