//! The keeper's part in a new grouping of hosts: it hands its slots to the agent, and does as told.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use rankwatch_core::Replays;
use rankwatch_core::Time;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::peer_message::{Regroup, RegroupReason};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::config::JobConfig;

use super::log::HandleLogged;
use super::savers::Savers;
use super::state_dir::Turn;
use super::{Keeper, LOCAL};
use crate::agent::{Agent, Carried, News, Order, Progress, Seat, Status};
use crate::reporting::reporter::Task;
use crate::sys::children;
use crate::sys::or_log::OrLog;

/// The agent's own waits add up to less.
const LONGEST_ANSWER: Duration = Duration::from_secs(400);

#[derive(Default)]
pub(super) struct Regrouping {
    agent: Option<Agent>,
    carried: Option<Carried>,
    /// What the agent has changed since the fork server was started.
    pub variables: BTreeMap<String, Option<String>>,
    pub has_state: bool,
    told: Option<Status>,
    asked_at: Option<Time>,
    /// What the next keeper must know, if the hosts swap places.
    replays: Option<Replays>,
    is_refused: bool,
}

impl Regrouping {
    /// The process must have one thread.
    pub fn new(agent: Option<Agent>, config: &mut JobConfig) -> io::Result<Self> {
        let carried = if agent.is_some() { Carried::find()? } else { None };
        config.elastic = agent.is_some();
        if let Some(progress) = carried.as_ref().map(|carried| &carried.seat.progress) {
            (config.attempt, config.restarts_used) = (progress.attempt, progress.restarts_used);
            if !progress.job.is_empty() {
                config.job.clone_from(&progress.job);
            }
        }
        Ok(Self { agent, carried, ..Self::default() })
    }
}

impl Keeper {
    /// Takes back what this process had before its new seat, which may be a fork server.
    pub(super) fn meet_agent(&mut self) -> io::Result<()> {
        let Some(agent) = &self.regrouping.agent else { return Ok(()) };
        let poll = (self.poll.registry(), LOCAL);
        agent.register(poll)?;
        if let Some(mut carried) = self.regrouping.carried.take() {
            carried
                .take_replays()?
                .into_iter()
                .for_each(|replays| self.node.resume_replays(replays));
            let seat;
            (seat, self.memory.imports, self.fork_server) = carried.unpack(poll)?;
            self.regrouping.variables = seat.variables;
        }
        agent.tell(&News::Notes, Some(&self.memory.imports));
        Ok(())
    }

    pub(super) fn ask_to_regroup(&mut self, regroup: Regroup) {
        if self.regrouping.agent.is_none() || self.regrouping.is_refused {
            return self.node.handle_logged(Event::RegroupRefused);
        }
        self.tell_agent_the_status();
        let slots = regroup.commit_id.map(|commit_id| self.whole_slots(commit_id));
        let Some(agent) = &self.regrouping.agent else { return };
        for (rank, slot) in slots.unwrap_or_default() {
            agent.tell(&News::Slot { rank }, Some(&slot));
        }
        agent.tell(&News::Compiled, Some(&self.memory.compiled));
        let name = |CommitId { round, generation, count }| format!("{round}-{generation}-{count}");
        let request = News::Regroup {
            reason: regroup.reason,
            leaving: &regroup.leaving,
            suspects: &regroup.suspects,
            commit: regroup.commit_id.map(name),
            restarts_used: regroup.restarts_used,
        };
        agent.tell(&request, None);
        self.regrouping.asked_at = Some(self.now);
        self.regrouping.replays =
            (regroup.reason == RegroupReason::Swap).then(|| self.node.replays_after_a_swap());
    }

    /// Returns how this keeper exits, if it is to.
    pub(super) fn hear_agent(&mut self) -> Option<Exit> {
        while let Some(order) = self.regrouping.agent.as_mut()?.next_order() {
            match order {
                Order::Seat(seat) => return Some(self.take_seat(seat)),
                Order::Leave => {
                    self.stop_working();
                    self.end_children(true);
                    return Some(Exit::Status(1));
                }
                Order::Refuse => self.regrouping.is_refused = true,
                Order::Grow => self.node.handle_logged(Event::GrowWanted),
                Order::Import => {}
            }
        }
        let (regrouping, now) = (&mut self.regrouping, self.now);
        regrouping.is_refused |= regrouping.agent.as_ref()?.has_gone()
            || regrouping.asked_at.is_some_and(|at| now > at + LONGEST_ANSWER);
        if regrouping.is_refused && regrouping.asked_at.take().is_some() {
            self.node.handle_logged(Event::RegroupRefused);
        }
        self.tell_agent_the_status();
        None
    }

    fn tell_agent_the_status(&mut self) {
        let config = self.node.config();
        let status = Status {
            progress: Progress {
                job: config.job.clone(),
                attempt: config.attempt,
                restarts_used: config.restarts_used,
            },
            has_state: self.regrouping.has_state,
            is_safe: self.node.has_safe_commit(),
        };
        if let Some(agent) = &self.regrouping.agent
            && self.regrouping.told.as_ref() != Some(&status)
        {
            agent.tell(&News::Status(&status), None);
            self.regrouping.told = Some(status);
        }
    }

    /// Afterwards nothing of this keeper computes, or writes to the state folder.
    fn stop_working(&mut self) {
        self.savers = Savers::default();
        let processes: Vec<_> =
            self.worker.unreaped().into_iter().chain(self.standbys.pid()).collect();
        self.standbys.discard();
        children::end(&processes);
        self.sentinel.iter_mut().for_each(|sentinel| sentinel.guard(None));
        self.kill_strays();
        self.turn = Turn::NotAsked;
    }

    /// Returns only if it fails.
    fn take_seat(&mut self, seat: Seat) -> Exit {
        self.stop_working();
        let unusable =
            self.fork_server.take_if(|_| self.restarts_are_cold).map(|server| server.pid);
        let sentinel = self.sentinel.take().map(|sentinel| sentinel.pid);
        children::end(&unusable.into_iter().chain(sentinel).collect::<Vec<_>>());
        if unusable.is_some() {
            // The next worker notes its imports anew.
            self.memory.imports.set_len(0).or_log("forget the imports");
        }
        self.reporter.flush();
        self.pager.lock().tell_the_rest();
        if let Some(agent) = &self.regrouping.agent {
            let (imports, fork_server) = (&self.memory.imports, self.fork_server.as_ref());
            let replays = self.regrouping.replays.as_ref();
            let Err(error) =
                seat.take(agent, imports, fork_server, replays, self.signals.inherited);
            self.reporter.submit(Task::Warn(format!("cannot join the new hosts: {error}")));
        }
        self.end_children(true);
        Exit::Status(1)
    }
}
