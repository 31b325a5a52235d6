//! Which keepers are neighbours, and which of them are alive.

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::protocol::view::{JobView, Loss, Lost};
use crate::types::duration::Limit;
use crate::types::ranks::{Rank, RankSet};
use crate::types::timers;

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

/// Where a keeper is, whichever rank it serves.
#[derive(PartialEq, Eq)]
pub(crate) struct Identity {
    pub host: String,
    pub report_dir: Vec<u8>,
}

impl Peer {
    pub(crate) fn new(rank: Rank, identity: &Identity) -> Self {
        Self { rank, host: identity.host.clone(), report_dir: identity.report_dir.clone() }
    }

    pub(crate) fn split(self) -> (Rank, Identity) {
        (self.rank, Identity { host: self.host, report_dir: self.report_dir })
    }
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
    keeper: Box<Identity>,
}

impl Link {
    fn is_lively(&self, now: Time) -> bool {
        self.ended.is_none() && now < self.heard_at + timers::LINK_QUIET
    }

    /// One missed heartbeat is no silence, however short the limit.
    fn is_silent(&self, now: Time, unreachable: Limit) -> bool {
        unreachable.is_some_and(|limit| now >= self.heard_at + limit.max(timers::LINK_QUIET))
    }

    /// Whether the outage is proven to be longer than the limit. By then the links to the other
    /// ranks of that host are silent too.
    fn is_overdue(&self, now: Time, unreachable: Limit) -> bool {
        let last_sign = self.heard_at.max(self.vouched_until);
        unreachable.is_some_and(|limit| {
            now >= last_sign
                + (limit + timers::OUTAGE_MARGIN)
                    .max(timers::LINK_QUIET + timers::HOST_SILENCE_SPREAD)
        })
    }
}

/// In the order of ranks.
#[derive(Default)]
pub(crate) struct Links(Vec<Link>);

impl Links {
    fn find(&self, rank: Rank) -> Result<usize, usize> {
        self.0.binary_search_by_key(&rank, |link| link.rank)
    }

    pub fn open(&mut self, now: Time, peer: Peer) {
        let (rank, identity) = peer.split();
        let keeper = Box::new(identity);
        let link = Link { rank, heard_at: now, vouched_until: now, ended: None, keeper };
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

    pub fn host(&self, rank: Rank) -> Option<&str> {
        Some(&self.0[self.find(rank).ok()?].keeper.host)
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
    pub fn has_spokesman(&self, now: Time, rank: Rank, identity: &Identity) -> bool {
        let mut lower = self.0.iter().filter(|link| link.rank < rank && link.is_lively(now));
        lower.any(|link| *link.keeper == *identity)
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
                let loss = Loss { how, host: link.keeper.host.clone() };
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
    use crate::types::commit::{children, parent};

    #[test]
    fn the_tree_of_commits_spans_the_job_along_links() {
        for size in [1, 2, 3, 8, 100] {
            let edges = (0..size).flat_map(|up| children(up, size).map(move |down| (up, down)));
            let edges: Vec<_> = edges.collect();
            assert_eq!(edges.len() as u32, size - 1);
            for (up, down) in edges {
                assert_eq!(parent(down), Some(up));
                assert!(neighbours(up, size).contains(&down));
            }
        }
    }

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
