//! Which keepers are neighbours, and which of them are alive.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::duration::{Limit, spent};
use crate::picture::{Loss, Lost, Picture};
use crate::ranks::{Rank, RankSet};

pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A neighbour that has been silent for this long neither leads nor is waited for.
const QUIET: Duration = Duration::from_millis(1500);

/// The ranks at every power-of-two distance around the ring: about 2 log n of them.
pub fn neighbours(rank: Rank, world_size: u32) -> Vec<Rank> {
    let (rank, size) = (u64::from(rank), u64::from(world_size));
    let steps = (0..32).map(|bit| 1 << bit).take_while(|step| *step < size);
    let both_ways = steps.flat_map(|step| [rank + step, rank + size - step]);
    let set: RankSet = both_ways.map(|other| (other % size) as Rank).collect();
    set.iter().collect()
}

/// How a keeper introduces itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub rank: Rank,
    pub host: String,
    pub report_dir: Vec<u8>,
}

struct Link {
    peer: Peer,
    heard_at: Time,
    ended: Option<Lost>,
}

#[derive(Default)]
pub struct Links(BTreeMap<Rank, Link>);

impl Links {
    pub fn open(&mut self, now: Time, peer: Peer) {
        self.0.insert(peer.rank, Link { peer, heard_at: now, ended: None });
    }

    pub fn hear(&mut self, now: Time, rank: Rank) {
        if let Some(link) = self.0.get_mut(&rank) {
            link.heard_at = now;
        }
    }

    pub fn end(&mut self, rank: Rank, how: Lost) {
        if let Some(link) = self.0.get_mut(&rank) {
            link.ended.get_or_insert(how);
        }
    }

    pub fn was_ever_open(&self, rank: Rank) -> bool {
        self.0.contains_key(&rank)
    }

    /// The neighbours that can be written to.
    pub fn connected(&self) -> impl Iterator<Item = Rank> {
        self.0.values().filter(|link| link.ended.is_none()).map(|link| link.peer.rank)
    }

    /// The neighbours that can be expected to answer.
    pub fn lively(&self, now: Time) -> impl Iterator<Item = &Peer> {
        let lively = move |link: &&Link| link.ended.is_none() && now < link.heard_at + QUIET;
        self.0.values().filter(lively).map(|link| &link.peer)
    }

    /// The neighbour that is nearest to `to`, if it is nearer than `me`.
    pub fn toward(&self, now: Time, me: Rank, to: Rank, world_size: u32) -> Option<Rank> {
        let distance =
            |rank: Rank| rank.abs_diff(to).min(world_size.saturating_sub(rank.abs_diff(to)));
        let nearest = self.lively(now).map(|peer| peer.rank).min_by_key(|rank| distance(*rank));
        nearest.filter(|rank| distance(*rank) < distance(me))
    }

    fn losses(&self, now: Time, unreachable: Limit) -> impl Iterator<Item = (&Peer, Lost)> {
        // One missed heartbeat is no silence, however short the limit.
        let limit = unreachable.map(|limit| limit.max(QUIET));
        self.0.values().filter_map(move |link| {
            let silent = spent(limit, now.saturating_sub(link.heard_at));
            Some((&link.peer, link.ended.or(silent.then_some(Lost::Silent))?))
        })
    }

    /// Whether a neighbour is gone that did not say goodbye.
    pub fn misses_someone(&self, now: Time, unreachable: Limit) -> bool {
        self.losses(now, unreachable).any(|(_, how)| how != Lost::Goodbye)
    }

    pub fn draw(&self, now: Time, unreachable: Limit, picture: &mut Picture) {
        picture.heard = self.lively(now).map(|peer| peer.rank).collect();
        for (peer, how) in self.losses(now, unreachable) {
            picture.lost.add(Loss { how, host: peer.host.clone() }, &RankSet::one(peer.rank));
        }
    }

    /// The neighbours that are connected but do not answer.
    pub fn quiet(&self, now: Time) -> RankSet {
        let lively: RankSet = self.lively(now).map(|peer| peer.rank).collect();
        self.connected().collect::<RankSet>() - &lively
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbourhood_is_mutual_and_logarithmic() {
        for size in [1, 2, 3, 7, 64, 100] {
            for rank in 0..size {
                let near = neighbours(rank, size);
                assert!(!near.contains(&rank));
                assert!(near.iter().all(|&other| neighbours(other, size).contains(&rank)));
            }
        }
        assert_eq!(neighbours(5, 100_000).len(), 34);
    }
}
