//! What each of a host's keepers says of the commits that it needs. It takes no lock for that, since
//! a worker that is stopped may hold it.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use rankwatch_core::types::commit::{CommitId, Needed};
use xxhash_rust::xxh3::xxh3_128;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const MOST_SEATS: usize = 128;
/// How much of the table they take, at its start.
pub(super) const SIZE: u64 = (MOST_SEATS * size_of::<Seat>()) as u64;

/// A commit's id, in the same order. No commit has zero.
pub(super) type Number = u128;

pub(super) fn number(CommitId { round, generation, count }: CommitId) -> Number {
    Number::from(round) << 96 | Number::from(generation) << 64 | Number::from(count)
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Seat {
    after: Number,
    kept: [Number; 8],
    /// Zero for an empty seat.
    checksum: u128,
}

impl Seat {
    fn checksum(&self) -> u128 {
        xxh3_128(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)])
    }
}

pub(super) fn publish(table: &File, seat: usize, needed: &Needed) -> io::Result<()> {
    let mut own = Seat { after: number(needed.after), ..Seat::new_zeroed() };
    own.kept.iter_mut().zip(&needed.kept).for_each(|(kept, id)| *kept = number(*id));
    own.checksum = own.checksum();
    table.write_all_at(own.as_bytes(), (seat * size_of::<Seat>()) as u64)
}

/// The commits that any keeper needs.
pub(super) struct Needs {
    after: Number,
    kept: Vec<Number>,
}

impl Needs {
    pub fn read(table: &File) -> io::Result<Self> {
        let mut seats = vec![Seat::new_zeroed(); MOST_SEATS];
        table.read_exact_at(seats.as_mut_bytes(), 0)?;
        seats.retain(|seat| seat.as_bytes().iter().any(|byte| *byte != 0));
        // One that is being written may need any.
        let after = |seat: &Seat| if seat.checksum == seat.checksum() { seat.after } else { 0 };
        let mut kept: Vec<_> = seats.iter().flat_map(|seat| seat.kept).collect();
        kept.retain(|kept| *kept != 0);
        kept.sort_unstable();
        kept.dedup();
        Ok(Self { after: seats.iter().map(after).min().unwrap_or(0), kept })
    }

    pub fn any_of(&self, commits: RangeInclusive<Number>) -> bool {
        *commits.end() > self.after || self.kept.iter().any(|kept| commits.contains(kept))
    }
}
