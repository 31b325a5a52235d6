//! One keeper's mind: what it knows of its worker and its neighbours, and what it does next.
//!
//! Call [`Node::advance`] with the time, then [`Node::handle`] for each event, then
//! [`Node::poll`], and carry out the actions that it returns.

mod activity;
mod checks;
mod commits;
mod ending;
mod fault;
mod gossip;
mod latecomers;
mod moment;
mod queries;
mod restart;
mod saves;
mod stalls;
mod timeouts;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::detect::doubts::Doubts;
use crate::detect::journal::Journal;
use crate::detect::judge::Judge;
use crate::detect::links::{Identity, Links, Obstacle, Peer};
use crate::detect::query::Query;
use crate::detect::tally::Tallies;
use crate::protocol::peer_message::{Message, QueryId, Question, SaveError};
use crate::protocol::status::{Status, WaitRatio};
use crate::protocol::view::Lost;
use crate::protocol::worker_message::{FaultNumber, FromWorker, ToWorker};
use crate::recovery::{Commits, LastSave, Preemption, Restarts, Saves};
use crate::types::cause::{Exit, is_stop_signal};
use crate::types::commit::Slot;
use crate::types::config::JobConfig;
use crate::types::incident::Incident;
use crate::types::ranks::Rank;
use crate::types::stack::{Stack, StackSample};
use crate::types::timers;

use fault::Fault;
use worker::Worker;

const SIGTERM: i32 = 15;

#[derive(Debug)]
pub enum Event {
    /// The worker has learnt its true rank, and its neighbours can link up.
    Joined {
        rank: Rank,
        world_size: u32,
    },
    Linked(Peer),
    /// The neighbour's keeper has gone. A link that only breaks is silent until it is back.
    Unlinked(Rank),
    Obstructed(Obstacle),
    Heard(Rank, Message),
    Worker(FromWorker),
    /// How long the worker's heartbeat has stood still, and whether a debugger holds it.
    Pulse {
        silent: Duration,
        traced: bool,
    },
    /// The answer to [`Action::MeasureUsage`]: whether anything has worked since the last.
    Usage {
        busy: bool,
    },
    /// The answer to [`Action::FindLatecomers`].
    Latecomers(Vec<(Rank, Stack)>),
    /// The answer to [`Action::Look`].
    Sampled(StackSample),
    /// The worker is dying. Its exit is known here, or later.
    Dying {
        exit: Option<Exit>,
        out_of_memory: bool,
    },
    /// The worker is gone and its memory is freed.
    Reaped {
        exit: Exit,
        out_of_memory: bool,
    },
    /// The keeper received this signal.
    Signalled(i32),
    LauncherDied,
    /// The seal of [`Node::awaited_seal`] is in its slot.
    Sealed,
    /// The answer to [`Action::Save`], with the error if it failed.
    SaverEnded(Option<SaveError>),
    /// Asks for an [`Action::Status`].
    StatusWanted,
}

#[derive(Debug)]
pub enum Action {
    Send(Vec<Rank>, Message),
    Tell(ToWorker),
    /// Find out where the worker is, and answer with [`Event::Sampled`].
    Look,
    /// See how much the worker and its descendants do, and answer with [`Event::Usage`].
    MeasureUsage,
    /// Ask the job's keepers on this host that have not joined where their workers are.
    FindLatecomers,
    /// SIGTERM to the worker.
    Terminate,
    /// SIGKILL to the worker and its descendants.
    Kill,
    Warn(String),
    Say(String),
    /// Write the incident, print its verdict if `announce`, and run the user's command if `page`.
    Report {
        name: String,
        incident: Box<Incident>,
        announce: bool,
        page: bool,
    },
    /// Start a new worker, and give it [`Node::welcome`].
    Restart,
    /// Start a saver, in place of one that is still running.
    Save {
        slot: Slot,
        number: u32,
        /// The job has failed, and this is its last save.
        after_failure: bool,
    },
    StopSaving,
    Status(Status),
    Finish(Outcome),
}

/// How the keeper ends.
#[derive(Debug)]
pub struct Outcome {
    pub exit: Exit,
    /// The job did not end by itself, so no process of it may stay.
    pub sweep: bool,
    /// The last commit belongs in the state folder, and is not there.
    pub unsaved: bool,
    /// The incident that the job failed of, and its file name.
    pub incident: Option<(String, Box<Incident>)>,
}

/// How near the job is to its end, for those who wait for its state folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Running,
    /// It has no commit to save.
    Ending,
    /// It is ending, and may still write a save.
    Saving,
}

/// What is forgotten at a restart, together with the journal.
#[derive(Default)]
struct Attempt {
    worker: Worker,
    tallies: Tallies,
    doubts: Doubts,
    wait_ratio: WaitRatio,

    queries: BTreeMap<QueryId, Query>,
    asking: queries::Asking,
    /// The query that this node will lead next.
    planned: Option<(Time, Question)>,
    judge: Judge,

    fault: Option<Fault>,
    /// The number of the open fault, or else of the next.
    fault_number: FaultNumber,
    /// When the grace began.
    ending_since: Option<Time>,
    last_save: LastSave,
    over: bool,
    finished: bool,
}

/// All but `journal` and `attempt` lasts as long as the job.
pub struct Node {
    /// The calls of this attempt's worker.
    pub journal: Journal,
    attempt: Attempt,

    identity: Identity,
    rank: Rank,
    world_size: u32,
    joined: bool,
    config: JobConfig,
    /// The config is rank 0's.
    config_agreed: bool,

    now: Time,
    unix_time: f64,
    actions: Vec<Action>,
    told_to_stop_at: Option<Time>,
    orphaned_at: Option<Time>,

    links: Links,
    pace: gossip::Pace,
    /// The latest query of each leader that passed through here.
    query_ids: BTreeMap<Rank, u64>,
    decisions: BTreeMap<Rank, u64>,
    warned: BTreeSet<String>,

    commits: Commits,
    saves: Saves,
    preemption: Preemption,
    restarts: Restarts,
}

impl Node {
    /// `me.rank` and `world_size` are guesses until [`Event::Joined`].
    pub fn new(me: Peer, world_size: u32, config: JobConfig) -> Self {
        let (rank, identity) = me.split();
        Self {
            journal: Journal::default(),
            attempt: Attempt::default(),
            identity,
            rank,
            world_size,
            joined: false,
            config,
            config_agreed: false,
            now: Time::ZERO,
            unix_time: 0.0,
            actions: Vec::new(),
            told_to_stop_at: None,
            orphaned_at: None,
            links: Links::default(),
            pace: gossip::Pace::default(),
            query_ids: BTreeMap::new(),
            decisions: BTreeMap::new(),
            warned: BTreeSet::new(),
            commits: Commits::default(),
            saves: Saves::default(),
            preemption: Preemption::default(),
            restarts: Restarts::default(),
        }
    }

    fn begin_attempt(&mut self) {
        (self.journal, self.attempt) = Default::default();
        // The order to stop has crossed the order to restart.
        if self.is_stopping() {
            self.orphaned_at = Some(self.now);
        }
    }

    pub fn config(&self) -> &JobConfig {
        &self.config
    }

    pub fn world_size(&self) -> u32 {
        self.world_size
    }

    pub fn me(&self) -> Peer {
        Peer::new(self.rank, &self.identity)
    }

    pub fn has_joined(&self) -> bool {
        self.joined
    }

    pub fn advance(&mut self, now: Time, unix_time: f64) {
        (self.now, self.unix_time) = (now, unix_time);
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Joined { rank, world_size } => {
                (self.rank, self.world_size, self.joined) = (rank, world_size, true);
                self.config_agreed |= rank == 0;
            }
            Event::Linked(peer) => self.link(peer),
            Event::Unlinked(rank) => self.unlink(rank, Lost::Closed),
            Event::Obstructed(obstacle) => self.pace.obstacle = Some(obstacle),
            Event::Heard(rank, message) => self.hear(rank, message),
            Event::Worker(message) => {
                if message == FromWorker::Exiting {
                    self.hold_exit();
                }
                self.hear_worker(message);
            }
            Event::Pulse { silent, traced } => self.note_pulse(silent, traced),
            Event::Usage { busy } => self.note_usage(busy),
            Event::Latecomers(found) => self.attempt.worker.latecomers.found = found,
            Event::Sampled(stack_sample) => self.sampled(stack_sample),
            Event::Dying { exit, out_of_memory } => {
                self.worker_dies(
                    exit.map(|exit| self.attempt.last_save.own_exit(exit)),
                    out_of_memory,
                );
            }
            Event::Reaped { exit, out_of_memory } => {
                self.worker_dies(Some(self.attempt.last_save.own_exit(exit)), out_of_memory);
                self.attempt.worker.reaped_at = Some(self.now);
                self.ask();
            }
            Event::Signalled(signal) if is_stop_signal(signal) => {
                self.told_to_stop_at = Some(self.now);
                if signal == SIGTERM {
                    self.note_sigterm();
                }
            }
            Event::Signalled(_) => {}
            Event::LauncherDied => self.lose_launcher(),
            Event::Sealed => self.seal(),
            Event::SaverEnded(error) => self.saver_ends(error),
            Event::StatusWanted => self.query_for_status(),
        }
    }

    /// Does what is due, and returns everything that there is to do.
    pub fn poll(&mut self) -> Vec<Action> {
        if self.attempt.over && !self.attempt.finished {
            self.finish_if_due();
        }
        if !self.attempt.finished {
            self.tell_worker_if_due();
            self.gossip_if_due();
            self.raise_held_claim();
            self.ask_if_worried();
            self.run_queries();
            self.save_if_due();
            self.release_exit_if_due();
            self.sample_wait_ratio();
            self.measure_usage_if_due();
            self.find_latecomers_if_due();
            self.end_worker_if_due();
            self.finish_if_due();
        }
        std::mem::take(&mut self.actions)
    }

    /// How long the keeper may sleep if no event comes.
    pub fn patience(&self) -> Duration {
        let busy = !self.attempt.queries.is_empty()
            || self.attempt.planned.is_some()
            || self.attempt.worker.held.is_some();
        match &self.attempt.fault {
            Some(fault) if !fault.is_told() => timers::URGENT_TICK,
            _ if self.commits.is_copying() && self.attempt.worker.exit.is_none() => {
                timers::URGENT_TICK
            }
            _ if busy => timers::BUSY_TICK,
            _ => timers::TICK,
        }
    }

    fn since(&self, then: Time) -> Duration {
        self.now.saturating_sub(then)
    }

    fn tell(&mut self, message: ToWorker) {
        self.actions.push(Action::Tell(message));
    }
}
