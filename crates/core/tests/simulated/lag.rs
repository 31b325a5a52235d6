//! Jobs whose copy to the host takes longer than a step.
//!
//! `SEED=17 cargo test -p rankwatch-core --test simulated lag` runs one of them.

use fastrand::Rng;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::replay::ReplayNote;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::{CommitId, GPU_SLOTS};
use rankwatch_core::types::ranks::RankSet;

use crate::cluster::{Cluster, SIGKILL};
use crate::directed::{add_committed_steps, job, seconds};
use crate::gpu_slots::Gpu;
use crate::lost_hosts::{assert_whole, for_seeds, last_count, power_off};
use crate::program::{Program, Step, ms};

const STEPS: u64 = 60;
/// The steps of two offloads of 450 ms, and of the rest between them.
const MOST_LAG: u64 = 28;

/// Each step takes 100 ms.
fn training(world_size: u32, steps: u64) -> Program {
    let mut program = job(world_size, true);
    (program.config.saves, program.config.save_every) = (true, Some(ms(900)));
    program.config.restarts = 2;
    let resumed = FromWorker::Replay(ReplayNote::Resumed { commits: Some(0) });
    (0..world_size).for_each(|rank| program.script(rank).main.push(Step::Say(resumed.clone())));
    add_committed_steps(&mut program, steps as _, ms(100));
    program
}

/// With `has_room`, each GPU has three slots throughout.
fn begin<'a>(program: &'a Program, random: &mut Rng, has_room: bool) -> Cluster<'a> {
    let mut cluster = Cluster::new(program, random.u64(..));
    (0..program.world_size()).for_each(|rank| cluster.tell(rank, Event::SlotsReady(5)));
    for worker in &mut cluster.world.workers {
        let full_from =
            if has_room || random.u8(..3) > 0 { u64::MAX - 9 } else { random.u64(..40) };
        worker.snapshots.gpu_slots.gpu = Gpu {
            slots: if has_room { 3 } else { random.u8(2..=3) },
            offload_takes: ms(random.u64(150..450)),
            is_full_in: full_from..full_from + random.u64(1..4),
        };
    }
    cluster
}

fn counted(cluster: &Cluster) -> Option<CommitId> {
    cluster.world.workers.iter().map(|worker| worker.snapshots.counted).max().flatten()
}

fn await_restart(cluster: &mut Cluster) {
    let deadline = cluster.now + seconds(60);
    while !cluster.all_are_restarting() {
        assert!(cluster.now < deadline, "no restart: {:?}", cluster.exits());
        cluster.run_until(cluster.now + ms(5));
    }
}

/// The commit that all ranks have just resumed from.
fn resumed(cluster: &Cluster) -> CommitId {
    let first = cluster.keepers[0].resumed.last();
    assert!(cluster.keepers.iter().all(|keeper| keeper.resumed.last() == first));
    first.unwrap().unwrap()
}

fn assert_ends_with_a_save_of(cluster: &mut Cluster, last: CommitId) {
    cluster.run_until(cluster.now + seconds(200));
    assert!(
        cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)),
        "{:?}",
        cluster.exits()
    );
    assert_eq!(cluster.storage.saves.last(), Some(&last));
}

#[test]
fn no_step_waits_and_the_last_save_is_of_the_last_commit() {
    for_seeds(20, |random| {
        let program = training(random.u32(1..10), STEPS);
        let mut cluster = begin(&program, random, true);
        cluster.run_until(ms(5500));
        assert!(last_count(&cluster) >= 50, "{}", last_count(&cluster));
        let lag = cluster.keepers[0].node.host_lag().unwrap();
        assert!((1..=MOST_LAG).contains(&lag), "{lag}");
        assert!(cluster.storage.saves.len() >= 2);
        assert_ends_with_a_save_of(&mut cluster, CommitId { count: STEPS, ..Default::default() });
        assert!(cluster.announced.is_empty() && cluster.warnings.is_empty());
    });
}

#[test]
fn the_bus_is_idle_most_of_the_time_and_the_hosts_stay_near() {
    for_seeds(10, |random| {
        let program = training(random.u32(1..6), 220);
        let mut cluster = begin(&program, random, true);
        while cluster.now < seconds(20) {
            cluster.run_until(cluster.now + ms(50));
            assert!(cluster.keepers[0].node.host_lag().unwrap_or(0) <= MOST_LAG);
        }
        let busy = cluster.world.workers.iter().map(|worker| worker.snapshots.gpu_slots.busy);
        let most = busy.max().unwrap();
        assert!((seconds(3)..seconds(5)).contains(&most), "{most:?}");
    });
}

#[test]
fn a_kill_loses_no_commit_that_has_counted_while_gpus_fill_up_and_links_stall() {
    for_seeds(80, |random| {
        let world_size = random.u32(2..10);
        let last_steps = random.u64(..3);
        let programs = [STEPS, STEPS, last_steps].map(|steps| training(world_size, steps));
        let (mut cluster, mut promised) = (begin(&programs[0], random, false), None);
        cluster.run_until(ms(500));
        for next in &programs[1..] {
            cluster.run_until(cluster.now + ms(random.u64(..3000)));
            if random.u8(..3) == 0 {
                cluster.cut_off(&[random.u32(..world_size)]);
                cluster.run_until(cluster.now + ms(random.u64(..2000)));
            }
            cluster.end_worker(random.u32(..world_size), SIGKILL);
            cluster.run_until(cluster.now + ms(random.u64(..20)));
            cluster.heal();
            await_restart(&mut cluster);
            promised = promised.max(counted(&cluster));
            cluster.restart_with(next);
            assert!(Some(resumed(&cluster)) >= promised);
            promised = Some(resumed(&cluster));
        }
        let own =
            (last_steps > 0).then_some(CommitId { round: 2, generation: 0, count: last_steps });
        assert_ends_with_a_save_of(&mut cluster, own.or(promised).unwrap());
    });
}

#[test]
fn all_go_back_to_the_hosts_commit_if_one_has_lost_its_gpu_slot() {
    for_seeds(20, |random| {
        let world_size = random.u32(1..6);
        let (program, mut losing) = (training(world_size, STEPS), job(world_size, true));
        losing.config = program.config.clone();
        let lost = [Step::Say(FromWorker::LostGpuSlot), Step::Exit(Exit::Status(1))];
        losing.script(random.u32(..world_size)).main.splice(..0, lost);
        let mut cluster = begin(&program, random, true);
        cluster.run_until(ms(random.u64(1000..3000)));
        cluster.end_worker(0, SIGKILL);
        await_restart(&mut cluster);
        cluster.restart_with(&losing);
        let on_gpu = resumed(&cluster);
        assert!(GPU_SLOTS.contains(&cluster.keepers[0].welcomes[0].resume.unwrap()));
        await_restart(&mut cluster);
        cluster.restart_with(&program);
        let on_hosts = resumed(&cluster);
        assert!(on_hosts < on_gpu && on_hosts.count + MOST_LAG >= on_gpu.count);
        for keeper in &cluster.keepers {
            let (commits, used) = (keeper.node.commit_count(), keeper.node.config().restarts_used);
            assert_eq!((commits, used), (Some(on_hosts.count), 1));
        }
    });
}

#[test]
fn the_commit_that_a_job_stops_at_is_on_the_hosts() {
    for_seeds(30, |random| {
        let program = training(random.u32(1..8), STEPS);
        let has_room = random.bool();
        let mut cluster = begin(&program, random, has_room);
        cluster.run_until(ms(random.u64(500..3000)));
        cluster.tell(0, Event::Worker(FromWorker::Preempted));
        cluster.world.workers.iter_mut().for_each(|worker| worker.snapshots.is_to_stop = true);
        cluster.run_until(cluster.now + seconds(5));
        assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::PREEMPTED)));
        assert_eq!(cluster.storage.saves.last().unwrap().count, last_count(&cluster));
    });
}

#[test]
fn a_rank_that_could_stop_goes_on_with_those_whose_copies_wait_for_it() {
    for_seeds(20, |random| {
        let world_size = random.u32(2..8);
        let mut program = job(world_size, true);
        add_committed_steps(&mut program, 5, ms(0));
        let mut cluster = Cluster::new(&program, random.u64(..));
        cluster.world.workers.iter_mut().for_each(|worker| worker.snapshots.has_one_queue = true);
        cluster.world.workers[random.usize(..world_size as usize)].snapshots.is_to_stop = true;
        cluster.run_until(seconds(15));
        assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)));
        assert!(cluster.announced.is_empty() && cluster.warnings.is_empty());
    });
}

#[test]
fn the_hosts_follow_although_a_link_of_the_tree_is_broken() {
    for_seeds(10, |random| {
        let program = training(8, STEPS);
        let mut cluster = begin(&program, random, true);
        cluster.run_until(ms(random.u64(500..2000)));
        cluster.cut(&[1], &[3]);
        for _ in 0..20 {
            let before = cluster.storage.saves.len();
            cluster.run_until(cluster.now + seconds(40));
            assert!(cluster.storage.saves.len() > before || cluster.exits()[0].is_some());
        }
        assert_ends_with_a_save_of(&mut cluster, CommitId { count: STEPS, ..Default::default() });
    });
}

#[test]
fn the_survivors_of_a_lost_host_save_a_whole_commit() {
    for_seeds(30, |random| {
        let hosts = random.u32(2..5);
        let mut program = training(2 * hosts, STEPS);
        (program.config.save_every, program.config.unreachable) = (None, Some(seconds(2)));
        let mut cluster = begin(&program, random, false);
        cluster.run_until(ms(random.u64(3000..5000)));
        let (host, made) = (random.u32(..hosts), last_count(&cluster));
        power_off(&mut cluster, host);
        cluster.run_until(cluster.now + seconds(100));
        let saved = *cluster.storage.saves.last().unwrap();
        assert!(saved.count + MOST_LAG + 5 >= made, "{saved:?} of {made}");
        let survivors: RankSet = (0..2 * hosts).filter(|rank| rank / 2 != host).collect();
        assert_whole(&cluster, saved, &survivors);
    });
}
