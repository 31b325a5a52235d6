//! What ranks must agree on in a call, and the digest of many calls.

use std::fmt;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::types::ranks::Rank;

/// The digest of a channel whose calls cannot be compared between ranks.
pub const NO_DIGEST: u64 = 0;
/// The digest of a channel before its first call.
pub const FIRST_DIGEST: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Op {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Barrier,
    Send,
    Recv,
    InitProcessGroup,
    NewGroup,
    GraphReplay,
    Commit,
}

impl Op {
    /// In the order of their numbers.
    pub const ALL: [(Self, &str); 15] = [
        (Self::AllReduce, "all_reduce"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllToAll, "all_to_all"),
        (Self::Broadcast, "broadcast"),
        (Self::Reduce, "reduce"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::Barrier, "barrier"),
        (Self::Send, "send"),
        (Self::Recv, "recv"),
        (Self::InitProcessGroup, "init_process_group"),
        (Self::NewGroup, "new_group"),
        (Self::GraphReplay, "a CUDA graph replay"),
        (Self::Commit, "commit"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn forms_a_group(self) -> bool {
        matches!(self, Self::InitProcessGroup | Self::NewGroup)
    }
}

/// The name and the bytes of each `c10::ScalarType`, by number.
const DTYPES: [(&str, u64); 30] = [
    ("uint8", 1),
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("int64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("complex32", 4),
    ("complex64", 8),
    ("complex128", 16),
    ("bool", 1),
    ("qint8", 1),
    ("quint8", 1),
    ("qint32", 4),
    ("bfloat16", 2),
    ("quint4x2", 1),
    ("quint2x4", 1),
    ("bits1x8", 1),
    ("bits2x4", 1),
    ("bits4x2", 1),
    ("bits8", 1),
    ("bits16", 2),
    ("float8_e5m2", 1),
    ("float8_e4m3fn", 1),
    ("float8_e5m2fnuz", 1),
    ("float8_e4m3fnuz", 1),
    ("uint16", 2),
    ("uint32", 4),
    ("uint64", 8),
];

/// Names of `c10d::ReduceOp`, by number.
const REDUCTIONS: [&str; 9] =
    ["sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"];

/// What all ranks must agree on in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub op: Op,
    pub dtype: Option<u8>,
    /// Elements.
    pub count: Option<u64>,
    pub root: Option<Rank>,
    pub reduction: Option<u8>,
    /// How often `commit()` came before it, if it is a collective of the thread that commits.
    pub commits: Option<u32>,
}

impl Signature {
    pub fn bare(op: Op) -> Self {
        Self { op, dtype: None, count: None, root: None, reduction: None, commits: None }
    }

    pub fn item_size(dtype: u8) -> Option<u64> {
        DTYPES.get(usize::from(dtype)).map(|(_, size)| *size)
    }

    fn bytes(self) -> Option<u64> {
        Some(self.count?.saturating_mul(Self::item_size(self.dtype?)?))
    }

    /// Whether the type is `uint8` or `int8`, in which scripts move data of any type.
    fn is_raw(self) -> bool {
        matches!(self.dtype, Some(0 | 1))
    }

    /// The part that is equal on all ranks of a correct program.
    fn essence(self) -> Self {
        match self.op {
            Op::Send | Op::Recv => Self::bare(Op::Send),
            Op::AllToAll => Self::bare(Op::AllToAll),
            Op::Broadcast => Self { dtype: None, count: self.bytes(), commits: None, ..self },
            _ => Self { commits: None, ..self },
        }
    }

    /// The part in which ranks may differ in certain ways, though they seldom do.
    fn detail(self) -> (Option<u8>, Option<u64>, u32) {
        // One rank may spell out the split sizes that another leaves to be even.
        let count = self.count.filter(|_| self.op != Op::AllToAll);
        (self.dtype, count, self.commits.unwrap_or(0))
    }

    pub fn conflicts(self, other: Self, on_gpu: bool) -> bool {
        self.data_conflicts(other, on_gpu) || self.commits_conflict(other)
    }

    pub fn commits_conflict(self, other: Self) -> bool {
        self.commits.zip(other.commits).is_some_and(|(ours, theirs)| ours != theirs)
    }

    pub fn data_conflicts(self, other: Self, on_gpu: bool) -> bool {
        let same_type = self.dtype == other.dtype;
        let types_fit = same_type || self.is_raw() || other.is_raw();
        let size = |side: Self| if same_type { side.count } else { side.bytes() };
        let fits = match (self.op, other.op) {
            _ if self.essence() != other.essence() => false,
            (Op::Recv, Op::Send) => return other.data_conflicts(self, on_gpu),
            // Gloo fills the start of a larger buffer.
            (Op::Send, Op::Recv) if !on_gpu => types_fit && size(self) <= size(other),
            (Op::Send | Op::Recv | Op::Broadcast, _) => types_fit && size(self) == size(other),
            // A rank that neither sends nor receives may pass any type.
            (Op::AllToAll, _) => match (self.count, other.count) {
                (Some(0), _) | (_, Some(0)) => true,
                (Some(ours), Some(theirs)) => same_type && ours == theirs,
                _ => same_type,
            },
            _ => true,
        };
        !fits
    }

    /// Extends a channel's [`Call::digest`](super::Call::digest) by this call.
    ///
    /// The high half hashes the essences. The low half is a sum over the details, so once two
    /// ranks have differed in a legal way, the gap between their sums stays as it is.
    pub fn digest_after(self, previous: u64) -> u64 {
        if previous == NO_DIGEST {
            return NO_DIGEST;
        }
        let essences = FxBuildHasher.hash_one((previous >> 32, self.essence())) as u32 | 1 << 31;
        let detail = FxBuildHasher.hash_one((essences, self.detail())) as u32;
        u64::from(essences) << 32 | u64::from((previous as u32).wrapping_add(detail))
    }
}

/// How far two digests of one place are apart in their details. `None` if the calls that led there
/// cannot have agreed.
pub fn digest_gap(ours: u64, theirs: u64) -> Option<u32> {
    (ours >> 32 == theirs >> 32).then(|| (ours as u32).wrapping_sub(theirs as u32))
}

/// Reads "all_reduce(1024 x float32, sum)".
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |name: Option<&str>, what: &str, number: u8| match name {
            Some(name) => name.to_owned(),
            None => format!("{what} {number}"),
        };
        let data = self.dtype.map(|dtype| {
            named(DTYPES.get(usize::from(dtype)).map(|(name, _)| *name), "type", dtype)
        });
        let data = data.map(|data| match self.count {
            Some(count) => format!("{count} x {data}"),
            None => data,
        });
        let reduction = self
            .reduction
            .map(|number| named(REDUCTIONS.get(usize::from(number)).copied(), "reduction", number));
        let root = self.root.map(|root| format!("root {root}"));
        let parts: Vec<_> = [data, reduction, root].into_iter().flatten().collect();
        f.write_str(self.op.name())?;
        if parts.is_empty() { Ok(()) } else { write!(f, "({})", parts.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UINT8: u8 = 0;
    const INT32: u8 = 3;
    const FLOAT32: u8 = 6;

    fn of(op: Op, count: u64, dtype: u8) -> Signature {
        Signature { dtype: Some(dtype), count: Some(count), ..Signature::bare(op) }
    }

    #[test]
    fn only_the_differences_that_the_backend_serves_are_legal() {
        use Op::{AllReduce, Broadcast, Recv, Send};
        // With whether they conflict on Gloo, and on NCCL.
        let cases = [
            (of(Send, 3, FLOAT32), of(Recv, 8, FLOAT32), [false, true]),
            (of(Send, 8, FLOAT32), of(Recv, 3, FLOAT32), [true, true]),
            (of(Send, 4, FLOAT32), of(Recv, 16, UINT8), [false, false]),
            (of(Send, 4, FLOAT32), of(Recv, 15, UINT8), [true, true]),
            (of(Send, 4, FLOAT32), of(Recv, 4, INT32), [true, true]),
            (of(Broadcast, 4, FLOAT32), of(Broadcast, 16, UINT8), [false, false]),
            (of(Broadcast, 4, FLOAT32), of(Broadcast, 17, UINT8), [true, true]),
            (of(Broadcast, 4, FLOAT32), of(Broadcast, 4, INT32), [true, true]),
            (of(AllReduce, 4, FLOAT32), of(AllReduce, 16, UINT8), [true, true]),
        ];
        for (one, other, expected) in cases {
            for (ours, theirs) in [(one, other), (other, one)] {
                let found = [false, true].map(|on_gpu| ours.conflicts(theirs, on_gpu));
                assert_eq!(found, expected, "{ours} and {theirs}");
            }
            let gap = digest_gap(one.digest_after(FIRST_DIGEST), other.digest_after(FIRST_DIGEST));
            assert_ne!(gap, Some(0), "the digests hide {one} and {other}");
            assert!(gap.is_some() || expected == [true, true]);
        }
    }

    #[test]
    fn the_gap_of_a_legal_difference_stays_until_the_next_difference() {
        let mut digests = [of(Op::Send, 3, FLOAT32), of(Op::Recv, 8, FLOAT32)]
            .map(|signature| signature.digest_after(FIRST_DIGEST));
        let gap = digest_gap(digests[0], digests[1]);
        digests = digests.map(|digest| of(Op::Send, 5, INT32).digest_after(digest));
        assert_eq!(digest_gap(digests[0], digests[1]), gap);
        let ours = of(Op::Send, 5, INT32).digest_after(digests[0]);
        assert_ne!(digest_gap(ours, of(Op::Recv, 5, FLOAT32).digest_after(digests[1])), gap);
    }
}
