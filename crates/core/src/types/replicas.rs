//! Tensors that must be equal on several ranks, and how they have been found to differ.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::types::ranks::{Cohorts, RankSet};

/// A hash of a set's members, and of its tensors' names and shapes.
pub type SetKey = u64;

/// Tensors of one kind that the same ranks hold, as they lie in this rank's commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaSet {
    pub key: SetKey,
    pub members: RankSet,
    /// They are trained parameters. Others may be each rank's own, for all that is declared.
    pub is_trained: bool,
    /// The script has a model averager, so they are meant to differ at times.
    pub is_averaged: bool,
    pub names: Vec<String>,
    /// Each one's bytes in the slot, or those of the digest that a GPU has made of it.
    pub spans: Vec<Range<u64>>,
}

/// For each set that was equal and is not, the ranks by their digests of it.
pub type Sides = BTreeMap<SetKey, Cohorts<u64>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    /// Reads "model.fc.weight and other tensors".
    pub what: String,
    pub sides: Sides,
}

impl Divergence {
    pub fn culprits(&self) -> RankSet {
        self.sides.values().fold(RankSet::default(), |all, sides| all | &sides.minority())
    }

    pub fn ranks(&self) -> RankSet {
        self.sides.values().fold(RankSet::default(), |all, sides| all | &sides.ranks())
    }

    /// Whether more than two ranks are involved, of which no two agree.
    pub fn is_everywhere(&self) -> bool {
        let all_differ = |sides: &Cohorts<u64>| sides.len() as u64 == sides.ranks().len();
        self.ranks().len() > 2 && self.sides.values().all(all_differ)
    }

    /// Reads "model.fc.weight, between rank 1 and ranks 0, 2".
    pub fn describe(&self) -> String {
        let (what, culprits) = (&self.what, self.culprits());
        let others = self.ranks() - &culprits;
        match others.is_empty() {
            true => format!("{what}, between {culprits}"),
            false => format!("{what}, between {culprits} and {others}"),
        }
    }

    /// The ranks whose digests were other than these, which a replay has given.
    pub fn unlike(&self, replayed: &Sides) -> RankSet {
        let mut ranks = RankSet::default();
        for (key, sides) in &self.sides {
            for (digest, theirs) in sides.iter() {
                let same = replayed.get(key).map(|now| now.matching(|found| found == digest));
                ranks |= &(theirs - &same.unwrap_or_default());
            }
        }
        ranks
    }

    /// Whether the replay's divergence is this one over again.
    ///
    /// Kernels that are not deterministic give every rank new digests. If only some have new ones,
    /// the step can be reproduced and the divergence cannot.
    pub fn is_repeated_by(&self, replayed: &Self) -> bool {
        let unlike = self.unlike(&replayed.sides);
        self.culprits() == replayed.culprits() && (unlike.is_empty() || unlike == self.ranks())
    }
}
