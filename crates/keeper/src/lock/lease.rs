//! What a job says of itself in the name of its file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rankwatch_core::node::Stage;

use crate::job;
use crate::sys::{clock, liveness, procfs};

pub const FOLDER: &str = ".lock";
/// An agent sets this to the name of the job whose commit its new workers take over, or else to a
/// dash if they resume from disk.
pub const REGROUPED_FROM: &str = "_RANKWATCH_REGROUPED_FROM";
const STAGES: [(&str, Option<Stage>); 4] = [
    ("starting", None),
    ("running", Some(Stage::Running)),
    ("ending", Some(Stage::Ending)),
    ("saving", Some(Stage::Saving)),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// The job's name, that of the job whose hosts have regrouped into it, and a hash, with dots.
    pub id: String,
    pub host: String,
    /// The same wherever process ids mean the same. Empty if that is unknown.
    pub machine: String,
    pub keeper: Pid,
    pub saver: Option<Pid>,
    /// `MASTER_PORT`, which all ranks of a job share.
    pub port: Option<u32>,
    /// The same in all of torchrun's attempts. Empty if there is no such name.
    pub run: String,
    /// `None` while the job has yet to see whether another came at the same moment.
    pub stage: Option<Stage>,
    pub renewals: u64,
}

impl Lease {
    pub fn of_this_process(job_name: &str) -> Self {
        let (host, keeper) = (job::host(), Pid::this());
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let namespace = fs::read_link("/proc/self/ns/pid").ok();
        // Virtual machines that were cloned while they ran share the other two.
        let machine = boot.zip(namespace).map(|(boot, pids)| format!("{host} {boot} {pids:?}"));
        let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "-._".contains(*letter);
        let hash = job::short_hash(&format!("{host} {keeper} {}", clock::unix_time()));
        let mut predecessor = std::env::var(REGROUPED_FROM).unwrap_or_default();
        predecessor.retain(|letter| letter.is_ascii_alphanumeric());
        Self {
            id: format!("{job_name}.{predecessor}.{hash}"),
            host: host.chars().filter(is_plain).collect(),
            machine: machine.as_deref().map(job::short_hash).unwrap_or_default(),
            keeper,
            saver: None,
            port: job::number("MASTER_PORT"),
            run: job::run_id().as_deref().map(job::short_hash).unwrap_or_default(),
            stage: None,
            renewals: 0,
        }
    }

    /// Those in the folder, each job's newest last.
    pub fn list(folder: &Path) -> Vec<Self> {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut leases: Vec<_> =
            entries.filter_map(|entry| Self::parse(entry.file_name().to_str()?)).collect();
        leases.sort_by_key(|lease| lease.renewals);
        leases
    }

    pub fn path(&self, folder: &Path) -> PathBuf {
        let Self { id, host, machine, keeper, run, renewals, .. } = self;
        let saver = self.saver.map(|pid| pid.to_string()).unwrap_or_default();
        let port = self.port.map(|port| port.to_string()).unwrap_or_default();
        let stage = STAGES.iter().find(|(_, stage)| *stage == self.stage).map_or("", |pair| pair.0);
        folder
            .join(format!("{id}={host}={machine}={keeper}={saver}={port}={run}={stage}={renewals}"))
    }

    fn parse(name: &str) -> Option<Self> {
        fn positive<Number: FromStr + Default + PartialOrd>(text: &str) -> Option<Number> {
            text.parse().ok().filter(|number| *number > Number::default())
        }
        let fields: Vec<_> = name.split('=').collect();
        let [id, host, machine, keeper, saver, port, run, stage, renewals] = fields[..] else {
            return None;
        };
        Some(Self {
            id: id.to_owned(),
            host: host.to_owned(),
            machine: machine.to_owned(),
            keeper: Pid::from_raw(positive(keeper)?),
            saver: positive(saver).map(Pid::from_raw),
            port: port.parse().ok(),
            run: run.to_owned(),
            stage: STAGES.iter().find(|(word, _)| *word == stage)?.1,
            renewals: renewals.parse().ok()?,
        })
    }

    pub fn write(&self, folder: &Path) -> io::Result<PathBuf> {
        let path = self.path(folder);
        fs::create_dir_all(folder)?;
        File::create(&path)?;
        Ok(path)
    }

    pub fn job(&self) -> &str {
        self.id.split('.').next().unwrap_or_default()
    }

    fn predecessor(&self) -> Option<&str> {
        self.id.split('.').nth(1).filter(|name| !name.is_empty())
    }

    /// The rendezvous has decided that this job goes on in the place of the other, which may be an
    /// earlier try at the same.
    pub fn succeeds(&self, other: &Self) -> bool {
        self.predecessor()
            .is_some_and(|name| name == other.job() || Some(name) == other.predecessor())
    }

    fn is_beside(&self, observer: &Self) -> bool {
        !self.machine.is_empty() && self.machine == observer.machine
    }

    pub fn is_seen_dead_by(&self, observer: &Self) -> bool {
        // Another user's processes may be hidden in `/proc`.
        let has_ended = |pid| kill(pid, None) != Err(Errno::EPERM) && procfs::has_ended(pid);
        self.is_beside(observer) && has_ended(self.keeper) && self.saver.is_none_or(has_ended)
    }

    /// A job that is suspended renews nothing, and will go on.
    pub fn is_seen_stopped_by(&self, observer: &Self) -> bool {
        self.is_beside(observer) && liveness::is_stopped(self.keeper)
    }
}
