//! The copies between keepers, and the state folder that their savers share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use rankwatch_core::Time;
use rankwatch_core::node::{Action, Event};
use rankwatch_core::types::commit::{CommitId, Slot};
use rankwatch_core::types::ranks::Rank;

use crate::program::ms;
use crate::snapshots::Slots;

struct Transfer {
    commit_id: CommitId,
    to: Rank,
    due: Time,
}

struct Saver {
    rank: Rank,
    /// The leader and the number of the save.
    draft: (Rank, u32),
    commit_id: CommitId,
    slot: Slot,
    due: Time,
}

#[derive(Default)]
struct Memory {
    pins: BTreeMap<CommitId, Slot>,
    held: BTreeSet<(CommitId, Rank)>,
    transfer: Option<Transfer>,
    savers: Vec<Saver>,
}

pub struct Storage {
    /// How long a copy or a saver takes, in milliseconds.
    pub takes: Range<u64>,
    /// The commit of each whole save, in order.
    pub saves: Vec<CommitId>,
    /// To whom each rank has last sent a copy.
    pub holders: BTreeMap<Rank, Rank>,
    memories: Vec<Memory>,
    drafts: BTreeMap<(Rank, u32), BTreeMap<Rank, CommitId>>,
    random: Rng,
}

impl Storage {
    pub fn new(world_size: u32, seed: u64) -> Self {
        let memories = (0..world_size).map(|_| Memory::default()).collect();
        let (saves, holders, drafts) = Default::default();
        Self { takes: 1..5, saves, holders, memories, drafts, random: Rng::with_seed(seed) }
    }

    /// Whether that keeper can rebuild the rank's part of the commit.
    pub fn holds(&self, keeper: Rank, commit_id: CommitId, rank: Rank) -> bool {
        self.memories[keeper as usize].held.contains(&(commit_id, rank))
    }

    /// Returns when it will be done.
    pub fn carry_out(&mut self, now: Time, me: Rank, action: Action) -> Time {
        let due = now + ms(self.random.u64(self.takes.clone()));
        let memory = &mut self.memories[me as usize];
        match action {
            Action::Pin { commit_id, slot } => drop(memory.pins.insert(commit_id, slot)),
            Action::Copy { commit_id, to, .. } => {
                memory.transfer = Some(Transfer { commit_id, to, due });
                self.holders.insert(me, to);
            }
            Action::Release { keep } => {
                memory.pins.retain(|commit_id, _| keep.contains(commit_id));
                memory.held.retain(|(commit_id, _)| keep.contains(commit_id));
                memory.transfer.take_if(|transfer| !keep.contains(&transfer.commit_id));
            }
            Action::Save(task) => {
                let (draft, commit_id, slot) =
                    ((task.leader, task.number), task.commit_id, task.slot);
                let saver = |rank| Saver { rank, draft, commit_id, slot, due };
                memory.savers = task.also_for.iter().chain([me]).map(saver).collect();
            }
            _ => memory.savers.clear(),
        }
        due
    }

    /// Ends what is due on this keeper, and returns who hears of it.
    pub fn tend(
        &mut self,
        now: Time,
        (me, slots): (Rank, &Slots),
        reaches: impl Fn(Rank) -> bool,
    ) -> Vec<(Rank, Event)> {
        let mut events = Vec::new();
        for (commit_id, slot) in &self.memories[me as usize].pins {
            assert_eq!(slots[usize::from(*slot)], Some(*commit_id), "a pinned slot is written");
        }
        if let Some(Transfer { commit_id, to, due }) = self.memories[me as usize].transfer
            && due <= now
            && reaches(to)
            && self.memories[to as usize].pins.contains_key(&commit_id)
        {
            self.memories[me as usize].transfer = None;
            self.memories[to as usize].held.insert((commit_id, me));
            events.extend([(to, Event::Holding(commit_id, me)), (me, Event::Copied(commit_id))]);
        }
        for saver in std::mem::take(&mut self.memories[me as usize].savers) {
            if saver.due <= now && self.write_part(me, slots, &saver) {
                events.push((me, Event::SaverEnded(saver.rank, None)));
            } else {
                self.memories[me as usize].savers.push(saver);
            }
        }
        events
    }

    /// Says whether the saver is done. Rank 0's waits for all parts, and publishes them.
    fn write_part(&mut self, me: Rank, slots: &Slots, saver: &Saver) -> bool {
        if saver.rank == me {
            assert_eq!(slots[usize::from(saver.slot)], Some(saver.commit_id));
        } else {
            assert!(self.holds(me, saver.commit_id, saver.rank));
        }
        let parts = self.drafts.entry(saver.draft).or_default();
        parts.insert(saver.rank, saver.commit_id);
        let publishes = saver.rank == 0 && parts.len() == self.memories.len();
        if publishes {
            assert!(parts.values().all(|part| *part == saver.commit_id), "mixed: {parts:?}");
            self.saves.push(saver.commit_id);
        }
        publishes || saver.rank != 0
    }
}
