//! The faults whose steps are being replayed, and what has come of that.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::protocol::replay::{Finding, Occurrence, Progress};
use crate::types::cause::Origin;
use crate::types::incident::{Incident, Replay};
use crate::types::ranks::Rank;

/// A worker that has just resumed makes a few calls more or fewer than one in full flow.
const CALLS_TO_SPARE: u64 = 32;

/// An incident, with its file's name.
pub type Report = (String, Box<Incident>);

#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    finding: Finding,
    report: Report,
    /// Its own replay has failed in the same way.
    has_recurred: bool,
    /// Its culprits' host has since swapped places with another.
    is_swapped: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Replays {
    /// The commits of the jobs before this one, once a `State` has said so.
    earlier_commits: Option<u64>,
    /// The faults of earlier attempts that the job has not got past, oldest first.
    unpassed: Vec<Failure>,
    /// This attempt's open fault.
    open: Option<Failure>,
}

impl Replays {
    pub fn earlier_commits(&self) -> Option<u64> {
        self.earlier_commits
    }

    pub fn set_earlier_commits(&mut self, commits: Option<u64>) {
        // A host was lost during the swap, so this is not the step that has failed.
        if self.earlier_commits != commits && self.swapped().is_some() {
            self.unpassed.clear();
        }
        self.earlier_commits = commits;
    }

    pub fn are_under_way(&self) -> bool {
        !self.unpassed.is_empty()
    }

    /// How many commits must have counted for all of them to have passed.
    pub fn commits_to_pass(&self) -> u64 {
        let failed = self.unpassed.iter().map(Failure::commits);
        failed.max().map_or(0, |commits| commits + 1)
    }

    pub fn include(&self, kind: &str) -> bool {
        self.unpassed.iter().any(|failure| failure.report.1.kind == kind)
    }

    /// After how many calls of a worker that resumes from so many commits a kernel has killed this
    /// rank's context. After a swap, only the host counts, so that the moved ranks get ahead of it.
    pub fn calls_before_bad_kernel(
        &self,
        rank: Rank,
        host: &String,
        commits: u64,
    ) -> Option<Range<u64>> {
        let is_own = |incident: &Incident| match self.swapped() {
            Some(_) => incident.culprit_hosts.contains(host),
            None => incident.culprits.contains(rank),
        };
        let own = self.unpassed.iter();
        let own = own
            .filter(|failure| failure.report.1.kind == "cuda_error" && is_own(&failure.report.1));
        let ranges = own.map(|failure| match failure.finding.occurrence.progress {
            at if at.commits == commits && failure.commits() == commits => {
                at.calls.saturating_sub(CALLS_TO_SPARE)..at.furthest().1 + CALLS_TO_SPARE
            }
            _ => 0..u64::MAX,
        });
        ranges.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end))
    }

    /// How often this fault has come, with this time.
    pub fn times(&self, occurrence: &Occurrence) -> u32 {
        self.alike(occurrence).len() as u32 + 1
    }

    /// The indices of its earlier occurrences.
    fn alike(&self, new: &Occurrence) -> Vec<usize> {
        let earlier = self.unpassed.iter().map(|failure| &failure.finding.occurrence).enumerate();
        let near = earlier.filter(|(_, old)| new.is_near(old));
        // A worker that has just resumed makes calls that one in full flow does not, such as
        // DDP's for its buckets. So where two replays agree, the first fault's count is let be.
        let replays_agree = near.clone().any(|(_, old)| {
            old.progress.since_start && old.progress.may_be_as_far_as(&new.progress)
        });
        let alike = near.filter(|(_, old)| {
            let is_confirmed = replays_agree || (new.launch.is_some() && old.launch.is_some());
            old.progress.may_be_as_far_as(&new.progress)
                || (is_confirmed && new.progress.since_start && !old.progress.since_start)
        });
        alike.map(|(index, _)| index).collect()
    }

    pub fn finding(&self) -> Option<&Finding> {
        self.open.as_ref().map(|failure| &failure.finding)
    }

    pub fn note_fault(&mut self, finding: Finding, report: Report) {
        self.open = Some(Failure { finding, report, has_recurred: false, is_swapped: false });
    }

    /// The script has dealt with it, so there is no replay.
    pub fn forget_fault(&mut self) {
        self.open = None;
    }

    /// Once the open fault's verdict is out. Returns the incidents that have changed.
    pub fn note_recurrences(&mut self) -> Vec<Report> {
        let alike = self.finding().map(|open| self.alike(&open.occurrence)).unwrap_or_default();
        let launch = self.finding().and_then(|open| open.occurrence.launch.clone());
        let changed = alike.into_iter().filter_map(|index| {
            let failure = &mut self.unpassed[index];
            failure.has_recurred = true;
            let has_learned = launch.as_ref().is_some_and(|launch| failure.learn(launch));
            failure.give(Replay::Recurred).or_else(|| has_learned.then(|| failure.report.clone()))
        });
        changed.collect()
    }

    /// The job restarts. A step that is left out is not replayed, so its verdicts stand.
    pub fn begin(&mut self) {
        let Some(failure) = self.open.take() else { return };
        if failure.finding.skip.is_none() {
            return self.unpassed.push(failure);
        }
        for index in self.alike(&failure.finding.occurrence).into_iter().rev() {
            self.unpassed.remove(index);
        }
    }

    /// The open fault's incident, if a GPU can cause it and it has come on one host both times.
    pub fn suspect(&self) -> Option<&Incident> {
        let Failure { finding, report: (_, incident), .. } = self.open.as_ref()?;
        let mut near = self.unpassed.iter();
        let has_come_before = near.any(|old| {
            let hosts = &old.report.1.culprit_hosts;
            finding.occurrence.is_near(&old.finding.occurrence)
                && (hosts.is_empty() || *hosts == incident.culprit_hosts)
        });
        let is_suspect = ["cuda_error", "non_finite"].contains(&incident.kind.as_str())
            && incident.culprit_hosts.len() == 1
            && has_come_before
            && finding.skip.is_none()
            && self.swapped().is_none();
        is_suspect.then_some(incident)
    }

    /// What the keepers begin with after the swap. They count from the last of so many commits.
    pub fn after_a_swap(&self, commits: u64) -> Self {
        let open = self.open.clone().map(|failure| Failure { is_swapped: true, ..failure });
        let mut unpassed: Vec<_> = self.unpassed.iter().cloned().chain(open).collect();
        for Failure { finding, .. } in &mut unpassed {
            finding.occurrence.progress = finding.occurrence.progress.counted_from(commits);
        }
        let earlier_commits = self.earlier_commits.map(|earlier| earlier + commits);
        Self { earlier_commits, unpassed, open: None }
    }

    /// The fault for which hosts have swapped places, until the job has got past it.
    pub fn swapped(&self) -> Option<(&Incident, Progress)> {
        let failure = self.unpassed.iter().find(|failure| failure.is_swapped)?;
        Some((&failure.report.1, failure.finding.occurrence.progress))
    }

    /// The same fault's incident, if this is another occurrence of it.
    pub fn before_the_swap(&self, occurrence: &Occurrence) -> Option<&Incident> {
        let mut alike = self.alike(occurrence).into_iter().map(|index| &self.unpassed[index]);
        alike.find(|failure| failure.is_swapped).map(|failure| &*failure.report.1)
    }

    /// Changes an incident whose replay is under way. It is written with its verdict.
    pub fn amend(&mut self, name: &str, change: impl FnOnce(&mut Incident)) {
        if let Some(failure) = self.unpassed.iter_mut().find(|failure| failure.report.0 == name) {
            change(&mut failure.report.1);
            // Its replay has passed after all.
            failure.has_recurred = false;
        }
    }

    /// The job goes on past this fault, with that verdict. Returns its incident if that is news.
    pub fn close(&mut self, name: &str, verdict: Replay) -> Option<Report> {
        let index = self.unpassed.iter().position(|failure| failure.report.0 == name)?;
        self.unpassed.remove(index).give(verdict)
    }

    /// So many commits have counted. Returns the incidents that have changed.
    pub fn note_commits(&mut self, commits: u64) -> Vec<Report> {
        let is_passed = |failure: &mut Failure| failure.commits() < commits;
        let passed =
            self.unpassed.extract_if(.., is_passed).filter(|failure| !failure.has_recurred);
        passed.filter_map(|mut failure| failure.give(Replay::Passed)).collect()
    }
}

impl Failure {
    /// How many came before it, at the most.
    fn commits(&self) -> u64 {
        self.finding.occurrence.progress.furthest().0
    }

    /// Says whether that is news.
    fn learn(&mut self, launch: &str) -> bool {
        let is_news = self.finding.occurrence.launch.replace(launch.to_owned()).is_none();
        if is_news {
            self.report.1.summary += &format!("; the replay shows that it was in {launch}");
            self.report.1.origin = Some(Origin::Compute);
            self.report.1.details.retain(|detail| !detail.starts_with("Origin unknown"));
        }
        is_news
    }

    /// Returns the report if that is news.
    fn give(&mut self, verdict: Replay) -> Option<Report> {
        (self.report.1.replay.replace(verdict) != Some(verdict)).then(|| self.report.clone())
    }
}
