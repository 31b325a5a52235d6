//! Follows a failed step through its replay, and puts what follows from a fault into its incident.

use crate::detect::verdict;
use crate::protocol::peer_message::{Decision, Fate, FaultDecision};
use crate::protocol::replay::{
    BadLaunch, Evidence, Finding, FirstNan, Gradients, NanEvidence, NanSource, Occurrence,
    Progress, ReplayConfig, ReplayDecision, ReplayNote, Skip, Step,
};
use crate::protocol::view::{JobView, Lost, Trait};
use crate::protocol::worker_message::Commit;
use crate::recovery::{MOST_OCCURRENCES, Report};
use crate::types::call;
use crate::types::cause::{Cause, Claim, Exit};
use crate::types::incident::{Incident, Outcome, Replay};
use crate::types::ranks::RankSet;
use crate::types::stack;

use super::{Action, Node};

/// What this attempt's worker has said of its steps.
#[derive(Default)]
pub(super) struct Steps {
    /// Its last commit, or else where it began.
    latest: Mark,
    before: Mark,
    step: Option<Step>,
    nan_source: Option<NanSource>,
    pub gradients: Option<Gradients>,
    pub bad_launch: Option<BadLaunch>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    call_id: u64,
    /// How many commits of this job have counted once this one has. `None` for the worker's start.
    commits: Option<u64>,
}

/// How far the worker had come when a fault was opened.
#[derive(Clone, Copy)]
pub(super) struct Reached {
    by_script: Progress,
    /// A script runs ahead of its GPU, by more in one run than in the next.
    by_gpu: Progress,
    /// With the calls that the GPU has begun, and that wait for other ranks.
    begun: Progress,
}

impl Node {
    /// How many commits have counted over the whole run, across saves and new jobs.
    pub fn commit_count(&self) -> Option<u64> {
        Some(self.restarts.replays.earlier_commits()? + self.commits.counted())
    }

    pub(super) fn replay_config(&self) -> ReplayConfig {
        let replays = &self.restarts.replays;
        ReplayConfig {
            commits: replays.commits_to_pass().saturating_sub(self.commits.counted()),
            non_finite: replays.include("non_finite"),
            cuda_error: replays.include("cuda_error"),
            bad_kernel: replays.calls_before_bad_kernel(
                self.rank,
                &self.identity.host,
                self.commits.counted(),
            ),
            max_skips: self.config.max_skips,
            skips: self.restarts.skips().to_vec(),
        }
    }

    pub(super) fn hear_replay_note(&mut self, note: ReplayNote) {
        let steps = &mut self.attempt.steps;
        match note {
            ReplayNote::Resumed { commits } => {
                if self.commits.counted() == 0 {
                    self.restarts.replays.set_earlier_commits(commits);
                }
                self.note_resume();
            }
            ReplayNote::Begins { call_id } => steps.latest = Mark { call_id, commits: None },
            ReplayNote::Step(step) => steps.step = Some(step),
            ReplayNote::NanSource(source) => steps.nan_source = source,
            ReplayNote::Gradients(gradients) => steps.gradients = Some(gradients),
            ReplayNote::BadLaunch(launch) => steps.bad_launch = Some(launch),
        }
    }

    /// A worker writes a commit only once the one before is decided.
    pub(super) fn mark_commit(&mut self, commit: &Commit) {
        if commit.written {
            let mark = Mark { call_id: commit.call_id, commits: Some(self.commits.counted() + 1) };
            let steps = &mut self.attempt.steps;
            steps.before = std::mem::replace(&mut steps.latest, mark);
        }
    }

    pub(super) fn reached(&self) -> Reached {
        let (Steps { latest, before, .. }, counted) = (&self.attempt.steps, self.commits.counted());
        let since = |mark: &Mark, call_id: u64| Progress {
            commits: mark.commits.unwrap_or(counted),
            calls: call_id.saturating_sub(mark.call_id),
            since_start: mark.commits.is_none(),
            ahead: None,
        };
        let made = self.journal.recent().next().map_or(0, |call| call.call_id);
        let first_open = self.journal.unfinished().map(|open| open.call.call_id).min();
        let is_whole = latest.commits <= Some(counted)
            || (self.commits.is_undecided() && !self.commits.is_copying());
        let done = first_open.map_or(made, |call_id| call_id - 1);
        let running = self.journal.unfinished();
        let running = running.filter(|open| open.status.progress == call::Progress::Running);
        let begun = running.map(|open| open.call.call_id).fold(done, u64::max);
        let on_gpu = if is_whole { latest } else { before };
        Reached {
            by_script: since(latest, made),
            by_gpu: since(on_gpu, done),
            begun: since(on_gpu, begun),
        }
    }

    /// `own` is how this worker has failed, if it has.
    pub(super) fn draw_replay(
        &self,
        claim: &Claim,
        own: Option<&Cause>,
        reached: Reached,
        view: &mut JobView,
    ) {
        let (Claim { culprits, cause }, steps) = (claim, &self.attempt.steps);
        let is_nan = matches!(cause, Cause::NonFinite { .. });
        let has_failed =
            culprits.contains(self.rank) || own.is_some_and(|own| own.same_reason(cause));
        let progress = match cause {
            Cause::CudaError(_) if steps.bad_launch.is_none() => {
                Progress { ahead: Some(reached.by_script.furthest()), ..reached.by_gpu }
            }
            // It is always found at the next commit.
            Cause::NonFinite { .. } => Progress { calls: 0, ..reached.by_gpu },
            Cause::Diverged(_) => {
                Progress { commits: self.commits.counted(), ..Progress::default() }
            }
            _ => reached.by_script,
        };
        let step = steps.step.clone().filter(|step| has_failed || (is_nan && !step.is_finite));
        let nan = steps.nan_source.clone().filter(|_| is_nan).map(|source| NanEvidence {
            ranks: RankSet::one(self.rank),
            source,
            batches: steps.step.as_ref().map(|step| step.batches.clone()).unwrap_or_default(),
        });
        let first_nan = if is_nan { self.first_nan(own) } else { FirstNan::default() };
        if nan.is_some() || first_nan.earliest.is_some() {
            view.hosts.add(self.identity.host.clone(), &RankSet::one(self.rank));
        }
        view.replay = Evidence {
            earlier_commits: self.restarts.replays.earlier_commits(),
            commits: self.commits.counted(),
            progress: has_failed.then_some(progress),
            step: step.map(|step| (step, self.rank)),
            nan,
            first_nan,
            cleared: if has_failed { RankSet::default() } else { self.cleared(reached.begun) },
        };
    }

    fn first_nan(&self, own: Option<&Cause>) -> FirstNan {
        let me_if = |holds: bool| if holds { RankSet::one(self.rank) } else { RankSet::default() };
        let (gradients, is_finite) =
            (self.attempt.steps.gradients, self.commits.has_sealed_a_later_one());
        let holders = match own {
            Some(Cause::NonFinite { what, .. }) if !is_finite => self.replicas.holders_of(what),
            _ => None,
        };
        FirstNan {
            watched: me_if(gradients.is_some()),
            through: gradients.map(|seen| seen.through),
            earliest: gradients.and_then(|seen| Some((seen.first_bad?, me_if(true)))),
            recovered: me_if(gradients.is_some_and(|seen| seen.has_recovered)),
            finders: me_if(matches!(own, Some(Cause::NonFinite { .. }))),
            holders: holders.cloned().unwrap_or_default(),
            finite: me_if(is_finite),
        }
    }

    /// On the leader, before the restart is decided.
    pub(super) fn decide_on_replay(&mut self, view: &JobView, decision: &mut Decision) {
        let short_of_gpu_memory = self.was_short_of_gpu_memory(view, decision);
        let Some(fault) = &mut decision.fault else {
            let is_whole = self.covers_all(view) && view.with(Trait::Stopping).is_empty();
            let is_finished = decision.over && is_whole && self.attempt.stopped_at.is_none();
            if is_finished && self.restarts.replays.are_under_way() {
                decision.replay = Some(ReplayDecision::Finished);
            }
            return;
        };
        let Some(mut incident) = fault.incident.take() else { return };
        let counted = view.replay.commits.max(self.commits.counted());
        let progress = view.replay.progress;
        let progress = progress.unwrap_or(Progress { commits: counted, ..Progress::default() });
        // A job that is only observed goes on to commit.
        let commits = counted.min(progress.commits);
        incident.commit = view.replay.earlier_commits.map(|earlier| earlier + commits);

        let claim = &fault.alarm.claim;
        let launch = verdict::bad_launch(view, claim).cloned();
        let occurrence = Occurrence { what: kind_and_line(view, claim), launch, progress };
        let times = self.restarts.replays.times(&occurrence);
        let replayed = view.replay.nan.as_ref().filter(|_| times > 1);
        let replayed = replayed.map(|nan| (nan.ranks.clone(), nan.source.place.clone()));
        let source = replayed.or_else(|| view.replay.first_nan.source(self.world_size));
        if let Some((ranks, place)) = source.filter(|_| claim.cause.kind() == "non_finite") {
            let found = incident.summary.trim_end_matches("; where it began is unknown");
            incident.summary = format!("{found}; it began on {ranks}, {place}");
            incident.blame(&ranks, &view.hosts);
        }
        let bad_host = self.judge_the_swap(view, &occurrence, &mut incident);
        let mut finding = Finding { occurrence, times, skip: None, bad_host };
        if times > 1 {
            let may_skip =
                self.may_restart_here(view) && !short_of_gpu_memory && finding.bad_host.is_none();
            let skip =
                (may_skip && self.config.max_skips > 0).then(|| self.skip(view, &claim.cause));
            describe_recurrence(&mut incident, view, times, skip.as_ref());
            finding.skip = skip.and_then(Result::ok);
        }
        let announced = self.attempt.fault.as_ref().filter(|fault| fault.is_announced());
        let announced = announced.and_then(|fault| fault.incident.as_ref()?.outcome);
        let outcome = || self.outcome(view, fault, &finding, short_of_gpu_memory);
        incident.outcome = Some(announced.unwrap_or_else(outcome));

        let report = (fault.alarm.file_name(), Box::new(incident.clone()));
        self.restarts.replays.note_fault(finding.clone(), report);
        fault.incident = Some(incident);
        decision.replay = Some(ReplayDecision::Failed(finding));
    }

    /// Whether nothing but the limits stands between this fault and a warm restart.
    fn may_restart_here(&self, view: &JobView) -> bool {
        let hindrances = [Trait::Stopping, Trait::Unfixable, Trait::Unhealthy];
        self.config.policy.intervenes()
            && (self.joined || self.world_size == 1)
            && view.traits.matching(|found| hindrances.contains(found)).is_empty()
            && (view.cut_off() | &view.gone(Lost::Closed)).is_empty()
    }

    fn outcome(
        &self,
        view: &JobView,
        fault: &FaultDecision,
        finding: &Finding,
        short_of_gpu_memory: bool,
    ) -> Outcome {
        if !self.config.policy.intervenes() {
            let left = view.with(Trait::Ended) | &view.with(Trait::Exiting);
            let is_whole = (left | &view.gone(Lost::Closed)).is_empty();
            return if is_whole { Outcome::Continuing } else { Outcome::Ended };
        }
        let is_ending = fault.fate == Fate::Ending || self.attempt.ending_since.is_some();
        if fault.fate == Fate::Closed || !is_ending {
            return Outcome::Continuing;
        }
        let restarts = if self.may_restart_here(view) && finding.bad_host.is_none() {
            let is_allowed = self.has_restarts_left() && finding.times < MOST_OCCURRENCES;
            is_allowed
                || self.restarts_on_request()
                || short_of_gpu_memory
                || finding.skip.is_some()
        } else {
            self.joined && self.may_regroup(view) && self.has_restarts_left()
        };
        if restarts { Outcome::Restarting } else { Outcome::Ended }
    }

    /// How to leave out the step of a fault that has recurred, or why that cannot be done.
    fn skip(&self, view: &JobView, cause: &Cause) -> Result<Skip, String> {
        let allowed = self.config.max_skips;
        if self.restarts.skips().len() >= allowed as usize {
            return Err(format!("--max-skips {allowed} is used up"));
        }
        if cause.is_a_mismatch() || matches!(cause, Cause::Deadlock(_) | Cause::Left { .. }) {
            return Err("the ranks may have been in different steps".to_owned());
        }
        if matches!(cause, Cause::Diverged(_)) {
            return Err("no batch makes replicas differ".to_owned());
        }
        match &view.replay.step {
            Some((step, _)) => step.skip.clone(),
            None => Err("the failing rank has no loader in a State to advance".to_owned()),
        }
    }

    /// After the decision on the fault has been followed.
    pub(super) fn follow_replay_decision(&mut self, decision: ReplayDecision) {
        let changed = match (decision, &self.attempt.fault) {
            (ReplayDecision::Finished, _) => self.restarts.replays.note_commits(u64::MAX),
            (ReplayDecision::Failed(finding), Some(fault)) => {
                let Some(incident) = fault.incident.clone() else { return };
                let bad_host = finding.bad_host.clone();
                self.restarts.replays.note_fault(finding, (fault.alarm.file_name(), incident));
                if !fault.is_announced() {
                    return;
                }
                if let Some((_, why)) = bad_host.filter(|(host, _)| *host == self.identity.host) {
                    self.note_health(Some(why));
                }
                self.restarts.replays.note_recurrences()
            }
            (ReplayDecision::Failed(_), None) => return,
        };
        self.rewrite(changed);
    }

    /// Commits show that a replay has passed, and earn restarts back.
    pub(super) fn follow_commits(&mut self) {
        let counted = self.commits.counted();
        if self.attempt.fault.is_some() {
            self.restarts.note_fault(self.now, counted);
        } else {
            self.restarts.give_back_if_due(self.now, counted, &mut self.config);
        }
        let passed = self.restarts.replays.note_commits(counted);
        self.rewrite(passed);
    }

    pub(super) fn rewrite(&mut self, reports: Vec<Report>) {
        for (name, incident) in reports {
            if self.speaks() {
                self.actions.push(Action::Report { name, incident, announce: false, page: false });
            }
        }
    }
}

/// `None` for a fault that cannot recur, since the step has not brought it about.
fn kind_and_line(view: &JobView, claim: &Claim) -> Option<String> {
    let culprits_line = || {
        let (activity, _) = view.activity_of(claim.culprits.first()?)?;
        Some(line(&activity.stack))
    };
    let detail = match &claim.cause {
        // That is how a loader reports a kill of its worker, wherever the script then is.
        Cause::Exception(raised) if raised.text.starts_with("DataLoader worker (pid") => None,
        Cause::Exception(raised) | Cause::Declared(raised) => {
            Some(format!("{} {}", raised.class, line(&raised.stack)))
        }
        // The script learns of it at no fixed line.
        Cause::CudaError(error) => Some(error.name.clone()),
        Cause::Died { out_of_memory: true, .. } => Some("out of memory".to_owned()),
        Cause::Died { exit, .. } if exit.is_from_outside() => None,
        Cause::Died { exit: exit @ Exit::Status(_), .. } => Some(exit.to_string()),
        Cause::Died { exit, .. } => culprits_line().map(|line| format!("{exit} {line}")),
        Cause::NonFinite { .. } | Cause::Left { .. } => Some(String::new()),
        Cause::Diverged(_) => Some(claim.culprits.to_string()),
        Cause::Mismatch { .. }
        | Cause::SplitsMismatch { .. }
        | Cause::GroupMismatch { .. }
        | Cause::Deadlock(_)
        | Cause::Timeout { .. }
        | Cause::Stall { .. } => culprits_line(),
        Cause::KeeperDied
        | Cause::Unresponsive(_)
        | Cause::Unreachable(_)
        | Cause::CommError { .. }
        | Cause::Unhealthy { .. } => None,
    };
    view.replay.progress.and(detail).map(|detail| format!("{} {detail}", claim.cause.kind()))
}

fn line(stack: &[stack::Frame]) -> String {
    stack::leading(stack).map(|frame| format!("{}:{}", frame.file, frame.line)).unwrap_or_default()
}

fn describe_recurrence(
    incident: &mut Incident,
    view: &JobView,
    times: u32,
    skip: Option<&Result<Skip, String>>,
) {
    incident.replay = Some(Replay::Recurred);
    let what_follows = match skip {
        Some(Ok(_)) => " The step is left out on all ranks.".to_owned(),
        Some(Err(why)) => format!(" The step cannot be left out: {why}."),
        None => String::new(),
    };
    let batches = match (&view.replay.nan, &view.replay.step) {
        (Some(nan), _) => nan.ranks.first().map(|rank| (rank, &nan.batches)),
        (None, step) => step.as_ref().map(|(step, rank)| (*rank, &step.batches)),
    };
    let batches = batches.filter(|(_, batches)| !batches.is_empty());
    let batches =
        batches.map(|(rank, batches)| format!("In that step, rank {rank} took {batches}."));
    let recurrence = format!("This fault has come {times} times at this place.{what_follows}");
    incident.details.splice(..0, [recurrence].into_iter().chain(batches));
}
