//! What keepers tell each other about a commit whose replicas may differ.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::types::ranks::{Cohorts, RankSet};
use crate::types::replicas::{Divergence, SetKey};

/// The part of a job view that is about the undecided commit's replicas.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaView {
    pub sets: BTreeMap<SetKey, SetView>,
    /// The answer to [`Review::Inspect`].
    pub tensors: Option<TensorView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetView {
    pub members: RankSet,
    pub is_trained: bool,
    pub is_averaged: bool,
    /// At the last good commit.
    pub was_equal: bool,
    pub sides: Cohorts<u64>,
}

/// The tensors of one set. Its size does not grow with the number of ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorView {
    pub key: SetKey,
    pub ranks: RankSet,
    pub names: Vec<String>,
    /// `None` where these ranks differ.
    pub digests: Vec<Option<u64>>,
}

impl ReplicaView {
    pub fn merge(&mut self, other: Self) {
        for (key, theirs) in other.sets {
            if let Some(ours) = self.sets.get_mut(&key) {
                ours.is_averaged |= theirs.is_averaged;
                ours.was_equal &= theirs.was_equal;
                ours.sides.merge(theirs.sides);
            } else {
                self.sets.insert(key, theirs);
            }
        }
        match (&mut self.tensors, other.tensors) {
            (Some(ours), Some(theirs)) if ours.key == theirs.key => {
                ours.ranks |= &theirs.ranks;
                for (digest, other) in ours.digests.iter_mut().zip(theirs.digests) {
                    digest.take_if(|digest| Some(*digest) != other);
                }
            }
            (None, theirs) => self.tensors = theirs,
            _ => {}
        }
    }
}

/// What rank 0 makes of a commit that is whole everywhere, and whose replicas keep it from counting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Review {
    /// The next query is to show this set's tensors.
    Inspect(SetKey),
    /// Rank 0 raises this fault.
    Diverged(Divergence),
    /// Nothing that was equal differs.
    Passed {
        /// These sets are not compared again: they have never been equal.
        ignored: Vec<SetKey>,
        /// For the incidents whose replay this is, by their file names: who was wrong.
        wrong: Vec<(String, RankSet)>,
        /// The hosts of the ranks in those incidents.
        hosts: Cohorts<String>,
    },
    /// The job goes on, and nothing is compared any more.
    GivenUp {
        warning: String,
        /// The incident that has been repeated, whose restart is given back.
        repeated: Option<String>,
    },
}
