//! Compares the split sizes of an `all_to_all` between ranks, in twelve bytes a rank.
//!
//! A rank adds a hash for each part that it sends, and takes one away for each that it expects, so
//! the ranks' sums cancel out. Two more sums weigh each hash by its sender and by its receiver,
//! and so what is left over shows where it comes from.

use std::hash::BuildHasher;
use std::ops::Add;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::types::ranks::{Rank, RankSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Splits(pub [u32; 3]);

impl Splits {
    pub fn sent(from: Rank, to: Rank, elements: u64) -> Self {
        let hash = FxBuildHasher.hash_one((from, to, elements));
        let hash = (FxBuildHasher.hash_one(hash ^ hash >> 29) >> 16) as u32;
        Self([1, from, to].map(|weight| hash.wrapping_mul(weight)))
    }

    pub fn expected(from: Rank, to: Rank, elements: u64) -> Self {
        Self(Self::sent(from, to, elements).0.map(u32::wrapping_neg))
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// The rank that sends all the parts in dispute, and the one that receives them, if any.
    pub fn ends(self, members: &RankSet) -> [Option<Rank>; 2] {
        let Self([hash, by_sender, by_receiver]) = self;
        [by_sender, by_receiver].map(|weighted| {
            let mut fitting = members.iter().filter(|rank| hash.wrapping_mul(*rank) == weighted);
            fitting.next().filter(|_| fitting.next().is_none())
        })
    }
}

impl Add for Splits {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].wrapping_add(other.0[index])))
    }
}

impl std::iter::Sum for Splits {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_over_names_the_ranks_that_disagree() {
        let mut random = fastrand::Rng::with_seed(3);
        let members = RankSet::all(64);
        for _ in 0..500 {
            let (from, to, size) = (random.u32(..64), random.u32(..63), random.u64(..5000));
            assert!((Splits::sent(from, to, size) + Splits::expected(from, to, size)).is_zero());
            let one = Splits::sent(from, to, size + 1) + Splits::expected(from, to, size);
            assert_eq!(one.ends(&members), [Some(from), Some(to)]);
            let moved = Splits::sent(from, to + 1, size) + Splits::expected(from, to + 1, size + 1);
            assert_eq!((one + moved).ends(&members), [Some(from), None]);
        }
    }
}
