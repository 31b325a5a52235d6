//! One collective, send or receive, as the hooks record it.

mod signature;
mod splits;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::duration::Limit;
use crate::types::ranks::{Rank, RankSet};
pub use signature::{FIRST_DIGEST, NO_DIGEST, Op, Signature, digest_gap};
pub use splits::Splits;

/// The same number on every member of a group.
pub type GroupId = u64;

/// One backend of a process group, or the act of forming the group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    /// Empty for the default group.
    pub name: String,
    pub members: RankSet,
    /// Whether calls run on a CUDA stream, where a cancel leaves garbage and no error.
    pub on_gpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Route {
    /// Every member takes part.
    All,
    Pair {
        from: Rank,
        to: Rank,
        tag: i32,
    },
    AnySource {
        to: Rank,
        tag: i32,
    },
}

/// A sequence of calls that its ranks must make in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Channel {
    pub group: GroupId,
    pub route: Route,
}

/// Commits wait for all ranks as collectives do, so they are diagnosed as calls in this channel.
pub const COMMITS: Channel = Channel { group: 0, route: Route::All };

/// The place of a call that has none in its channel, such as a receive from any source.
pub const UNNUMBERED: u64 = 0;
/// A place in a channel: the same call on each of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallPosition {
    pub channel: Channel,
    /// Counts from 1.
    pub seq: u64,
}

impl CallPosition {
    /// Reads "all_reduce #41", "send #2 to rank 1", or with "of group tp (ranks 0-3)" after it.
    pub fn describe(self, op: Op, group: Option<&Group>) -> String {
        let mut text = op.name().to_owned();
        if self.seq != UNNUMBERED && !op.forms_a_group() {
            text += &format!(" #{}", self.seq);
        }
        match self.channel.route {
            Route::All => {}
            Route::Pair { to, .. } if op == Op::Send => text += &format!(" to rank {to}"),
            Route::Pair { from, .. } => text += &format!(" from rank {from}"),
            Route::AnySource { .. } => text += " from any rank",
        }
        match group.filter(|group| !group.name.is_empty()) {
            Some(group) => format!("{text} of group {} ({})", group.name, group.members),
            None => text,
        }
    }
}

/// Names a Python call stack that the worker has sent once. 0 is unknown.
pub type SiteId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Orders all calls of one worker.
    pub call_id: u64,
    pub position: CallPosition,
    pub signature: Signature,
    /// A hash of every signature in the channel up to this one.
    pub digest: u64,
    pub splits: Splits,
    pub site: SiteId,
    /// The group's timeout when the call was made.
    pub limit: Limit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// The thread is inside the backend, which may be connecting.
    Calling,
    /// A Gloo send or receive that nobody waits for yet.
    Posted,
    /// Behind other work on its stream or in Gloo's queue.
    Queued,
    Running,
    Done,
    Failed,
    /// Never issued, so its place in the channel is free again.
    Void,
}

impl Progress {
    /// In the order of their numbers.
    pub const ALL: [Self; 7] = [
        Self::Calling,
        Self::Posted,
        Self::Queued,
        Self::Running,
        Self::Done,
        Self::Failed,
        Self::Void,
    ];

    pub fn is_open(self) -> bool {
        !matches!(self, Self::Done | Self::Failed | Self::Void)
    }
}

/// The part of a call's record that changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub progress: Progress,
    /// A thread waits for this call, with no timeout of its own.
    pub blocked: bool,
    /// It was open when the worker cancelled, so its result is garbage.
    pub cancelled: bool,
    /// One of its buffers was not allocated memory.
    pub bad_buffer: bool,
    pub stream: Option<u64>,
    /// Of a call that has run on the CPU, and is done.
    pub times: Option<CallTimes>,
}

/// By the worker's own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallTimes {
    pub began: Duration,
    /// When a thread began to wait for it.
    pub awaited: Option<Duration>,
    pub ended: Duration,
}

impl From<Progress> for Status {
    fn from(progress: Progress) -> Self {
        Self {
            progress,
            blocked: false,
            cancelled: false,
            bad_buffer: false,
            stream: None,
            times: None,
        }
    }
}

/// What a thread of the worker is waiting for inside CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuWait {
    Device,
    Stream(u64),
    Event,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_are_in_the_order_of_their_numbers() {
        assert!(Op::ALL.iter().enumerate().all(|(index, (op, _))| *op as usize == index));
        assert!(
            Progress::ALL.iter().enumerate().all(|(index, progress)| *progress as usize == index)
        );
    }

    #[test]
    fn uneven_all_to_all_agrees_with_an_even_one() {
        let even = |count| Signature { count: Some(count), ..Signature::bare(Op::AllToAll) };
        assert!(!even(8).conflicts(Signature::bare(Op::AllToAll), false));
        assert!(even(8).conflicts(even(4), false));
    }
}
