//! The savers of one save: this rank's, and one for each lost rank whose copy is here.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::node::{Event, SaveTask};
use rankwatch_core::protocol::peer_message::SaveError;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::ranks::Rank;
use serde_json::json;

use super::log::HandleLogged;
use super::{Keeper, News};
use crate::processes::fork_server::Role;
use crate::processes::saver::Saver;
use crate::sys::or_log::OrLog;

/// How long a detached saver may outlive its keeper, if the grace has no end.
const LONGEST_ORPHAN: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Savers {
    task: Option<SaveTask>,
    /// In the order in which the fork server makes them.
    running: Vec<Saver>,
    /// Children that ended while a saver's id was not known. A detached saver does not wait for the
    /// fork server's answer, so it can be done before that comes.
    unclaimed: Vec<(Pid, Exit)>,
}

impl Savers {
    pub fn iter(&self) -> impl Iterator<Item = &Saver> {
        self.running.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Saver> {
        self.running.iter_mut()
    }

    pub fn has_unborn(&self) -> bool {
        self.iter().any(|saver| saver.pid.is_none())
    }

    fn take(&mut self, is_meant: impl FnMut(&mut Saver) -> bool) -> Option<Saver> {
        let index = self.running.iter_mut().position(is_meant)?;
        Some(self.running.remove(index))
    }
}

impl Keeper {
    pub(super) fn start_savers(&mut self, task: SaveTask) {
        let (number, commit_id, also_for) = (task.number, task.commit_id, task.also_for.clone());
        let own = self.memory.slot(task.slot);
        self.savers = Savers { task: Some(task), ..Savers::default() };
        self.start_saver(number, self.node.me().rank, own);
        for rank in also_for.iter() {
            let (rebuild, post) = (self.copies.rebuilder(commit_id, rank), self.news_sender());
            let work = move || post(News::Rebuilt { number, rank, slot: rebuild() });
            if let Err(error) = std::thread::Builder::new().spawn(work) {
                self.lose_saver(rank, &error.to_string());
            }
        }
    }

    /// This rank's part of a commit, and each that it holds for another. It takes a while.
    pub(super) fn whole_slots(&self, commit_id: CommitId) -> Vec<(Rank, File)> {
        let own = self.node.slot_of(commit_id).map(|slot| self.memory.image(slot)?.into_whole());
        let own = own.map(|slot| (self.node.me().rank, slot));
        let held = self.node.held_of(commit_id);
        let rebuilt = held.iter().map(|rank| (rank, self.copies.rebuilder(commit_id, rank)()));
        let slots = own.into_iter().chain(rebuilt);
        let mut whole = Vec::new();
        for (rank, slot) in slots {
            slot.map(|slot| whole.push((rank, slot))).or_log("hand a slot over");
        }
        whole
    }

    /// Does nothing if that save is over.
    pub(super) fn start_saver(&mut self, number: u32, rank: Rank, slot: io::Result<File>) {
        let Some(task) = self.savers.task.as_ref().filter(|task| task.number == number) else {
            return;
        };
        let Some(folder) = &self.state_dir else {
            return self.lose_saver(rank, "there is no --state-dir");
        };
        let config = self.node.config();
        let (job, attempt) = (&config.job, self.node.first_attempt());
        let side = if task.leader == 0 { String::new() } else { format!("-{}", task.leader) };
        let timeout = config.grace.unwrap_or(LONGEST_ORPHAN).as_secs_f64();
        let order = json!({"lifeline": {"timeout": timeout, "lease": self.lease_id()}, "save": {
            "folder": folder.as_os_str().as_bytes(),
            "rank": rank,
            "world_size": self.node.world_size(),
            "job": job,
            "keep": config.keep_saves,
            "after_failure": task.after_failure,
            "name": format!("{job}-{attempt}-{number}{side}"),
        }});
        let started = slot.and_then(|slot| {
            let pool = self.memory.pool.iter().map(|pool| pool.memory.try_clone());
            let files = [Ok(slot)].into_iter().chain(pool).collect::<io::Result<_>>()?;
            let (saver, socket) = Saver::new(number, rank, files)?;
            self.fork_server()?.order(Role::Saver(number), &order, &socket)?;
            Ok(saver)
        });
        match started {
            Ok(saver) => self.savers.running.push(saver),
            Err(error) => self.lose_saver(rank, &error.to_string()),
        }
    }

    fn lose_saver(&mut self, rank: Rank, why: &str) {
        let error = SaveError { text: why.to_owned(), lost_saver: true };
        self.node.handle_logged(Event::SaverEnded(rank, Some(error)));
    }

    /// A saver that is not wanted any more finds its socket closed.
    pub(super) fn take_up_saver(&mut self, number: u32, pid: Option<Pid>) {
        let is_next = |saver: &mut Saver| saver.number == number && saver.pid.is_none();
        match pid {
            Some(pid) => {
                let next = self.savers.iter_mut().find_map(|saver| is_next(saver).then_some(saver));
                next.into_iter().for_each(|saver| saver.release(pid));
                let ended = self.savers.unclaimed.iter().position(|(child, _)| *child == pid);
                if let Some(index) = ended {
                    let (_, exit) = self.savers.unclaimed.swap_remove(index);
                    self.reap_saver(pid, exit);
                }
            }
            None => {
                if let Some(saver) = self.savers.take(is_next) {
                    self.lose_saver(saver.rank, "no saver could start");
                }
            }
        }
    }

    pub(super) fn drop_frozen_saver(&mut self) {
        let (now, limit) = (self.now, self.node.config().unresponsive);
        if let Some(saver) = self.savers.take(|saver| saver.is_frozen(now, limit)) {
            self.lose_saver(saver.rank, "the saver was frozen");
        }
    }

    /// Says whether that child is known to have been a saver.
    pub(super) fn reap_saver(&mut self, pid: Pid, exit: Exit) -> bool {
        let Some(saver) = self.savers.take(|saver| saver.pid == Some(pid)) else {
            if self.savers.has_unborn() {
                self.savers.unclaimed.push((pid, exit));
            }
            return false;
        };
        self.node.handle_logged(Event::SaverEnded(saver.rank, saver.error(exit)));
        true
    }
}
