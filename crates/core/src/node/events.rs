//! What goes into a node, and what comes out.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::detect::links::{Obstacle, Peer};
use crate::protocol::census::Census;
use crate::protocol::peer_message::{Message, Regroup, SaveError};
use crate::protocol::restart::RestartNews;
use crate::protocol::status::Status;
use crate::protocol::worker_message::{FromWorker, ToWorker};
use crate::types::cause::Exit;
use crate::types::commit::{CommitId, Slot};
use crate::types::incident::Incident;
use crate::types::ranks::{Rank, RankSet};
use crate::types::stack::{Stack, StackSample};

use super::history::Entry;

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
        /// It has not, but writes a file. Only `--timeout auto` asks.
        storing: bool,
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
    /// The seal of [`Node::awaited_seal`](super::Node::awaited_seal) is in its slot.
    Sealed,
    /// The answer to [`Action::Digest`]: one for each span, or none if the slot cannot be read.
    Digested(CommitId, Vec<u64>),
    /// How many slots have real memory.
    SlotsReady(u8),
    /// The answer to [`Action::Copy`]: the holder has confirmed it.
    Copied(CommitId),
    /// That rank's copy of a pinned commit is here, whole and checked.
    Holding(CommitId, Rank),
    /// An answer to [`Action::Save`], for that rank's saver, with the error if it failed.
    SaverEnded(Rank, Option<SaveError>),
    /// The answer to [`Action::CheckHost`], with what is wrong. A finding may also come later.
    HostChecked(Option<String>),
    /// The answer to [`Action::CheckThrottling`]: a clause for each GPU that is throttled.
    Throttling(Vec<String>),
    /// The answer to [`Action::FindPort`].
    PortFound(u16),
    /// The standby will not get to its State, or has gone from there. This reads "was killed".
    StandbyLost(String),
    /// A host waits to join. A restart forgets this.
    GrowWanted,
    /// The answer to [`Action::Regroup`] if the job cannot go on.
    RegroupRefused,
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
    /// Start a new worker, and give it [`Node::welcome`](super::Node::welcome).
    Restart {
        /// It is the standby that has run the script ahead.
        takes_standby: bool,
    },
    /// Find a free port for the standbys' store, and answer with [`Event::PortFound`].
    FindPort,
    /// Have the next worker run the script ahead.
    StartStandby,
    DropStandby,
    /// Check this rank's GPUs, and answer with [`Event::HostChecked`].
    CheckHost {
        /// One keeper of a host also runs `--host-check`.
        runs_command: bool,
    },
    /// Ask NVML about this rank's GPUs, and answer with [`Event::Throttling`].
    CheckThrottling,
    /// For those who have called [`Node::ask_to_restart`](super::Node::ask_to_restart).
    RestartNews(RestartNews),
    /// Hand the commit to the launcher, which starts new keepers on the hosts that it has.
    Regroup(Regroup),
    /// Read these bytes of the slot, and answer with [`Event::Digested`].
    Digest {
        commit_id: CommitId,
        slot: Slot,
        spans: Vec<Range<u64>>,
    },
    /// Other ranks' copies of this commit may now arrive, and refer to this slot.
    Pin {
        commit_id: CommitId,
        slot: Slot,
    },
    /// Send the slot to that neighbour, and try until it is there or released.
    Copy {
        commit_id: CommitId,
        slot: Slot,
        to: Rank,
    },
    /// Drop the pins, copies and transfers of all other commits.
    Release {
        keep: Vec<CommitId>,
    },
    /// Start savers, in place of any that are still running.
    Save(SaveTask),
    StopSaving,
    Status(Status),
    /// The answer to [`Node::ask_for_census`](super::Node::ask_for_census).
    Census(Census),
    /// Add this to the history.
    Record(Box<Entry>),
    Finish(Outcome),
}

#[derive(Debug)]
pub struct SaveTask {
    pub number: u32,
    /// Who ordered it. Each side of a partition numbers its saves by itself.
    pub leader: Rank,
    pub commit_id: CommitId,
    pub slot: Slot,
    /// The lost ranks whose copies are here, and which get a saver each.
    pub also_for: RankSet,
    /// The job has failed, and this is its last save.
    pub after_failure: bool,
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
