//! What went wrong, and on which ranks.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::call::{CallPosition, Signature};
use crate::types::duration::show;
use crate::types::formations::GroupName;
use crate::types::ranks::{Cohorts, Rank, RankSet};
use crate::types::replicas::Divergence;
use crate::types::stack::{self, Stack};
use crate::types::text::first_line;

/// The status of a job that has saved and stopped, as a shell shows a death by SIGTERM.
pub const PREEMPTED: i32 = 143;
/// The code of a CUDA error.
pub const DEVICE_ASSERT: i32 = 710;
const SIGABRT: i32 = 6;
const SIGKILL: i32 = 9;
/// ILL, TRAP, ABRT, BUS, FPE and SEGV.
const CRASH_SIGNALS: [i32; 6] = [4, 5, SIGABRT, 7, 8, 11];
const STOP_SIGNALS: [i32; 4] = [1, 2, 3, 15];

/// Whether launchers and users send this signal to stop a job.
pub fn is_stop_signal(signal: i32) -> bool {
    STOP_SIGNALS.contains(&signal)
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}

impl Exit {
    pub const SUCCESS: Self = Self::Status(0);
    pub const PREEMPTED: Self = Self::Status(PREEMPTED);
    /// Gloo aborts a process that receives more than it expects.
    pub const ABORT: Self = Self::Signal(SIGABRT);
    /// It ended with no word, and its parent reaped it before its sidecar could see how.
    pub const KILLED_UNSEEN: Self = Self::Signal(0);

    /// Whether the process was killed, as opposed to crashing or exiting by itself.
    pub fn is_from_outside(self) -> bool {
        match self {
            Self::Signal(signal) => !CRASH_SIGNALS.contains(&signal),
            // As a shell that runs the script passes it on.
            Self::Status(status) => status == 128 + SIGKILL || is_stop_signal(status - 128),
        }
    }

    pub fn describe(self, ranks: &RankSet) -> String {
        match self {
            Self::Status(_) => self.to_string(),
            Self::Signal(_) => format!("{} {self}", ranks.verb("was", "were")),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM",
        ];
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::KILLED_UNSEEN => f.write_str("killed by an unknown signal"),
            Self::Signal(number @ 1..=15) => {
                write!(f, "killed by SIG{}", NAMES[number as usize - 1])
            }
            Self::Signal(number) => write!(f, "killed by signal {number}"),
        }
    }
}

/// A Python exception.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Raised {
    /// Empty for a plain text given to `notify`.
    pub class: String,
    pub text: String,
    pub stack: Stack,
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [self.class.clone(), first_line(&self.text)];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        f.write_str(&parts.join(": "))
    }
}

/// Where the kernel that killed a CUDA context came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Compute,
    Collective,
    Unknown,
}

/// A sticky CUDA error, as the driver gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CudaError {
    pub code: i32,
    pub name: String,
    pub meaning: String,
}

impl CudaError {
    /// Uncorrectable ECC and NVLink errors, and errors that the GPU contained.
    pub fn is_from_hardware(&self) -> bool {
        [214, 220, 226].contains(&self.code)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    CudaError(CudaError),
    Exception(Raised),
    Declared(Raised),
    Died {
        exit: Exit,
        out_of_memory: bool,
    },
    KeeperDied,
    /// `call` is what `waiting` still need the culprits for.
    Left {
        destroyed: bool,
        call: String,
        waiting: RankSet,
        counts: Cohorts<u64>,
    },
    Unresponsive(Duration),
    Unreachable(Duration),
    CommError {
        call: String,
        text: String,
    },
    /// A side without a signature differed in a call that is no longer on record.
    Mismatch {
        position: CallPosition,
        sides: Cohorts<Option<Signature>>,
    },
    /// `ends` has the sender and the receiver of the parts in dispute, where there is only one.
    SplitsMismatch {
        position: CallPosition,
        ends: [Option<Rank>; 2],
    },
    /// Each list that was passed to `new_group`, if it is known, with the ranks that passed it.
    GroupMismatch {
        name: GroupName,
        sides: Vec<(Option<RankSet>, RankSet)>,
    },
    /// Each call in the cycle, with the ranks that wait in it and those it waits for.
    Deadlock(Vec<(String, RankSet, RankSet)>),
    /// `late` is the culprits, and those who may only be waiting where the hooks cannot see.
    Timeout {
        call: String,
        waiting: RankSet,
        waited: Duration,
        late: RankSet,
    },
    /// `place` has the lines at which the culprits stand.
    Stall {
        idle: Duration,
        place: Stack,
    },
    /// `what` names a tensor that was finite and is not. `sharded` says that it is part of a whole.
    NonFinite {
        what: String,
        sharded: bool,
    },
    Diverged(Divergence),
    /// `why` is what its check found.
    Unhealthy {
        host: String,
        why: String,
    },
}

impl Cause {
    /// The `kind` of a `Fault` and of an incident.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::CudaError(_) => "cuda_error",
            Self::Exception(_) => "exception",
            Self::Declared(_) => "declared",
            Self::Died { .. } | Self::KeeperDied => "died",
            Self::Left { .. } => "left",
            Self::Unresponsive(_) => "unresponsive",
            Self::Unreachable(_) => "unreachable",
            Self::CommError { .. } => "comm_error",
            Self::Mismatch { .. } | Self::SplitsMismatch { .. } | Self::GroupMismatch { .. } => {
                "mismatch"
            }
            Self::Deadlock(_) => "deadlock",
            Self::Timeout { .. } => "timeout",
            Self::Stall { .. } => "stall",
            Self::NonFinite { .. } => "non_finite",
            Self::Diverged(_) => "diverged",
            Self::Unhealthy { .. } => "unhealthy",
        }
    }

    pub fn in_brief(&self) -> String {
        match self {
            Self::Exception(raised) | Self::Declared(raised) => {
                format!("{raised}{}", stack::at(&raised.stack))
            }
            Self::CudaError(error) => error.meaning.clone(),
            _ => self.kind().to_owned(),
        }
    }

    /// Ends a `Fault`'s message with what code that was written for stock PyTorch looks for.
    pub fn in_torchs_words(&self) -> String {
        match self {
            Self::Timeout { waited, .. } => format!(
                ". Timed out waiting {}ms: the operation timed out at its timeout",
                waited.as_millis()
            ),
            Self::Left { .. } => ". Connection closed by peer".to_owned(),
            _ => String::new(),
        }
    }

    /// Whether the GPU has run out of memory, be it for torch, a library or NCCL.
    pub fn is_gpu_out_of_memory(&self) -> bool {
        let (Self::Exception(Raised { text, .. })
        | Self::Declared(Raised { text, .. })
        | Self::CommError { text, .. }) = self
        else {
            return false;
        };
        let text = text.to_lowercase();
        let is_full = ["out of memory", "out_of_memory", "failed to cuda calloc"];
        text.contains("_status_alloc_failed")
            || (text.contains("cuda") && is_full.iter().any(|words| text.contains(words)))
    }

    pub fn is_a_mismatch(&self) -> bool {
        self.kind() == "mismatch"
    }

    /// Whether two ranks that failed together failed for the same reason.
    pub fn same_reason(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exception(a), Self::Exception(b)) | (Self::Declared(a), Self::Declared(b)) => {
                a.class == b.class && stack::leading(&a.stack) == stack::leading(&b.stack)
            }
            (Self::Died { exit: a, .. }, Self::Died { exit: b, .. }) => a == b,
            (Self::Unresponsive(_), Self::Unresponsive(_))
            | (Self::NonFinite { .. }, Self::NonFinite { .. }) => true,
            _ => self == other,
        }
    }

    /// Whether this shows that the worker was told to stop.
    pub fn is_a_stop(&self) -> bool {
        match self {
            Self::Died { exit: Exit::Signal(signal), .. } => is_stop_signal(*signal),
            Self::Exception(raised) => raised.class == "KeyboardInterrupt",
            _ => false,
        }
    }

    /// Whether this is how a worker that was told to stop would end.
    pub fn follows_from_a_stop(&self) -> bool {
        match self {
            Self::Died { exit: Exit::Signal(signal), .. } => is_stop_signal(*signal),
            Self::Died { .. } | Self::Left { .. } | Self::CommError { .. } => true,
            // A data loader reports the death of its workers as an exception.
            Self::Exception(raised) => {
                raised.class == "KeyboardInterrupt"
                    || raised.text.contains("signal")
                    || raised.text.contains("DataLoader worker")
            }
            _ => false,
        }
    }
}

/// The sides of a mismatch have their count of commits only if that is what differs.
fn is_about_commits(sides: &Cohorts<Option<Signature>>) -> bool {
    sides.iter().any(|(side, _)| side.is_some_and(|signature| signature.commits.is_some()))
}

/// A cause, pinned on ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub culprits: RankSet,
    pub cause: Cause,
}

impl Claim {
    /// The message of a `Fault`. It quotes nothing from another rank, because libraries retry
    /// on words such as "out of memory".
    pub fn headline(&self) -> String {
        let who = &self.culprits;
        let verb = |singular, plural| who.verb(singular, plural);
        match &self.cause {
            Cause::CudaError(_) => format!("{who} lost {} CUDA context", verb("its", "their")),
            Cause::Exception(_) => format!("{who} raised an exception"),
            Cause::Declared(_) => format!("{who} declared a fault"),
            Cause::Died { exit, .. } => format!("{who} {}", exit.describe(who)),
            Cause::KeeperDied => {
                format!("{who} died together with {}", verb("its keeper", "their keepers"))
            }
            Cause::Left { destroyed, call, waiting, .. } => {
                let how = if *destroyed { "destroyed the group" } else { "exited" };
                let need = waiting.verb("needs", "need");
                format!(
                    "{who} {how} while {waiting} still {need} {} for {call}",
                    verb("it", "them")
                )
            }
            Cause::Unresponsive(time) => {
                format!("{who} {} been stopped or frozen for {}", verb("has", "have"), show(*time))
            }
            Cause::Unreachable(time) => {
                format!("{who} {} been unreachable for {}", verb("has", "have"), show(*time))
            }
            Cause::CommError { call, .. } => format!("the backend failed in {call}"),
            Cause::Mismatch { position, sides } if is_about_commits(sides) => {
                format!("ranks call commit() at different places before call #{}", position.seq)
            }
            Cause::SplitsMismatch { position, .. } => {
                format!("ranks disagree on the split sizes of all_to_all #{}", position.seq)
            }
            Cause::GroupMismatch { .. } => "ranks pass different lists to new_group".to_owned(),
            Cause::Mismatch { position, .. } => format!("ranks disagree on call #{}", position.seq),
            Cause::Stall { idle, .. } => format!("nothing has advanced for {}", show(*idle)),
            Cause::NonFinite { .. } => "the trained state is no longer finite".to_owned(),
            Cause::Diverged(_) => "replicas that were equal no longer are".to_owned(),
            Cause::Unhealthy { host, .. } => format!("{host}, the host of {who}, is unhealthy"),
            Cause::Deadlock(_) => "ranks wait for each other".to_owned(),
            Cause::Timeout { call, waiting, waited, late } => {
                let wait = format!("{waiting} waited {} in {call}", show(*waited));
                if late.is_empty() { wait } else { format!("{wait} for {late}") }
            }
        }
    }
}
