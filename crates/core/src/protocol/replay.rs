//! What workers and keepers tell each other about a failed step and its replay.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::protocol::restart::Edit;
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::Stack;

/// How far a rank had come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Progress {
    /// The commits that it had made in this job, of which the last may never have counted.
    pub commits: u64,
    /// Its calls since the last of them.
    pub calls: u64,
    /// This worker had made no commit, so the calls include those with which a script sets up.
    pub since_start: bool,
    /// The commits and calls of a script that has run ahead of its GPU. The fault lies between.
    pub ahead: Option<(u64, u64)>,
}

impl Progress {
    /// The commits and calls that the fault has come after, at the most.
    pub fn furthest(&self) -> (u64, u64) {
        self.ahead.unwrap_or((self.commits, self.calls))
    }

    /// For keepers that begin after so many commits.
    pub fn counted_from(self, start: u64) -> Self {
        let ahead = self.ahead.map(|(commits, calls)| (commits.saturating_sub(start), calls));
        Self { commits: self.commits.saturating_sub(start), ahead, ..self }
    }

    pub fn may_have_as_many_commits_as(&self, other: &Self) -> bool {
        self.commits <= other.furthest().0 && other.commits <= self.furthest().0
    }

    pub fn may_be_as_far_as(&self, other: &Self) -> bool {
        (self.commits, self.calls) <= other.furthest()
            && (other.commits, other.calls) <= self.furthest()
    }
}

/// What tells one fault from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occurrence {
    /// Its kind and its line. `None` for a fault that the step has not brought about.
    pub what: Option<String>,
    /// The bad kernel and its line in words, which only a replay can find.
    pub launch: Option<String>,
    pub progress: Progress,
}

impl Occurrence {
    /// Whether nothing but the count of calls can tell the two apart.
    pub fn is_near(&self, other: &Self) -> bool {
        self.what.is_some()
            && self.what == other.what
            && self.launch.as_ref().zip(other.launch.as_ref()).is_none_or(|(one, two)| one == two)
            && self.progress.may_have_as_many_commits_as(&other.progress)
    }
}

/// What the leader makes of an open fault.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub occurrence: Occurrence,
    /// How often it has come, with this time.
    pub times: u32,
    /// The batches that the next workers are to leave out.
    pub skip: Option<Skip>,
    /// The host on which it has stayed when its rank moved away, and that in words.
    pub bad_host: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplayDecision {
    Failed(Finding),
    /// Every worker has come to the script's end.
    Finished,
}

/// Names the batches of one step, in terms that hold on all ranks. Only workers read it.
pub type Skip = String;

/// What all keepers must agree on at a restart.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RestartPlan {
    pub restarts_used: u32,
    pub edit: Option<Edit>,
    pub takes_standbys: bool,
    pub skips: Vec<Skip>,
}

/// What a new worker is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplayConfig {
    /// With this many commits it has passed every step that has failed. Zero if it replays none.
    pub commits: u64,
    /// One of those steps was not finite.
    pub non_finite: bool,
    /// One of them ended in a `cuda_error`, on any rank.
    pub cuda_error: bool,
    /// This rank had a `cuda_error`, whose kernel was launched after so many calls.
    pub bad_kernel: Option<Range<u64>>,
    pub max_skips: u32,
    /// All that this job has ordered.
    pub skips: Vec<Skip>,
}

/// The step that a replaying worker is in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Step {
    /// False once this step has spoiled the weights. The worker then tells of no later one.
    pub is_finite: bool,
    /// Rises as the worker takes batches.
    pub number: u64,
    /// Its batches and their samples on this rank, in words. Empty if there are none.
    pub batches: String,
    /// How to leave it out, or why that cannot be done.
    pub skip: Result<Skip, String>,
}

/// Where a replaying worker first saw numbers that were not finite, before any reduction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NanSource {
    /// How many tensors it had looked at before.
    pub order: u64,
    /// Reads "in the output of model.fc2 (Linear)".
    pub place: String,
}

/// The launch whose kernel, running alone, has killed the CUDA context.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BadLaunch {
    /// Reads "the kernel indexing_backward_kernel of IndexBackward0".
    pub words: String,
    /// The kernel's whole name. `None` for a CUDA graph.
    pub name: Option<String>,
    pub stack: Stack,
}

/// What a worker has seen of its gradients before their reduction, since the last good commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gradients {
    /// The last reduction that it has looked at. All ranks give one the same number.
    pub through: u64,
    pub first_bad: Option<u64>,
    /// A whole step after that one was finite, so it may have done no harm.
    pub has_recovered: bool,
}

/// What shows where a NaN began with no replay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FirstNan {
    /// The ranks that have told of their gradients.
    pub watched: RankSet,
    /// The lowest [`Gradients::through`].
    pub through: Option<u64>,
    /// The earliest [`Gradients::first_bad`], and the ranks that have it.
    pub earliest: Option<(u64, RankSet)>,
    pub recovered: RankSet,
    /// The ranks whose commit was not finite.
    pub finders: RankSet,
    /// The ranks that had equal replicas of what those have found.
    pub holders: RankSet,
    /// The ranks whose commit was finite.
    pub finite: RankSet,
}

impl FirstNan {
    fn merge(&mut self, other: Self) {
        self.watched |= &other.watched;
        self.through = self.through.into_iter().chain(other.through).min();
        match (&mut self.earliest, other.earliest) {
            (Some((ours, ranks)), Some((theirs, more))) if *ours == theirs => *ranks |= &more,
            (Some((ours, _)), Some((theirs, _))) if *ours < theirs => {}
            (_, Some(theirs)) => self.earliest = Some(theirs),
            (_, None) => {}
        }
        self.recovered |= &other.recovered;
        self.finders |= &other.finders;
        self.holders |= &other.holders;
        self.finite |= &other.finite;
    }

    /// The ranks on which it began and a place in words, if that is proven.
    pub fn source(&self, world_size: u32) -> Option<(RankSet, String)> {
        let others = &self.holders - &self.finders;
        if self.finders.len() == 1 && !others.is_empty() && others.is_subset(&self.finite) {
            return Some((self.finders.clone(), format!("since it is still finite on {others}")));
        }
        let (reduction, ranks) = self.earliest.as_ref()?;
        let all = RankSet::all(world_size);
        let is_first = self.watched == all && self.through >= Some(*reduction);
        let place = "in a gradient before its reduction".to_owned();
        (is_first && *ranks != all && !ranks.overlaps(&self.recovered))
            .then(|| (ranks.clone(), place))
    }
}

/// The part of a job view that is about the open fault's step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    /// The commits of the jobs before this one.
    pub earlier_commits: Option<u64>,
    /// Those of this job.
    pub commits: u64,
    /// Of the failed ranks, the furthest. The others were cut short by its alarm.
    pub progress: Option<Progress>,
    /// Of the failed ranks, the earliest, and the lowest rank that was in it.
    pub step: Option<(Step, Rank)>,
    pub nan: Option<NanEvidence>,
    pub first_nan: FirstNan,
    /// The ranks that have got past the place at which they failed on another host.
    pub cleared: RankSet,
}

/// The ranks that saw a NaN soonest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NanEvidence {
    pub ranks: RankSet,
    /// These two are the lowest rank's.
    pub source: NanSource,
    pub batches: String,
}

impl Evidence {
    pub fn merge(&mut self, other: Self) {
        self.earlier_commits = self.earlier_commits.max(other.earlier_commits);
        self.commits = self.commits.max(other.commits);
        self.progress = self.progress.max(other.progress);
        self.step = self.step.take().into_iter().chain(other.step).min();
        self.nan = self.nan.take().into_iter().chain(other.nan).reduce(NanEvidence::merge);
        self.first_nan.merge(other.first_nan);
        self.cleared |= &other.cleared;
    }
}

impl NanEvidence {
    fn merge(self, other: Self) -> Self {
        let key = |evidence: &Self| (evidence.source.order, evidence.ranks.first());
        let (mut first, second) =
            if key(&self) <= key(&other) { (self, other) } else { (other, self) };
        if first.source.order == second.source.order {
            first.ranks |= &second.ranks;
        }
        first
    }
}

/// What a worker tells its keeper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReplayNote {
    /// `State()` has loaded values that have had so many commits, if that is known.
    Resumed {
        commits: Option<u64>,
    },
    /// The calls up to this one only set the training up.
    Begins {
        call_id: u64,
    },
    Step(Step),
    /// `None` takes it back: the weights have stayed finite.
    NanSource(Option<NanSource>),
    /// Sent before the stack sample for a `non_finite`.
    Gradients(Gradients),
    /// Sent before the `cuda_error`.
    BadLaunch(BadLaunch),
}

#[cfg(test)]
mod tests {
    use super::Progress;

    fn between(gpu: (u64, u64), script: (u64, u64)) -> Progress {
        Progress { commits: gpu.0, calls: gpu.1, since_start: false, ahead: Some(script) }
    }

    #[test]
    fn a_fault_on_the_gpu_lies_anywhere_between_the_gpu_and_its_script() {
        let first = between((4, 3), (5, 1));
        for (other, is_alike) in [
            (between((4, 3), (4, 3)), true),
            (between((4, 90), (4, 90)), true),
            (between((5, 1), (6, 0)), true),
            (between((4, 0), (4, 2)), false),
            (between((5, 2), (5, 2)), false),
        ] {
            assert_eq!(first.may_be_as_far_as(&other), is_alike, "{other:?}");
            assert_eq!(other.may_be_as_far_as(&first), is_alike, "{other:?}");
        }
        assert!(first.may_have_as_many_commits_as(&between((5, 2), (5, 2))));
        assert!(!first.may_have_as_many_commits_as(&between((6, 0), (7, 0))));
    }
}
