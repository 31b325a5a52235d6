//! Finds the rank that the others wait for in step after step.
//!
//! Ranks need no common clock for that: it is the one that waits least. It must do so in nearly
//! every step of several windows in a row, and its stacks must not show it logging or saving.

use std::collections::BTreeMap;

use crate::detect::profile;
use crate::protocol::waits::{Pair, Profile, Waits, WaitsReply};
use crate::types::ranks::{Rank, RankSet};

/// A window has at least this many steps.
pub const WINDOW: usize = 20;
const FEWEST_WINDOWS: usize = 3;
/// A suspect whose stacks have not settled it by then is let be.
const MOST_WINDOWS: usize = 12;
const FEWEST_SAMPLES: f32 = 100.0;

/// Its work takes this much longer than that of the median rank,
const LEAST_SLOWDOWN: f32 = 0.07;
/// which waits for it for this share of the time,
const LEAST_COST: f32 = 0.04;
/// and for this many seconds in a step.
const LEAST_DELAY: f32 = 0.001;
/// Even its longer waits are shorter by this share than the median rank's shorter ones.
const LEAST_GAP: f32 = 0.02;

#[derive(Debug)]
pub struct Straggler {
    pub rank: Rank,
    pub host: String,
    /// The share of the job's time that the others wait for it.
    pub cost: f32,
    /// Reads "train.py:88 in main".
    pub line: Option<String>,
    pub summary: String,
}

/// A rank that was late in one window.
#[derive(Clone, Copy)]
struct Late {
    own: Waits,
    usual: Rank,
    cost: f32,
}

struct Suspicion {
    pair: Pair,
    windows: Vec<Late>,
}

/// Rank 0's. It lasts for the job.
#[derive(Default)]
pub struct Search {
    suspicion: Option<Suspicion>,
    named: RankSet,
    /// The ranks that were only logging or saving, with what that cost.
    cleared: BTreeMap<Rank, f32>,
}

impl Search {
    pub fn profiled(&self) -> Option<Pair> {
        self.suspicion.as_ref().map(|suspicion| suspicion.pair)
    }

    pub fn drop_suspicion(&mut self) {
        self.suspicion = None;
    }

    /// Takes one window of the whole job.
    pub fn judge(&mut self, reply: &WaitsReply) -> Option<Straggler> {
        let late = late_ranks(&reply.waits);
        let continued = self.suspicion.take().and_then(|mut suspicion| {
            let again = late.iter().find(|late| late.own.rank == suspicion.pair.suspect)?;
            let is_same_step =
                (0.5..2.0).contains(&(again.own.step / suspicion.windows[0].own.step));
            suspicion.windows.push(*again);
            is_same_step.then_some(suspicion)
        });
        let Some(mut suspicion) = continued else {
            self.suspicion = self.suspect(&late);
            return None;
        };
        let Pair { suspect, usual } = suspicion.pair;
        let windows = &mut suspicion.windows;
        windows.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let median = windows[windows.len() / 2];
        let profile_of = |rank| {
            let found = reply.profiles.iter().find(|profile| profile.rank == rank)?;
            (profile::samples(found) >= FEWEST_SAMPLES && found.throttling.is_some())
                .then_some(found)
        };
        let mut is_cleared = windows.len() >= MOST_WINDOWS;
        if let Some((own, other)) = profile_of(suspect).zip(profile_of(usual))
            && windows.len() >= FEWEST_WINDOWS
        {
            // Between these two shares of its delay, more samples are needed.
            let aside = profile::more_aside(own, other) / median.cost;
            if aside < 0.25 {
                self.named.insert(suspect);
                return Some(describe(median, own, other));
            }
            is_cleared |= aside >= 0.75;
        }
        if is_cleared {
            self.cleared.insert(suspect, median.cost);
        } else {
            self.suspicion = Some(suspicion);
        }
        None
    }

    /// A rank that waits for the straggler in one group is late in its others, so only the one
    /// that waits least is a suspect. Nor is one that is merely as late as a known one.
    fn suspect(&self, late: &[Late]) -> Option<Suspicion> {
        let worst = late.iter().min_by(|a, b| a.own.in_calls.total_cmp(&b.own.in_calls))?;
        let is_known = |late: &Late| {
            let cleared = self.cleared.get(&late.own.rank);
            self.named.contains(late.own.rank) || cleared.is_some_and(|was| late.cost < was * 1.5)
        };
        let is_alike = |late: &&Late| late.own.in_calls <= worst.own.in_calls + worst.cost / 2.0;
        if late.iter().filter(is_alike).any(is_known) {
            return None;
        }
        let pair = Pair { suspect: worst.own.rank, usual: worst.usual };
        Some(Suspicion { pair, windows: vec![*worst] })
    }
}

fn late_ranks(waits: &[Waits]) -> Vec<Late> {
    let mut waits = waits.to_vec();
    waits.sort_by(|a, b| a.group.cmp(&b.group).then(a.average.total_cmp(&b.average)));
    let mut late = Vec::new();
    for group in waits.chunk_by(|a, b| a.group == b.group) {
        let usual = group[group.len() / 2];
        for own in &group[..group.len() / 2] {
            let cost = usual.average - own.average;
            if cost >= LEAST_COST.max(LEAST_SLOWDOWN * (1.0 - usual.average))
                && cost * usual.step >= LEAST_DELAY
                && usual.lower_quartile - own.upper_quartile >= LEAST_GAP
                && usual.in_calls - own.in_calls >= LEAST_COST
            {
                late.push(Late { own: *own, usual: usual.rank, cost });
            }
        }
    }
    late
}

fn describe(late: Late, own: &Profile, usual: &Profile) -> Straggler {
    let Late { own: Waits { rank, step, on_gpu, .. }, cost, .. } = late;
    let about = if on_gpu { "at least" } else { "about" };
    let mut summary = format!(
        "rank {rank} on {} makes the others wait {:.0} ms in each step of {:.0} ms, which costs \
         the job {about} {:.0}% of its time.",
        own.host,
        cost * step * 1000.0,
        step * 1000.0,
        cost * 100.0
    );
    let slower = profile::slower_line(own, usual);
    let line = slower.or_else(|| profile::busiest_line(own)).map(ToString::to_string);
    if let Some(line) = &line {
        summary += &match slower {
            Some(_) => format!(" It loses that time at {line}."),
            None => format!(" No line stands out, and most of its time goes to {line}."),
        };
    }
    own.throttling.iter().flatten().for_each(|clause| summary += &format!(" {clause}."));
    Straggler { rank, host: own.host.clone(), cost, line, summary }
}
