//! Answers `rankwatch status`, and gives the figures for the metrics.

use std::collections::BTreeMap;

use crate::protocol::census::Vitals;
use crate::protocol::peer_message::Question;
use crate::protocol::status::{self, Status};
use crate::protocol::view::JobView;
use crate::types::ranks::RankSet;

use super::history::Spent;
use super::{Action, Node};

/// What a keeper knows of the whole job without a query. Times are seconds since 1970.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub world_size: u32,
    pub spent: Spent,
    /// How many commits have counted under these keepers.
    pub commits: u64,
    /// And over the whole run.
    pub commit: Option<u64>,
    pub committed_at: Option<f64>,
    pub saved_at: Option<f64>,
    pub faults: BTreeMap<String, u64>,
    /// How many warm restarts these keepers have made, the free ones too.
    pub restarts: u32,
    pub restarts_left: u32,
    pub host_lag: Option<u64>,
    pub copy_lag: Option<u64>,
}

impl Node {
    pub fn note_vitals(&mut self, vitals: Vitals) {
        self.history.vitals = vitals;
    }

    /// When the save was made that this job found in its state folder.
    pub fn note_earlier_save(&mut self, unix_time: f64) {
        self.history.saved_at.get_or_insert(unix_time);
    }

    /// Asks for an [`Action::Census`], which looks at no worker. Says whether one may come: a
    /// verdict is not to wait for it.
    pub fn ask_for_census(&mut self) -> bool {
        let is_calm = self.attempt.fault.is_none() && self.attempt.worker.exit.is_none();
        if is_calm {
            self.query_for_status(false);
        }
        is_calm
    }

    pub fn figures(&self) -> Figures {
        Figures {
            world_size: self.world_size,
            spent: self.history.ledger.spent(),
            commits: self.commits.counted(),
            commit: self.history.progress.commit(),
            committed_at: self.history.progress.committed_at(),
            saved_at: self.history.saved_at,
            faults: self.history.faults.clone(),
            restarts: self.restarts.round(),
            restarts_left: self.config.restarts.saturating_sub(self.config.restarts_used),
            host_lag: self.host_lag(),
            copy_lag: self.copy_lag(),
        }
    }

    fn age(&self, unix_time: Option<f64>) -> Option<f64> {
        unix_time.map(|then| (self.unix_time - then).max(0.0))
    }

    pub(super) fn draw_for_status(&self, view: &mut JobView) {
        if let Some(percent) = self.attempt.wait_ratio.percent() {
            view.wait_ratios.add(percent, &RankSet::one(self.rank));
        }
        view.census.ranks.insert(self.rank, (self.identity.host.clone(), self.history.vitals));
        view.census.save_age = self.age(self.history.saved_at);
    }

    pub(super) fn answer_status(&mut self, question: Question, view: JobView) {
        if !question.look {
            return self.actions.push(Action::Census(view.census));
        }
        let progress = &self.history.progress;
        self.actions.push(Action::Status(Status {
            job: self.config.job.clone(),
            attempt: self.config.attempt,
            world_size: self.world_size,
            commit: progress.commit(),
            commit_rate: progress.rate(self.unix_time),
            commit_age: self.age(progress.committed_at()),
            save_age: view.census.save_age,
            host_lag: self.host_lag(),
            copy_lag: self.copy_lag(),
            restarts_used: self.config.restarts_used,
            restarts_allowed: self.config.restarts,
            standbys: status::standbys(&view),
            fault: self.attempt.fault.as_ref().map(|fault| fault.alarm.claim.headline()),
            late: status::late(&view),
            cohorts: status::cohorts(&view, self.world_size),
        }));
    }
}
