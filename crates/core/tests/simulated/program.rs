//! What the ranks of a simulated job do.

use std::fmt;
use std::time::Duration;

use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{Group, GroupId, Op, Route, Signature};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::ranks::{Rank, RankSet};

pub const INT32: u8 = 3;
pub const FLOAT16: u8 = 5;
pub const FLOAT32: u8 = 6;
/// Longer than any simulation.
pub const FOREVER: Duration = Duration::from_secs(1_000_000);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone, Copy)]
pub struct Request {
    pub group: GroupId,
    pub route: Route,
    pub signature: Signature,
    /// How long the data is under way, once the partners are there.
    pub takes: Duration,
}

impl Request {
    pub fn new(group: GroupId, route: Route, op: Op, count: u64) -> Self {
        let reduces = matches!(op, Op::AllReduce | Op::ReduceScatter | Op::Reduce);
        let signature = Signature {
            commits: None,
            dtype: Some(FLOAT32),
            count: Some(count),
            reduction: reduces.then_some(0),
            ..Signature::bare(op)
        };
        Self { group, route, signature, takes: ms(1) }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "g{} {:?} {} {:?}", self.group, self.route, self.signature, self.takes)
    }
}

/// A way to take time and use no CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    Sleep,
    /// Waits for a slow file system.
    Write,
    /// Sleeps in the function of this name.
    In(&'static str),
}

#[derive(Clone, Debug)]
pub enum Step {
    Form(GroupId),
    Destroy(GroupId),
    Python(Duration),
    Pause(Pause, Duration),
    /// Launches a kernel on the stream that this group's calls use.
    Kernel(GroupId, Duration),
    /// Starts one call, or a batch, and does not wait for it.
    Start(Vec<Request>),
    /// Waits for everything that this thread has started.
    Wait,
    /// Waits until the last commit is decided, and begins the next.
    Commit,
    Say(FromWorker),
    Exit(Exit),
}

#[derive(Clone, Debug, Default)]
pub struct Script {
    pub main: Vec<Step>,
    /// Starts once the main thread has formed its groups, and is joined before the exit.
    pub second: Vec<Step>,
    /// What the main thread does after each `Fault`. Where there is none, it exits with 1.
    pub handlers: Vec<Vec<Step>>,
    /// A thread that makes no calls lives to the end.
    pub idle_thread: bool,
    pub ignores_sigterm: bool,
}

#[derive(Clone, Default)]
pub struct Program {
    /// A group's id is its index.
    pub groups: Vec<Group>,
    pub scripts: Vec<Script>,
    pub config: JobConfig,
    /// The main thread's NCCL calls share one stream, in place of one for each group.
    pub one_stream: bool,
    /// How long Python takes to shut down.
    pub shutdown: Duration,
}

impl Program {
    pub fn world_size(&self) -> u32 {
        self.scripts.len() as u32
    }

    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id as usize]
    }

    pub fn add_group(&mut self, members: RankSet, on_gpu: bool) -> GroupId {
        let id = self.groups.len() as GroupId;
        let name = if id == 0 { String::new() } else { format!("g{id}") };
        self.groups.push(Group { id, name, members, on_gpu });
        id
    }

    pub fn script(&mut self, rank: Rank) -> &mut Script {
        &mut self.scripts[rank as usize]
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { config, one_stream, shutdown, .. } = self;
        writeln!(
            f,
            "timeout {:?}, one stream {one_stream}, shutdown {shutdown:?}",
            config.timeout
        )?;
        self.groups.iter().try_for_each(|group| writeln!(f, "{group:?}"))?;
        for (rank, script) in self.scripts.iter().enumerate() {
            writeln!(f, "rank {rank}, idle thread {}: {:?}", script.idle_thread, script.main)?;
            if !script.second.is_empty() {
                writeln!(f, "  second thread: {:?}", script.second)?;
            }
        }
        Ok(())
    }
}
