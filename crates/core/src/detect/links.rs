//! Which keepers are neighbours, and which of them are alive.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::protocol::view::{JobView, Loss, Lost};
use crate::types::duration::Limit;
use crate::types::ranks::{Rank, RankSet};

pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A neighbour that has been silent for this long neither leads nor is waited for.
const QUIET: Duration = Duration::from_millis(1500);
/// An outage begins up to a heartbeat after the last word, and ends a redial before the next.
const MARGIN: Duration = Duration::from_millis(500);
/// How far apart the keepers of one host fall silent.
const SPREAD: Duration = Duration::from_millis(300);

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

/// Why two keepers of one job cannot link up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Version,
    Token,
}

struct Link {
    rank: Rank,
    heard_at: Time,
    /// Until when its keeper counts as there, because queries reach it by other links.
    vouched_until: Time,
    ended: Option<Lost>,
    peer: Box<Peer>,
}

impl Link {
    fn is_lively(&self, now: Time) -> bool {
        self.ended.is_none() && now < self.heard_at + QUIET
    }

    /// One missed heartbeat is no silence, however short the limit.
    fn is_silent(&self, now: Time, unreachable: Limit) -> bool {
        unreachable.is_some_and(|limit| now >= self.heard_at + limit.max(QUIET))
    }

    /// Whether the outage is proven to be longer than the limit. By then the links to the other
    /// ranks of that host are silent too.
    fn is_overdue(&self, now: Time, unreachable: Limit) -> bool {
        let last_sign = self.heard_at.max(self.vouched_until);
        unreachable.is_some_and(|limit| now >= last_sign + (limit + MARGIN).max(QUIET + SPREAD))
    }
}

/// In the order of ranks.
#[derive(Default)]
pub struct Links(Vec<Link>);

impl Links {
    fn find(&self, rank: Rank) -> Result<usize, usize> {
        self.0.binary_search_by_key(&rank, |link| link.rank)
    }

    pub fn open(&mut self, now: Time, peer: Peer) {
        let (rank, peer) = (peer.rank, Box::new(peer));
        let link = Link { rank, heard_at: now, vouched_until: now, ended: None, peer };
        match self.find(rank) {
            Ok(index) => self.0[index] = link,
            Err(index) => self.0.insert(index, link),
        }
    }

    pub fn hear(&mut self, now: Time, rank: Rank) {
        if let Ok(index) = self.find(rank) {
            self.0[index].heard_at = now;
        }
    }

    pub fn vouch(&mut self, until: Time, ranks: &RankSet) {
        let links = self.0.iter_mut().filter(|link| ranks.contains(link.rank));
        links.for_each(|link| link.vouched_until = until);
    }

    pub fn end(&mut self, rank: Rank, how: Lost) {
        if let Ok(index) = self.find(rank) {
            self.0[index].ended.get_or_insert(how);
        }
    }

    pub fn was_ever_open(&self, rank: Rank) -> bool {
        self.find(rank).is_ok()
    }

    /// The neighbours that can be written to.
    pub fn connected(&self) -> impl Iterator<Item = Rank> {
        self.0.iter().filter(|link| link.ended.is_none()).map(|link| link.rank)
    }

    /// The neighbours that can be expected to answer, lowest first.
    pub fn lively(&self, now: Time) -> impl Iterator<Item = Rank> {
        self.0.iter().filter(move |link| link.is_lively(now)).map(|link| link.rank)
    }

    /// The neighbours that are connected but do not answer.
    pub fn quiet(&self, now: Time) -> impl Iterator<Item = Rank> {
        let quiet = move |link: &&Link| link.ended.is_none() && !link.is_lively(now);
        self.0.iter().filter(quiet).map(|link| link.rank)
    }

    /// Whether a lower rank of the same host writes to the same report folder.
    pub fn has_spokesman(&self, now: Time, me: &Peer) -> bool {
        let mut lower = self.0.iter().filter(|link| link.rank < me.rank && link.is_lively(now));
        lower.any(|link| link.peer.host == me.host && link.peer.report_dir == me.report_dir)
    }

    /// The neighbour that is nearest to `to`, if it is nearer than `me`.
    pub fn toward(&self, now: Time, me: Rank, to: Rank, world_size: u32) -> Option<Rank> {
        let distance =
            |rank: Rank| rank.abs_diff(to).min(world_size.saturating_sub(rank.abs_diff(to)));
        let nearest = self.lively(now).min_by_key(|rank| distance(*rank));
        nearest.filter(|rank| distance(*rank) < distance(me))
    }

    /// How many neighbours are gone that did not say goodbye.
    pub fn missed(&self, now: Time, unreachable: Limit) -> usize {
        let missed = |link: &&Link| match link.ended {
            Some(how) => how != Lost::Goodbye,
            None => link.is_overdue(now, unreachable),
        };
        self.0.iter().filter(missed).count()
    }

    pub fn draw(&self, now: Time, unreachable: Limit, view: &mut JobView) {
        view.heard = self.lively(now).collect();
        for link in self.0.iter().filter(|link| !link.is_lively(now)) {
            let silent = link.is_silent(now, unreachable).then_some(Lost::Silent);
            if let Some(how) = link.ended.or(silent) {
                let loss = Loss { how, host: link.peer.host.clone() };
                view.lost.add(loss, &RankSet::one(link.rank));
            }
            if link.ended.is_none() && !link.is_overdue(now, unreachable) {
                view.quiet.insert(link.rank);
            }
        }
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
