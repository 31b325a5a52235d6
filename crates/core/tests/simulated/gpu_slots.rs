//! A simulated worker's GPU slots, and its offloads from them.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rankwatch_core::Time;
use rankwatch_core::types::commit::{CommitId, GPU_SLOTS, LagWish, Slot};

use crate::snapshots::Slots;

/// What a worker's GPU and bus are like.
#[derive(Clone, Default)]
pub struct Gpu {
    /// With fewer than two, the host's copy never lags.
    pub slots: u8,
    pub offload_takes: Duration,
    /// The commits for which it has no room.
    pub is_full_in: Range<u64>,
}

struct Offload {
    commit_id: CommitId,
    source: Slot,
    target: Slot,
    /// Once it has begun.
    due: Option<Time>,
}

#[derive(Default)]
pub struct GpuSlots {
    pub gpu: Gpu,
    pub is_on: bool,
    pub on_gpu: Option<Slot>,
    offloads: VecDeque<Offload>,
    /// How long all offloads that were ordered keep the bus busy.
    pub busy: Duration,
}

impl GpuSlots {
    pub fn hand_on(&self, resume: Option<Slot>) -> Self {
        let on_gpu = resume.filter(|slot| GPU_SLOTS.contains(slot));
        Self { gpu: self.gpu.clone(), is_on: on_gpu.is_some(), on_gpu, ..Self::default() }
    }

    pub fn wish(&self, count: u64) -> LagWish {
        let has_room = self.gpu.slots >= 2 && !self.gpu.is_full_in.contains(&count);
        if has_room { LagWish::Wants } else { LagWish::Refuses }
    }

    pub fn are_idle(&self) -> bool {
        self.on_gpu.is_none() && self.offloads.is_empty()
    }

    /// The GPU slot for that commit, if it is to have one. `None` if it has to wait.
    pub fn claim(&self, count: u64) -> Option<Option<Slot>> {
        if !self.is_on || self.wish(count) == LagWish::Refuses {
            return self.are_idle().then_some(None);
        }
        let is_free = |slot: &Slot| {
            self.on_gpu != Some(*slot) && self.offloads.iter().all(|one| one.source != *slot)
        };
        GPU_SLOTS.take(self.gpu.slots.into()).find(is_free).map(Some)
    }

    pub fn order(&mut self, commit_id: CommitId, source: Slot, target: Slot) {
        self.busy += self.gpu.offload_takes;
        self.offloads.push_back(Offload { commit_id, source, target, due: None });
    }

    /// Returns the commit that has just reached the host.
    pub fn tend(&mut self, now: Time, slots: &mut Slots) -> Option<CommitId> {
        let Offload { commit_id, source, target, due } = self.offloads.front_mut()?;
        assert_eq!(slots[usize::from(*source)], Some(*commit_id), "its GPU slot is written");
        let is_done = *due.get_or_insert(now + self.gpu.offload_takes) <= now;
        slots[usize::from(*target)] = is_done.then_some(*commit_id);
        is_done.then(|| self.offloads.pop_front())?.map(|offload| offload.commit_id)
    }
}
