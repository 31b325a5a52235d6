//! What one keeper knows of its worker and its neighbours, and what it does next.
//!
//! Call [`Node::advance`] with the time, then [`Node::handle`] for each event, then
//! [`Node::poll`], and carry out the actions that it returns.

mod activity;
mod checks;
mod commits;
mod copies;
mod ending;
mod events;
mod fault;
mod gossip;
mod health;
pub mod history;
mod hosts;
mod lag;
mod latecomers;
mod moment;
mod queries;
mod replay;
mod replicas;
mod request;
mod restart;
mod saves;
mod stalls;
mod standby;
mod status;
mod stragglers;
mod swap;
mod timeouts;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::Time;
use crate::detect::auto_timeout::AutoTimeout;
use crate::detect::doubts::Doubts;
use crate::detect::journal::Journal;
use crate::detect::judge::Judge;
use crate::detect::links::{Identity, Links, Peer};
use crate::detect::query::Query;
use crate::detect::stragglers::Search;
use crate::detect::tally::Tallies;
use crate::protocol::peer_message::{QueryId, Question};
use crate::protocol::status::WaitRatio;
use crate::protocol::view::Lost;
use crate::protocol::worker_message::{FaultNumber, FromWorker, ToWorker};
use crate::recovery::{
    Commits, Copies, LastSave, Preemption, Replicas, Request, Restarts, Saves, Standby,
};
use crate::types::cause::is_stop_signal;
use crate::types::config::JobConfig;
use crate::types::ranks::Rank;
use crate::types::timers;

pub use events::{Action, Event, Outcome, SaveTask, Stage};
use fault::Fault;
pub use status::Figures;
use worker::Worker;

const SIGTERM: i32 = 15;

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
    steps: replay::Steps,
    told_of_lag: lag::Told,
    last_save: LastSave,
    health: health::Health,
    grouping: hosts::Grouping,
    request: Request,
    standby: Standby,
    waits: stragglers::Gathering,
    /// When the workers stopped at a commit, for a host to join or for a restart.
    stopped_at: Option<Time>,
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
    auto_timeout: AutoTimeout,
    stragglers: Search,

    commits: Commits,
    replicas: Replicas,
    copies: Copies,
    saves: Saves,
    preemption: Preemption,
    restarts: Restarts,
    /// The round in which a user has asked this keeper for a restart, until that has had its end.
    asked_to_restart_in: Option<u32>,
    history: history::History,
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
            auto_timeout: AutoTimeout::default(),
            stragglers: Search::default(),
            commits: Commits::default(),
            replicas: Replicas::default(),
            copies: Copies::default(),
            saves: Saves::default(),
            preemption: Preemption::default(),
            restarts: Restarts::default(),
            asked_to_restart_in: None,
            history: history::History::default(),
        }
    }

    fn begin_attempt(&mut self) {
        self.replicas.begin_attempt(self.open_divergence());
        let health = self.attempt.health.after_a_restart();
        let told_of_lag = self.lag_at_start();
        (self.journal, self.attempt) =
            (Journal::default(), Attempt { health, told_of_lag, ..Attempt::default() });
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
                self.history.hear_worker(&message);
                self.hear_worker(message);
            }
            Event::Pulse { silent, traced } => self.note_pulse(silent, traced),
            Event::Usage { busy, storing } => self.note_usage(busy, storing),
            Event::Latecomers(found) => self.attempt.worker.latecomers.note_found(found),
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
            Event::Digested(commit_id, digests) => self.note_digests(commit_id, digests),
            Event::SlotsReady(slots) => self.copies.set_slots(slots),
            Event::Copied(commit_id) => self.confirm_copy(self.rank, commit_id),
            Event::Holding(commit_id, rank) => self.copies.hold(commit_id, rank),
            Event::SaverEnded(rank, error) => self.saver_ends(rank, error),
            Event::HostChecked(finding) => self.note_health(finding),
            Event::Throttling(clauses) => self.note_throttling(clauses),
            Event::PortFound(port) => self.hear_of_standbys(None, Some(port)),
            Event::StandbyLost(why) => self.lose_standby(&why),
            Event::GrowWanted => self.grow(None),
            Event::RegroupRefused => self.note_refusal_to_regroup(),
            Event::StatusWanted => self.query_for_status(true),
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
            self.raise_if_unhealthy();
            self.ask_if_worried();
            self.run_queries();
            self.follow_commits();
            self.offload_if_due();
            self.copy_if_due();
            self.save_if_due();
            self.release_exit_if_due();
            self.follow_request();
            self.sample_wait_ratio();
            self.look_for_stragglers();
            self.measure_usage_if_due();
            self.find_latecomers_if_due();
            self.end_worker_if_due();
            self.finish_if_due();
        }
        self.keep_history();
        std::mem::take(&mut self.actions)
    }

    /// How long the keeper may sleep if no event comes.
    pub fn longest_sleep(&self) -> Duration {
        let busy = !self.attempt.queries.is_empty()
            || self.attempt.planned.is_some()
            || self.attempt.worker.held.is_some();
        let tick = match &self.attempt.fault {
            Some(fault) if !fault.is_told() => timers::URGENT_TICK,
            _ if self.commits.is_copying() && self.attempt.worker.exit.is_none() => {
                timers::URGENT_TICK
            }
            _ if busy => timers::BUSY_TICK,
            _ => timers::TICK,
        };
        tick.min(self.next_sample_in())
    }

    fn since(&self, then: Time) -> Duration {
        self.now.saturating_sub(then)
    }

    fn tell(&mut self, message: ToWorker) {
        self.actions.push(Action::Tell(message));
    }
}
