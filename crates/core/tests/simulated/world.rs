//! The workers of a job and the backends between them, with no keepers.

use rankwatch_core::Time;

use crate::backend::Backend;
use crate::program::Program;
use crate::worker::Worker;

pub struct World<'a> {
    pub program: &'a Program,
    pub workers: Vec<Worker>,
    pub backend: Backend,
}

/// What becomes of a program that nothing watches.
#[derive(Debug)]
pub struct Truth {
    pub diverged_at: Option<Time>,
    /// When the last thing happened.
    pub still_at: Time,
    pub hangs: bool,
}

impl<'a> World<'a> {
    pub fn new(program: &'a Program) -> Self {
        let workers = program.scripts.iter().cloned().map(Worker::new).collect();
        Self { program, workers, backend: Backend::default() }
    }

    /// Does all that can happen at `now`, and returns when more can.
    pub fn settle(&mut self, now: Time) -> Option<Time> {
        // A thread that starts to wait changes a record without taking a step.
        while self.sweep(now) || self.sweep(now) {}
        self.workers.iter().filter_map(|worker| worker.next_change(now)).min()
    }

    fn sweep(&mut self, now: Time) -> bool {
        let mut moved = false;
        for rank in 0..self.program.world_size() {
            let at = rank as usize;
            let known = self.workers[at].records.len();
            for thread in 0..2 {
                let worker = &mut self.workers[at];
                moved |= worker.exit.is_none() && worker.step(now, thread, self.program);
            }
            for index in known..self.workers[at].records.len() {
                self.backend.enter(now, &self.workers, rank, index);
            }
            if self.workers[at].exit.is_none() {
                for index in self.workers[at].open.clone() {
                    moved |= self.backend.advance(now, &mut self.workers, rank, index);
                }
            }
        }
        moved
    }

    pub fn run_unwatched(mut self) -> Truth {
        let mut now = Time::ZERO;
        while let Some(next) = self.settle(now) {
            now = next;
        }
        let hangs = self.workers.iter().any(|worker| worker.exit.is_none());
        Truth { diverged_at: self.backend.diverged_at, still_at: now, hangs }
    }
}
