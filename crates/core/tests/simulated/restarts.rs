//! Jobs that commit each step, fail at random moments, and restart.
//!
//! `SEED=17 cargo test -p rankwatch-core --test simulated restarts` runs one of them.

use std::collections::BTreeMap;

use fastrand::Rng;
use rankwatch_core::types::call::{Op, Progress, Route};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;

use crate::cluster::{Cluster, SIGKILL};
use crate::directed::{declare, job, seconds};
use crate::generate::LARGE;
use crate::program::{INT32, Program, Request, Step, ms};
use crate::property::chosen_seeds;
use crate::world::World;

const RESTARTS: usize = 3;
const STEPS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mishap {
    Exit,
    Declared,
    Mismatch,
    /// From outside, at any moment.
    Kill,
}

/// `mishap` has the step in which it happens, counted from 1.
fn attempt(shape: (u32, bool), mishap: Option<(Mishap, u64)>, random: &mut Rng) -> Program {
    let (world_size, on_gpu) = shape;
    let (mut program, culprit) = (job(world_size, on_gpu), random.u32(..world_size));
    program.config.restarts = RESTARTS as u32;
    for (rank, step) in (0..world_size).flat_map(|rank| (1..=STEPS).map(move |step| (rank, step))) {
        let own =
            mishap.filter(|mishap| (rank, step) == (culprit, mishap.1)).map(|mishap| mishap.0);
        let mut request = Request::new(0, Route::All, Op::AllReduce, LARGE);
        if own == Some(Mishap::Mismatch) {
            request.signature.dtype = Some(INT32);
        }
        let mut steps = vec![Step::Python(ms(random.u64(..12))), Step::Start(vec![request])];
        // A host runs ahead of its GPU.
        steps.extend(if on_gpu { [Step::Commit, Step::Wait] } else { [Step::Wait, Step::Commit] });
        match own {
            Some(Mishap::Exit) => steps.insert(random.usize(..=4), Step::Exit(Exit::Status(3))),
            Some(Mishap::Declared) => steps.insert(random.usize(..=4), declare(0)),
            _ => {}
        }
        program.script(rank).main.extend(steps);
    }
    program
}

/// No call before this commit was cancelled, failed or in dispute, on any rank.
fn assert_sound(commit_id: CommitId, world: &World, mishap: (Mishap, u64)) {
    assert!(
        mishap.0 != Mishap::Mismatch || commit_id.count < mishap.1,
        "{commit_id:?} follows a mismatch"
    );
    for worker in &world.workers {
        let before = &worker.records[..worker.snapshots.calls_before[commit_id.count as usize - 1]];
        let mut statuses = before.iter().map(|record| record.status);
        assert!(
            statuses.all(|status| status.progress == Progress::Done && !status.cancelled),
            "{commit_id:?}"
        );
    }
}

/// Returns the mishaps after which the job went on from a new commit.
fn trial(seed: u64) -> Vec<Mishap> {
    let mut random = Rng::with_seed(seed);
    let shape = (random.u32(2..10), random.bool());
    let kinds = [Mishap::Exit, Mishap::Declared, Mishap::Mismatch, Mishap::Kill];
    let mishaps = [(); RESTARTS].map(|()| (random.choice(kinds).unwrap(), random.u64(1..=STEPS)));
    let programs = mishaps.map(Some).into_iter().chain([None]);
    let programs: Vec<_> = programs.map(|mishap| attempt(shape, mishap, &mut random)).collect();

    let mut cluster = Cluster::new(&programs[0], seed);
    let (mut last, mut advanced) = (None, Vec::new());
    for (round, mishap) in mishaps.into_iter().enumerate() {
        // The links fail for a while in some attempts, and the collectives do not.
        let stalls = random.u8(..4) == 0;
        cluster.run_until(cluster.now + ms(random.u64(1..30)));
        if stalls {
            cluster.cut_off(&[random.u32(..shape.0)]);
        }
        if mishap.0 == Mishap::Kill {
            cluster.end_worker(random.u32(..shape.0), SIGKILL);
        }
        if stalls {
            cluster.run_until(cluster.now + ms(random.u64(..4000)));
            cluster.heal();
        }
        let deadline = cluster.now + seconds(60);
        while !cluster.all_are_restarting() {
            assert!(cluster.now < deadline, "no restart after {mishap:?}: {:?}", cluster.exits());
            cluster.run_until(cluster.now + ms(5));
        }

        let old = cluster.restart_with(&programs[round + 1]);
        let resumed = cluster.keepers[0].resumed[round];
        assert!(cluster.keepers.iter().all(|keeper| keeper.resumed[round] == resumed));
        let promised = old.workers.iter().map(|worker| worker.snapshots.counted).max().flatten();
        assert!(resumed >= promised.max(last), "{resumed:?} is before {promised:?} or {last:?}");
        if let Some(commit_id) = resumed.filter(|_| resumed != last) {
            assert_sound(commit_id, &old, mishap);
            advanced.push(mishap.0);
        }
        last = resumed;
    }
    cluster.run_until(cluster.now + seconds(60));
    assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)));
    advanced
}

#[test]
fn all_ranks_resume_from_one_commit_and_none_follows_a_cancel_or_a_mismatch() {
    let (mut advanced, mut failed) = (BTreeMap::<Mishap, u32>::new(), Vec::new());
    for seed in chosen_seeds().unwrap_or(0..120) {
        match std::panic::catch_unwind(|| trial(seed)) {
            Ok(mishaps) => {
                mishaps.into_iter().for_each(|mishap| *advanced.entry(mishap).or_default() += 1)
            }
            Err(_) => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let common = advanced.values().filter(|count| **count >= 10).count();
    assert!(chosen_seeds().is_some() || common == 4, "a mishap is rare: {advanced:?}");
}
