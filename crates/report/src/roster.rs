//! Chooses the cohorts to show, and their order.

use std::cmp::Reverse;
use std::collections::HashMap;

use rankwatch_core::types::incident::{Cohort, Incident};
use rankwatch_core::types::ranks::RankSet;
use rankwatch_core::types::stack::leading;

use crate::pattern::{blend, shape};
use crate::words::count;
use crate::{divergence, track};

/// One cohort, or several that do the same kind of thing on the same line of the user's code.
pub struct Entry<'a> {
    pub ranks: RankSet,
    pub doing: String,
    pub culprits: RankSet,
    pub cohorts: u64,
    /// Supplies the stacks.
    pub first: &'a Cohort,
}

impl Entry<'_> {
    pub fn is_culprit(&self) -> bool {
        !self.culprits.is_empty()
    }

    /// A cohort can hold innocent ranks too, and they must not be blamed.
    pub fn blame(&self) -> Option<String> {
        blame(&self.ranks, &self.culprits)
    }

    pub fn merged(&self) -> Option<String> {
        let rank = self.first.ranks.first().filter(|_| self.cohorts > 1)?;
        let cohorts = count(self.cohorts, "similar cohort");
        let star = if self.doing == self.first.doing { "" } else { "; * is a number that varies" };
        Some(format!("{cohorts}, with the stack of rank {rank}{star}"))
    }
}

pub fn blame(ranks: &RankSet, culprits: &RankSet) -> Option<String> {
    let guilty = ranks & culprits;
    match guilty.len() {
        0 => None,
        _ if guilty == *ranks => Some(guilty.verb("culprit", "culprits").to_owned()),
        number => Some(format!("includes {}", count(number, "culprit"))),
    }
}

/// Culprits first, then the ranks at the point of divergence, then the largest. Similar cohorts
/// merge only if there are more than `room`.
pub fn entries(incident: &Incident, room: usize) -> Vec<Entry<'_>> {
    let crowded = incident.cohorts.len() > room;
    let mut entries: Vec<Entry> = Vec::new();
    let mut places = HashMap::new();
    for cohort in &incident.cohorts {
        let culprits = &cohort.ranks & &incident.culprits;
        let line = leading(&cohort.stack).map(|frame| (&frame.file, frame.line));
        let key = (culprits.is_empty(), shape(&cohort.doing), line, cohort.loaders.is_empty());
        let place =
            if crowded { *places.entry(key).or_insert(entries.len()) } else { entries.len() };
        if let Some(entry) = entries.get_mut(place) {
            entry.ranks |= &cohort.ranks;
            entry.culprits |= &culprits;
            entry.cohorts += 1;
            blend(&mut entry.doing, &cohort.doing);
        } else {
            let (ranks, doing) = (cohort.ranks.clone(), cohort.doing.clone());
            entries.push(Entry { ranks, doing, culprits, cohorts: 1, first: cohort });
        }
    }
    let near =
        divergence::find(&track::tracks(incident)).map(|found| found.ranks).unwrap_or_default();
    entries.sort_by_cached_key(|entry| {
        (
            !entry.is_culprit(),
            !entry.ranks.overlaps(&near),
            Reverse(entry.ranks.len()),
            entry.ranks.first(),
        )
    });
    entries
}

/// Splits a list that has its culprits first into what fits and the rest. A third of the room is
/// kept for the others, since culprits mean little without something to compare them with.
pub fn split<T>(items: Vec<T>, room: usize, is_culprit: impl Fn(&T) -> bool) -> (Vec<T>, Vec<T>) {
    let (mut culprits, mut others): (Vec<_>, Vec<_>) = items.into_iter().partition(is_culprit);
    let mut rest = culprits.split_off(culprits.len().min(room - others.len().min(room / 3)));
    rest.extend(others.split_off(others.len().min(room - culprits.len())));
    culprits.extend(others);
    (culprits, rest)
}

/// Reads "96 ranks in 12 cohorts, 3 culprits among them".
pub fn tally(entries: &[Entry]) -> String {
    let cohorts = count(entries.iter().map(|entry| entry.cohorts).sum(), "cohort");
    let ranks = count(entries.iter().map(|entry| entry.ranks.len()).sum(), "rank");
    match entries.iter().map(|entry| entry.culprits.len()).sum() {
        0 => format!("{ranks} in {cohorts}"),
        culprits => format!("{ranks} in {cohorts}, {} among them", count(culprits, "culprit")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{many_groups, scattered};

    #[test]
    fn a_thousand_groups_on_one_line_are_one_entry() {
        let incident = many_groups();
        let entries = entries(&incident, 10);
        assert_eq!(entries.len(), 2);
        assert_eq!(entries[0].ranks, RankSet::one(9001));
        assert_eq!(entries[1].ranks.len(), 9999);
        assert_eq!(entries[1].doing, "waiting in all_reduce #41 of group *");
    }

    #[test]
    fn those_who_wait_for_the_culprit_come_next() {
        let incident = many_groups();
        assert_eq!(entries(&incident, 2000)[1].ranks.first(), Some(9000));
    }

    #[test]
    fn culprits_do_not_crowd_out_everyone_else() {
        let mut incident = scattered();
        incident.culprits = (0..4000).collect();
        let (shown, rest) = split(entries(&incident, 9), 9, Entry::is_culprit);
        assert_eq!(shown.iter().map(Entry::is_culprit).filter(|is_culprit| *is_culprit).count(), 6);
        assert_eq!(tally(&rest), "9,982 ranks in 4,991 cohorts, 3,988 culprits among them");
    }

    #[test]
    fn innocent_ranks_are_not_blamed() {
        assert_eq!(blame(&RankSet::all(4), &RankSet::one(1)).unwrap(), "includes 1 culprit");
    }
}
