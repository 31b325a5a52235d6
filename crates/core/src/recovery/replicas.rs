//! The digests of this rank's replicas, and what rank 0 concludes where they differ.
//!
//! The ranks' shares of a vote cancel out if all replicas are equal, and only then does the commit
//! count. Otherwise queries collect the digests, until a review has ended the commit or the doubt.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use crate::protocol::replicas::{ReplicaView, Review, SetView, TensorView};
use crate::protocol::view::JobView;
use crate::types::ranks::{Cohorts, Rank, RankSet};
use crate::types::replicas::{Divergence, ReplicaSet, SetKey, Sides};

#[derive(Default)]
pub struct Replicas {
    /// As the worker has declared them.
    sets: Vec<ReplicaSet>,
    /// Of the undecided commit: for each of `sets`, those of its tensors.
    digests: Vec<Vec<u64>>,
    inspected: Option<SetKey>,
    /// This attempt has had its `diverged`.
    has_diverged: bool,

    /// The sets of the last good commit.
    equal: BTreeSet<SetKey>,
    ignored: BTreeSet<SetKey>,
    is_given_up: bool,
    /// The faults that the next commit replays, with their incidents' file names.
    replayed: Vec<(String, Divergence)>,
}

impl Replicas {
    /// Between two commits.
    pub fn declare(&mut self, mut sets: Vec<ReplicaSet>) {
        sets.retain(|set| !self.is_given_up && !self.ignored.contains(&set.key));
        self.sets = sets;
        self.begin_commit();
    }

    pub fn begin_commit(&mut self) {
        (self.digests, self.inspected) = (Vec::new(), None);
    }

    /// What to digest in a commit's slot.
    pub fn spans(&self) -> Vec<Range<u64>> {
        self.sets.iter().flat_map(|set| set.spans.iter().cloned()).collect()
    }

    /// One for each span. With any other number, this rank takes no more part.
    pub fn note_digests(&mut self, digests: Vec<u64>) {
        if digests.len() != self.sets.iter().map(|set| set.spans.len()).sum::<usize>() {
            self.sets.clear();
        }
        let mut digests = digests.into_iter();
        let of_set = |set: &ReplicaSet| digests.by_ref().take(set.spans.len()).collect();
        self.digests = self.sets.iter().map(of_set).collect();
    }

    fn digested(&self) -> impl Iterator<Item = (&ReplicaSet, &Vec<u64>)> {
        self.sets.iter().zip(&self.digests)
    }

    /// This rank's part of [`Vote::replicas`](crate::types::commit::Vote::replicas).
    pub fn share(&self, me: Rank) -> u64 {
        let shares = self.digested().map(|(set, digests)| {
            let hash = FxBuildHasher.hash_one((set.key, digest_of(digests)));
            let times = if set.members.first() == Some(me) { set.members.len() } else { 0 };
            hash.wrapping_mul(1u64.wrapping_sub(times))
        });
        let is_reviewed_even_if_equal = !self.replayed.is_empty();
        shares.fold(is_reviewed_even_if_equal.into(), u64::wrapping_add)
    }

    pub fn note_good_commit(&mut self) {
        self.equal = self.digested().map(|(set, _)| set.key).collect();
        self.begin_commit();
    }

    /// The ranks on which this tensor was equal at the last good commit.
    pub fn holders_of(&self, name: &str) -> Option<&RankSet> {
        let mut equal = self.sets.iter().filter(|set| self.equal.contains(&set.key));
        let set = equal.find(|set| set.names.iter().any(|known| known == name))?;
        (!set.is_averaged).then_some(&set.members)
    }

    /// `fault` is the one that the job restarts for, if that is a `diverged`.
    pub fn begin_attempt(&mut self, fault: Option<(String, Divergence)>) {
        self.declare(Vec::new());
        self.has_diverged = false;
        self.replayed.extend(fault);
    }

    pub fn is_replaying(&self, me: Rank) -> bool {
        self.replayed.iter().any(|(_, divergence)| divergence.ranks().contains(me))
    }

    pub fn draw(&self, me: Rank) -> ReplicaView {
        let (mut view, me) = (ReplicaView::default(), RankSet::one(me));
        for (set, digests) in self.digested() {
            let ReplicaSet { key, is_trained, is_averaged, .. } = *set;
            let (members, was_equal) = (set.members.clone(), self.equal.contains(&key));
            let mut sides = Cohorts::default();
            sides.add(digest_of(digests), &me);
            view.sets.insert(key, SetView { members, is_trained, is_averaged, was_equal, sides });
            if self.inspected == Some(key) {
                let (names, digests) = (set.names.clone(), digests.iter().map(|one| Some(*one)));
                let (ranks, digests) = (me.clone(), digests.collect());
                view.tensors = Some(TensorView { key, ranks, names, digests });
            }
        }
        view
    }

    /// On rank 0, with the answers of all ranks. `obstacle` is why the job cannot go back.
    pub fn review(&self, view: &JobView, obstacle: Option<&str>) -> Review {
        let (mut parted, mut never_equal, mut ignored) = (Sides::new(), Sides::new(), Vec::new());
        let sets = &view.replicas.sets;
        for (key, set) in sets {
            let is_on_all = set.sides.ranks() == set.members;
            match (is_on_all, set.sides.len(), set.was_equal, set.is_trained) {
                (true, 1, ..) => {}
                (true, _, true, _) => drop(parted.insert(*key, set.sides.clone())),
                (true, _, _, true) => drop(never_equal.insert(*key, set.sides.clone())),
                _ => ignored.push(*key),
            }
        }
        let were_equal = !parted.is_empty();
        let sides = if were_equal { parted } else { never_equal };
        let Some(&key) = sides.keys().min_by_key(|key| !sets[key].is_trained) else {
            return Review::Passed { ignored, wrong: self.wrong(view), hosts: view.hosts.clone() };
        };
        let is_answer = |found: &&TensorView| found.key == key && found.ranks == sets[&key].members;
        let Some(tensors) = view.replicas.tensors.as_ref().filter(is_answer) else {
            return Review::Inspect(key);
        };
        let is_averaged = sides.keys().any(|key| sets[key].is_averaged);
        let divergence = Divergence { what: differing(tensors, sides.len() > 1), sides };
        let repeated = self.replayed.iter().find(|(_, old)| old.is_repeated_by(&divergence));
        let why = match obstacle {
            _ if repeated.is_some() => {
                "The replay has repeated that, so the script does it, and the restart is given back"
            }
            _ if is_averaged => "That is to be expected with a model averager",
            _ if !were_equal || divergence.is_everywhere() => {
                "Unless that is meant, check that each forward pass goes through the DDP wrapper, \
                 and that all ranks begin alike and make the same update"
            }
            _ if self.has_diverged => "The script has gone on without loading equal values",
            Some(obstacle) => obstacle,
            None => return Review::Diverged(divergence),
        };
        let warning = format!(
            "the replicas have diverged in {}. {why}. Training goes on, and replicas are not \
             compared again.",
            divergence.describe()
        );
        Review::GivenUp { warning, repeated: repeated.map(|(name, _)| name.clone()) }
    }

    /// A rank was wrong if the replay has given the digests that others had, and not its own.
    fn wrong(&self, view: &JobView) -> Vec<(String, RankSet)> {
        let sets = view.replicas.sets.iter();
        let now: Sides = sets.map(|(key, set)| (*key, set.sides.clone())).collect();
        let proven = self.replayed.iter().filter_map(|(name, divergence)| {
            let wrong = divergence.unlike(&now);
            let has_a_witness = |sides: &Cohorts<u64>| !sides.ranks().is_subset(&wrong);
            divergence.sides.values().all(has_a_witness).then(|| (name.clone(), wrong))
        });
        proven.collect()
    }

    pub fn follow(&mut self, review: &Review) {
        match review {
            Review::Inspect(key) => self.inspected = Some(*key),
            Review::Diverged(_) => self.has_diverged = true,
            Review::Passed { ignored, .. } => {
                self.ignored.extend(ignored);
                self.replayed.clear();
                let digested = self.sets.drain(..).zip(self.digests.drain(..));
                let kept = digested.filter(|(set, _)| !self.ignored.contains(&set.key));
                (self.sets, self.digests) = kept.unzip();
            }
            Review::GivenUp { .. } => *self = Self { is_given_up: true, ..Self::default() },
        }
    }
}

fn digest_of(digests: &[u64]) -> u64 {
    FxBuildHasher.hash_one(digests)
}

fn differing(tensors: &TensorView, has_other_sets: bool) -> String {
    let all = tensors.names.iter().zip(&tensors.digests);
    let mut names = all.filter(|(_, digest)| digest.is_none()).map(|(name, _)| name.as_str());
    let first = names.next().unwrap_or("a tensor");
    match has_other_sets || names.next().is_some() {
        true => format!("{first} and other tensors"),
        false => first.to_owned(),
    }
}
