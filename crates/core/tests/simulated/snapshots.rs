//! A simulated worker's commits, and the slots that it copies them to.

use rankwatch_core::node::Event;
use rankwatch_core::protocol::worker_message::{Commit, FromWorker, ToWorker, WorkerConfig};
use rankwatch_core::types::commit::{CommitId, GPU_SLOTS, Resolution, Slot};

use crate::gpu_slots::GpuSlots;

/// Each is `None` while it is empty or being written.
pub type Slots = [Option<CommitId>; GPU_SLOTS.end as usize];

#[derive(Default)]
pub struct Snapshots {
    pub slots: Slots,
    pub gpu_slots: GpuSlots,
    /// The last commit that this worker was told to be good.
    pub counted: Option<CommitId>,
    /// How many calls came before each commit.
    pub calls_before: Vec<usize>,
    /// All ranks are to stop at the commit that has just counted.
    pub is_at_last: bool,
    /// Its script does not compile.
    pub refuses_restarts: bool,
    pub is_to_stop: bool,
    /// Its copies also wait for calls that come after their commit, as CUDA can have it.
    pub has_one_queue: bool,
    restart_wanted: Option<u32>,
    is_to_restart: bool,
    /// The last commit is one to stop at, if it is so on all ranks.
    may_be_last: bool,
    is_to_go_on: bool,
    round: u32,
    next: Slot,
    /// That of the undecided commit.
    written: Slot,
    undecided: Option<CommitId>,
    paused: bool,
    waiting: bool,
}

impl Snapshots {
    pub fn hand_on(&self, worker_config: &WorkerConfig) -> Self {
        Self {
            slots: self.slots,
            gpu_slots: self.gpu_slots.hand_on(worker_config.resume),
            round: worker_config.round,
            next: worker_config.next,
            ..Self::default()
        }
    }

    /// False if it has to wait.
    pub fn commit(&mut self, calls: usize, outbox: &mut Vec<Event>) -> bool {
        if self.may_be_last {
            self.may_be_last = self.undecided.is_some() && !self.is_to_go_on;
            return !self.may_be_last;
        }
        if self.undecided.is_some() && !self.paused {
            if !std::mem::replace(&mut self.waiting, true) {
                outbox.push(Event::Worker(FromWorker::AwaitsCommit(true)));
            }
            return false;
        }
        self.stop_waiting(outbox);
        let (count, written) = (self.calls_before.len() as u64 + 1, self.undecided.is_none());
        let Some(gpu_slot) = (if written { self.gpu_slots.claim(count) } else { Some(None) })
        else {
            return false;
        };
        self.calls_before.push(calls);
        let commit_id = CommitId { round: self.round, generation: 0, count };
        if written {
            self.written = gpu_slot.unwrap_or(self.next);
            (self.undecided, self.slots[usize::from(self.written)]) = (Some(commit_id), None);
        }
        if let Some(number) = self.restart_wanted.take() {
            self.is_to_restart = !self.refuses_restarts;
            let refusal = FromWorker::RefusesRestart(number, "SyntaxError".to_owned());
            outbox.extend(self.refuses_restarts.then_some(Event::Worker(refusal)));
        }
        let last = self.is_to_stop || self.is_to_restart;
        let commit = Commit {
            commit_id,
            call_id: calls as u64,
            origin: 0,
            waits: last,
            last,
            written,
            gpu_slot,
            lag: self.gpu_slots.wish(count),
            took: Default::default(),
        };
        outbox.push(Event::Worker(FromWorker::Commit(commit)));
        (self.may_be_last, self.is_to_go_on) = (last, false);
        !last
    }

    pub fn stop_waiting(&mut self, outbox: &mut Vec<Event>) {
        if std::mem::take(&mut self.waiting) {
            outbox.push(Event::Worker(FromWorker::AwaitsCommit(false)));
        }
    }

    /// As on a GPU, the copy follows the calls before it, even if those were cancelled.
    pub fn finish_copy(&mut self, open: &[usize]) {
        let Some(commit_id) = self.undecided else { return };
        let before = self.calls_before[commit_id.count as usize - 1];
        if open.iter().all(|index| *index >= before && !self.has_one_queue) {
            self.slots[usize::from(self.written)] = Some(commit_id);
        }
    }

    /// The exit waits until all hosts have the last commit.
    pub fn may_exit(&self) -> bool {
        self.gpu_slots.are_idle() && (self.undecided.is_none() || self.gpu_slots.gpu.slots == 0)
    }

    pub fn is_sealed(&self, (slot, seal): (Slot, u64)) -> bool {
        self.slots[usize::from(slot)].is_some_and(|commit_id| commit_id.seal() == seal)
    }

    /// Says whether the message was about commits.
    pub fn hear(&mut self, message: &ToWorker) -> bool {
        match *message {
            ToWorker::Counted { resolution, next } => {
                self.is_at_last = resolution == Resolution::Last;
                let is_good = resolution == Resolution::Good || self.is_at_last;
                let good = self.undecided.take().filter(|_| is_good);
                (self.counted, self.next, self.paused) = (good.or(self.counted), next, false);
            }
            ToWorker::Lag { is_on, on_gpu, next } => {
                (self.gpu_slots.is_on, self.gpu_slots.on_gpu, self.next) = (is_on, on_gpu, next);
            }
            ToWorker::Offload { commit_id, source, target } => {
                self.gpu_slots.order(commit_id, source, target);
            }
            ToWorker::CommitsPaused => self.paused = true,
            ToWorker::GoOn => self.is_to_go_on = true,
            ToWorker::Grow => self.is_to_stop = true,
            ToWorker::Restart(number) => {
                self.restart_wanted = number;
                self.is_to_restart &= number.is_some();
            }
            _ => return false,
        }
        true
    }
}
