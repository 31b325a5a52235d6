//! When the job may use its state folder, and what it tells those who wait for it to leave.

use rankwatch_core::node::Stage;
use rankwatch_core::protocol::worker_message::ToWorker;
use rankwatch_core::types::incident::Incident;

use super::{Keeper, News};
use crate::job;
use crate::lock::{self, Lock, Role};
use crate::reporting::reporter::Task;
use crate::sys::signals;

/// The kinds of incident in which a keeper may have left its lease behind.
const LOSSES: [&str; 2] = ["unreachable", "died"];

pub(super) enum Turn {
    NotAsked,
    Awaited,
    /// Rank 0 gets a lock, and later the keeper that holds its copy. An error says who has the
    /// folder.
    Decided(Result<Option<Lock>, String>),
}

impl Keeper {
    /// For a keeper that has yet to start its worker. Most launchers have told it its rank.
    pub(super) fn await_turn_early(&mut self) -> Result<(), String> {
        let (Some(folder), Some(rank)) = (&self.state_dir, job::number("RANK")) else {
            return Ok(());
        };
        let role = if rank == 0 { Role::Holder } else { Role::EarlyReader };
        let job = &self.node.config().job;
        let lock = lock::await_turn(folder, job, role, signals::exit_if_told_to_stop)?;
        self.turn = Turn::Decided(Ok(lock));
        Ok(())
    }

    /// The worker is making its State, and waits for the answer.
    pub(super) fn ask_for_turn(&mut self) {
        let (Some(folder), Turn::NotAsked) = (self.state_dir.clone(), &self.turn) else {
            return self.tell_turn();
        };
        let role = if self.node.me().rank == 0 { Role::Holder } else { Role::Reader };
        let (post, job) = (self.news_sender(), self.node.config().job.clone());
        let wait = move || post(News::Turn(lock::await_turn(&folder, &job, role, || {})));
        self.turn = Turn::Awaited;
        if let Err(error) = std::thread::Builder::new().spawn(wait) {
            self.reporter.submit(Task::Warn(format!("cannot lock the state folder: {error}")));
            self.take_turn(Ok(None));
        }
    }

    pub(super) fn take_turn(&mut self, decision: Result<Option<Lock>, String>) {
        self.turn = Turn::Decided(decision);
        self.tell_turn();
    }

    fn tell_turn(&mut self) {
        let answer = match &self.turn {
            Turn::Awaited => return,
            Turn::Decided(Err(refusal)) => Err(refusal.clone()),
            Turn::NotAsked | Turn::Decided(Ok(_)) => Ok(()),
        };
        self.worker.tell(&ToWorker::StateDir(answer));
    }

    pub(super) fn lease_id(&self) -> Option<String> {
        match &self.turn {
            Turn::Decided(Ok(Some(lock))) => Some(lock.lease_id.clone()),
            _ => None,
        }
    }

    /// If rank 0's host is lost, its saver runs here.
    fn stand_in_for_rank_0(&mut self) {
        if let (Some(folder), Turn::Decided(Ok(lock @ None))) = (&self.state_dir, &mut self.turn)
            && self.node.kept_commit().is_some_and(|kept| self.node.held_of(kept).contains(0))
        {
            // With no thread for it, this is tried again.
            *lock = Lock::stand_in(folder, &self.node.config().job).ok();
        }
    }

    /// The next job may have the folder once nothing of this one writes there.
    pub(super) fn leave_state_dir(&mut self, incident: Option<&Incident>) {
        let is_loss = incident.is_some_and(|incident| LOSSES.contains(&incident.kind.as_str()));
        if let Turn::Decided(Ok(Some(lock))) = std::mem::replace(&mut self.turn, Turn::NotAsked)
            && is_loss
        {
            lock.leave_after_a_loss();
        }
    }

    pub(super) fn publish_stage(&mut self) {
        self.stand_in_for_rank_0();
        let stage = self.node.stage();
        let mut detached = None;
        for saver in self.savers.iter_mut().filter(|_| self.node.is_on_notice()) {
            saver.detach();
            let fork_server = self.fork_server.as_ref().map(|fork_server| fork_server.pid);
            detached = detached.or(saver.pid).or(fork_server);
        }
        if let Turn::Decided(Ok(Some(lock))) = &mut self.turn {
            lock.tell(if self.node.me().rank == 0 { stage } else { Stage::Saving }, detached);
        }
        if let Some(link) = &mut self.launch_line {
            link.tell_stage(stage);
        }
    }
}
