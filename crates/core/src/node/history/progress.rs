//! How far the run has come, and how fast it goes.

use crate::types::commit::CommitId;

/// The rate is taken over one to two times as many seconds.
const RATE_WINDOW: f64 = 30.0;
/// A commit that is saved is never this many gaps in the numbering old.
const MOST_ANCHORS: usize = 64;

#[derive(Clone, Copy)]
struct Mark {
    commit: u64,
    unix_time: f64,
}

#[derive(Default)]
pub(in crate::node) struct Progress {
    commit: Option<u64>,
    committed_at: Option<f64>,
    /// Two commits of this attempt, the older first.
    window: Option<[Mark; 2]>,
    /// Commits with their numbers in the run. Those that follow one are numbered on from it.
    anchors: Vec<(CommitId, u64)>,
}

impl Progress {
    /// How many commits have counted over the whole run. `None` until there is a `State`.
    pub fn commit(&self) -> Option<u64> {
        self.commit
    }

    pub fn committed_at(&self) -> Option<f64> {
        self.committed_at
    }

    pub fn resume(&mut self, commit: u64) {
        (self.commit, self.window) = (Some(commit), None);
    }

    pub fn note_commit(&mut self, commit_id: CommitId, commit: u64, unix_time: f64) {
        (self.commit, self.committed_at) = (Some(commit), Some(unix_time));
        let mark = Mark { commit, unix_time };
        let window = self.window.get_or_insert([mark; 2]);
        if unix_time - window[1].unix_time >= RATE_WINDOW {
            *window = [window[1], mark];
        }
        if self.number_of(commit_id) != Some(commit) {
            self.anchors.drain(..self.anchors.len().saturating_sub(MOST_ANCHORS));
            self.anchors.push((commit_id, commit));
        }
    }

    pub fn number_of(&self, commit_id: CommitId) -> Option<u64> {
        let (anchor, number) = self.anchors.iter().rfind(|(anchor, _)| *anchor <= commit_id)?;
        let is_same_series =
            (anchor.round, anchor.generation) == (commit_id.round, commit_id.generation);
        is_same_series.then(|| number + commit_id.count - anchor.count)
    }

    /// In commits a second. It falls once the next commit is overdue.
    pub fn rate(&self, unix_time: f64) -> Option<f64> {
        let [first, _] = self.window?;
        let commits = self.commit?.saturating_sub(first.commit) as f64;
        let taken = self.committed_at? - first.unix_time;
        (commits > 0.0 && taken > 0.0)
            .then(|| commits / taken.max(unix_time - first.unix_time - taken / commits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(round: u32, count: u64) -> CommitId {
        CommitId { round, generation: 0, count }
    }

    #[test]
    fn the_rate_follows_the_last_minute_and_falls_in_a_hang() {
        let mut progress = Progress::default();
        progress.note_commit(id(0, 1), 1, 0.0);
        assert_eq!(progress.rate(5.0), None);
        for commit in 2..200 {
            progress.note_commit(id(0, commit), commit, 1000.0 + 2.0 * commit as f64);
        }
        assert_eq!(progress.rate(1399.0), Some(0.5));
        assert!(progress.rate(2000.0).is_some_and(|rate| rate < 0.05));
    }

    #[test]
    fn an_older_commit_keeps_its_number_across_void_commits_and_restarts() {
        let commits = [(id(0, 1), 41), (id(0, 2), 42), (id(0, 4), 43), (id(1, 1), 44)];
        let mut progress = Progress::default();
        for (commit_id, number) in commits {
            progress.note_commit(commit_id, number, 0.0);
        }
        for (commit_id, number) in commits {
            assert_eq!(progress.number_of(commit_id), Some(number));
        }
    }
}
