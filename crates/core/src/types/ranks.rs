//! Sets of ranks, and ranks grouped by something that they have in common.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use roaring::RoaringBitmap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A rank in the default process group.
pub type Rank = u32;

/// How many runs of ranks a message spells out.
const SHOWN_RUNS: usize = 8;

/// A set of ranks. It is a plain list in JSON and compressed on the wire.
#[derive(Clone, Default, PartialEq)]
pub struct RankSet(RoaringBitmap);

impl Eq for RankSet {}

impl RankSet {
    pub fn one(rank: Rank) -> Self {
        Self::from_iter([rank])
    }

    /// Every rank of a job of this size.
    pub fn all(world_size: u32) -> Self {
        let mut set = RoaringBitmap::new();
        set.insert_range(0..world_size);
        Self(set)
    }

    pub fn insert(&mut self, rank: Rank) {
        self.0.insert(rank);
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.0.contains(rank)
    }

    pub fn len(&self) -> u64 {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<Rank> {
        self.0.min()
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// The member after `rank`, wrapping around.
    pub fn after(&self, rank: Rank) -> Option<Rank> {
        let mut later = self.0.range(rank.saturating_add(1)..);
        later.next().or(self.first())
    }

    /// Picks the verb form that fits this many ranks.
    pub fn verb<'a>(&self, singular: &'a str, plural: &'a str) -> &'a str {
        if self.len() == 1 { singular } else { plural }
    }

    fn runs(&self) -> Vec<(Rank, Rank)> {
        let mut runs: Vec<(Rank, Rank)> = Vec::new();
        for rank in self.iter() {
            match runs.last_mut() {
                Some((_, end)) if *end + 1 == rank => *end = rank,
                _ => runs.push((rank, rank)),
            }
        }
        runs
    }
}

/// Reads "rank 3" or "ranks 0, 2-7", and stays short for any set.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("no rank");
        }
        let runs = self.runs();
        let shown = runs.iter().take(SHOWN_RUNS).map(|&(start, end)| match end - start {
            0 => start.to_string(),
            1 => format!("{start}, {end}"),
            _ => format!("{start}-{end}"),
        });
        let shown = shown.collect::<Vec<_>>().join(", ");
        write!(f, "{} {shown}", self.verb("rank", "ranks"))?;
        if runs.len() > SHOWN_RUNS {
            write!(f, ", ... ({} in all)", self.len())?;
        }
        Ok(())
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{self}>")
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        Self(ranks.into_iter().collect())
    }
}

impl<'a> FromIterator<&'a RankSet> for RankSet {
    fn from_iter<I: IntoIterator<Item = &'a RankSet>>(sets: I) -> Self {
        let mut union = Self::default();
        sets.into_iter().for_each(|set| union |= set);
        union
    }
}

impl BitOrAssign<&RankSet> for RankSet {
    fn bitor_assign(&mut self, other: &RankSet) {
        self.0 |= &other.0;
    }
}

macro_rules! set_operators {
    ($($name:ident $method:ident),*) => {$(
        impl $name<&RankSet> for &RankSet {
            type Output = RankSet;
            fn $method(self, other: &RankSet) -> RankSet {
                RankSet((&self.0).$method(&other.0))
            }
        }
        impl $name<&RankSet> for RankSet {
            type Output = RankSet;
            fn $method(self, other: &RankSet) -> RankSet {
                RankSet(self.0.$method(&other.0))
            }
        }
    )*};
}
set_operators!(BitOr bitor, BitAnd bitand, Sub sub);

impl Serialize for RankSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_seq(self.iter());
        }
        let mut packed = self.0.clone();
        packed.optimize();
        packed.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RankSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Ok(Vec::<Rank>::deserialize(deserializer)?.into_iter().collect());
        }
        RoaringBitmap::deserialize(deserializer).map(Self)
    }
}

/// Ranks grouped by a value. Merging two of these costs nothing for ranks that agree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cohorts<T: Ord>(BTreeMap<T, RankSet>);

impl<T: Ord> Default for Cohorts<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord> Cohorts<T> {
    pub fn add(&mut self, value: T, ranks: &RankSet) {
        if !ranks.is_empty() {
            *self.0.entry(value).or_default() |= ranks;
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (value, ranks) in other.0 {
            self.add(value, &ranks);
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&T, &RankSet)> {
        self.0.iter()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ranks whose value passes the test.
    pub fn matching(&self, test: impl Fn(&T) -> bool) -> RankSet {
        let passing = self.iter().filter(|(value, _)| test(value));
        passing.map(|(_, ranks)| ranks).collect()
    }

    pub fn ranks(&self) -> RankSet {
        self.0.values().collect()
    }

    /// All but the largest cohort; on a tie, all.
    pub fn minority(&self) -> RankSet {
        let largest = self.0.values().map(RankSet::len).max();
        let mut leaders = self.0.values().filter(|ranks| Some(ranks.len()) == largest);
        match (leaders.next(), leaders.next()) {
            (Some(majority), None) => self.ranks() - majority,
            _ => self.ranks(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_read_well_at_any_size() {
        assert_eq!(RankSet::one(3).to_string(), "rank 3");
        assert_eq!(RankSet::from_iter([0, 1, 4, 5, 6, 9]).to_string(), "ranks 0, 1, 4-6, 9");
        let sparse: RankSet = (0..10_000).step_by(2).collect();
        assert_eq!(sparse.to_string(), "ranks 0, 2, 4, 6, 8, 10, 12, 14, ... (5000 in all)");
    }

    #[test]
    fn a_whole_job_is_a_few_bytes_on_the_wire() {
        let all: RankSet = (0..100_000).collect();
        let bytes = postcard::to_stdvec(&all).unwrap();
        assert!(bytes.len() < 64);
        assert_eq!(postcard::from_bytes::<RankSet>(&bytes).unwrap(), all);
    }

    #[test]
    fn the_minority_is_everyone_on_a_tie() {
        let mut sides = Cohorts::default();
        sides.add('a', &RankSet::one(0));
        sides.add('b', &RankSet::one(1));
        assert_eq!(sides.minority(), RankSet::all(2));
        sides.add('a', &RankSet::one(2));
        assert_eq!(sides.minority(), RankSet::one(1));
    }
}
