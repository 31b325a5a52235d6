//! Starts and drops the standbys of `--standby script`.

use crate::protocol::peer_message::Message;
use crate::protocol::replay::ReplayConfig;
use crate::protocol::view::{JobView, Trait};
use crate::protocol::worker_message::{ToWorker, WorkerConfig};
use crate::types::config::JobConfig;
use crate::types::ranks::Rank;

use super::{Action, Node};

impl Node {
    pub(super) fn wants_standby(&self) -> bool {
        let JobConfig { standby_script, sidecar, .. } = self.config;
        standby_script && !sidecar && self.has_restarts_left() && !self.restarts.spares_gpu_memory()
    }

    /// On rank 0, once all ranks have voted that they have room.
    pub(super) fn order_standbys(&mut self) {
        let is_calm = self.attempt.fault.is_none() && !self.is_stopping();
        if is_calm && self.wants_standby() && self.attempt.standby.become_due() {
            self.actions.push(Action::FindPort);
        }
    }

    /// `port` is `None` if they are to be dropped.
    pub(super) fn hear_of_standbys(&mut self, from: Option<Rank>, port: Option<u16>) {
        let (is_news, action) = match port {
            Some(port) => (self.attempt.standby.start(port), Action::StartStandby),
            None => (self.attempt.standby.give_up(), Action::DropStandby),
        };
        if is_news {
            self.flood(from, &Message::Standbys(port));
            self.actions.push(action);
        }
    }

    pub(super) fn lose_standby(&mut self, why: &str) {
        if !self.attempt.standby.is_given_up() && self.warned.insert("standby".to_owned()) {
            self.actions.push(Action::Warn(format!(
                "the standby of rank {} {why}, so the next restart runs the script from the top",
                self.rank
            )));
        }
        self.hear_of_standbys(None, None);
    }

    /// On the leader, before a restart. An edited script must be read anew.
    pub(super) fn choose_standbys(&mut self, view: &JobView) {
        let are_all_there = view.with(Trait::HasStandby).len() == u64::from(self.world_size);
        self.restarts.takes_standbys =
            are_all_there && self.untried_edit().is_none() && !self.restarts.spares_gpu_memory();
    }

    /// The job as the next attempt is likely to have it.
    pub fn next_config(&self) -> JobConfig {
        let JobConfig { attempt, restarts_used, .. } = self.config;
        JobConfig { attempt: attempt + 1, restarts_used: restarts_used + 1, ..self.config.clone() }
    }

    /// For a standby that now runs the script. It gets [`Self::welcome`] too, once it takes over.
    pub fn welcome_standby(&mut self, state_dir: Option<Vec<u8>>) -> ToWorker {
        self.attempt.standby.note_running();
        let config = self.worker_config(state_dir, 0);
        ToWorker::Welcome(WorkerConfig {
            round: config.round + 1,
            // If they are dropped, the workers in their place must not meet their keys.
            epoch: Some(format!("{}.{}.standby", self.config.job, self.config.attempt + 1)),
            store_port: Some(self.attempt.standby.port()),
            is_standby: true,
            checks_settings: false,
            replay: ReplayConfig { commits: 0, non_finite: false, ..config.replay },
            ..config
        })
    }
}
