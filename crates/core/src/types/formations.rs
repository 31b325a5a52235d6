//! The lists of ranks that a worker has passed to `new_group`.
//!
//! torch names a group by how many came before it, so all ranks must make the same calls.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::types::ranks::{Cohorts, Rank, RankSet};
use crate::types::stack::Stack;

const KEPT: usize = 128;

/// Names a call of `new_group`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupName {
    /// Tells the job's default groups apart.
    pub world: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formation {
    pub name: GroupName,
    pub listed: RankSet,
    pub stack: Stack,
}

impl Formation {
    /// Whether this rank goes on to meet others under that name.
    pub fn involves(&self, me: Rank) -> bool {
        self.listed.contains(me) && self.listed.len() > 1
    }
}

#[derive(Default)]
pub struct Formations {
    recent: VecDeque<Formation>,
    /// Of the calls from this number on, all that involve this rank are in `recent`.
    complete_from: u64,
}

/// The calls of many ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FormationView {
    /// Each group of several ranks: its name, its list, and the members that passed that list.
    pub groups: Vec<(GroupName, RankSet, RankSet)>,
    /// The first and the last call for which `groups` speaks for a rank.
    pub known: Cohorts<(GroupName, GroupName)>,
}

impl FormationView {
    pub fn merge(&mut self, other: Self) {
        self.known.merge(other.known);
        for (name, listed, callers) in other.groups {
            let start = self.groups.partition_point(|(known, ..)| *known < name);
            let mut namesakes = self.groups[start..].iter_mut().take_while(|group| group.0 == name);
            match namesakes.find(|group| group.1 == listed) {
                Some((_, _, known)) => *known |= &callers,
                None => self.groups.insert(start, (name, listed, callers)),
            }
        }
    }
}

impl Formations {
    pub fn add(&mut self, me: Rank, formation: Formation) {
        if self.recent.back().is_none_or(|last| last.name.world != formation.name.world) {
            *self = Self { recent: VecDeque::new(), complete_from: formation.name.number };
        }
        if self.recent.len() == KEPT {
            let index = self.recent.iter().position(|call| !call.involves(me));
            let dropped = self.recent.remove(index.unwrap_or(0));
            if let Some(dropped) = dropped.filter(|_| index.is_none()) {
                self.complete_from = dropped.name.number + 1;
            }
        }
        self.recent.push_back(formation);
    }

    pub fn named(&self, name: GroupName) -> Option<&Formation> {
        self.recent.iter().rfind(|call| call.name == name)
    }

    pub fn draw(&self, me: Rank) -> FormationView {
        let (mut view, own) = (FormationView::default(), RankSet::one(me));
        let involved = self.recent.iter().filter(|call| call.involves(me));
        view.groups.extend(involved.map(|call| (call.name, call.listed.clone(), own.clone())));
        if let Some(last) = self.recent.back() {
            let first = GroupName { number: self.complete_from, ..last.name };
            view.known.add((first, last.name), &own);
        }
        view
    }
}
