//! When the job may use its state folder, and what it tells those who wait for it to leave.

use rankwatch_core::protocol::worker_message::ToWorker;

use super::{Keeper, News};
use crate::job;
use crate::lock::{self, Lock, Role};
use crate::reporting::reporter::Task;
use crate::sys::signals;

pub(super) enum Turn {
    NotAsked,
    Awaited,
    /// Only rank 0 gets a lock. An error says who has the folder.
    Decided(Result<Option<Lock>, String>),
}

impl Keeper {
    /// For a keeper that has yet to start its worker. Most launchers have told it its rank.
    pub(super) fn await_turn_early(&mut self) -> Result<(), String> {
        let (Some(folder), Some(rank)) = (&self.state_dir, job::number("RANK")) else {
            return Ok(());
        };
        let role = if rank == 0 { Role::Holder } else { Role::EarlyReader };
        let lock = lock::await_turn(folder, role, signals::exit_if_told_to_stop)?;
        self.turn = Turn::Decided(Ok(lock));
        Ok(())
    }

    /// The worker is making its State, and waits for the answer.
    pub(super) fn ask_for_turn(&mut self) {
        let (Some(folder), Turn::NotAsked) = (self.state_dir.clone(), &self.turn) else {
            return self.tell_turn();
        };
        let role = if self.node.me().rank == 0 { Role::Holder } else { Role::Reader };
        let post = self.news_sender();
        let wait = move || post(News::Turn(lock::await_turn(&folder, role, || {})));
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

    pub(super) fn publish_stage(&mut self) {
        let stage = self.node.stage();
        let mut detached = None;
        for saver in self.savers.iter_mut().filter(|_| self.node.is_on_notice()) {
            saver.detach();
            let fork_server = self.fork_server.as_ref().map(|fork_server| fork_server.pid);
            detached = detached.or(saver.pid).or(fork_server);
        }
        if let Turn::Decided(Ok(Some(lock))) = &mut self.turn {
            lock.tell(stage, detached);
        }
        if let Some(link) = &mut self.launch_line {
            link.tell_stage(stage);
        }
    }
}
