//! Jobs that commit each step, and lose a host, its network or its health at a random moment.
//!
//! `SEED=17 cargo test -p rankwatch-core --test simulated lost_hosts` runs one of them.

use fastrand::Rng;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::peer_message::{Regroup, RegroupReason};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::{Cluster, SIGKILL};
use crate::directed::{FAILED, add_committed_steps, job, seconds};
use crate::program::{Program, ms};
use crate::property::chosen_seeds;

/// Each host has two ranks, and each step takes 100 ms.
fn committing(hosts: u32, elastic: bool) -> Program {
    let mut program = job(2 * hosts, false);
    (program.config.saves, program.config.save_every) = (true, Some(ms(700)));
    (program.config.elastic, program.config.restarts) = (elastic, 1);
    program.config.unreachable = Some(seconds(2));
    add_committed_steps(&mut program, 100, ms(100));
    program
}

fn under_way<'a>(program: &'a Program, random: &mut Rng, slow: bool) -> Cluster<'a> {
    let mut cluster = Cluster::new(program, random.u64(..));
    cluster.storage.takes = if slow { 100..600 } else { 1..40 };
    (0..program.world_size()).for_each(|rank| cluster.tell(rank, Event::SlotsReady(5)));
    cluster.run_until(ms(random.u64(1500..3000)));
    cluster
}

fn ranks_of(host: u32) -> [Rank; 2] {
    [2 * host, 2 * host + 1]
}

pub fn power_off(cluster: &mut Cluster, host: u32) {
    for rank in ranks_of(host) {
        cluster.silence(rank);
        cluster.world.workers[rank as usize].freeze();
    }
}

/// Of the commits that any worker has begun.
pub fn last_count(cluster: &Cluster) -> u64 {
    let begun = cluster.world.workers.iter().map(|worker| worker.snapshots.calls_before.len());
    begun.max().unwrap() as u64
}

fn regroups(cluster: &Cluster) -> Vec<(Rank, Regroup)> {
    let each = (0..).zip(&cluster.keepers);
    each.filter_map(|(rank, keeper)| Some((rank, keeper.regroup.clone()?))).collect()
}

/// These keepers have every rank's part of it.
pub fn assert_whole(cluster: &Cluster, commit_id: CommitId, keepers: &RankSet) {
    for (rank, worker) in (0..).zip(&cluster.world.workers) {
        let is_own = keepers.contains(rank) && worker.snapshots.slots.contains(&Some(commit_id));
        let is_held = keepers.iter().any(|keeper| cluster.storage.holds(keeper, commit_id, rank));
        assert!(is_own || is_held, "nobody has rank {rank} of {commit_id:?}");
    }
}

pub fn for_seeds(count: u64, trial: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    let fails =
        |seed: &u64| std::panic::catch_unwind(|| trial(&mut Rng::with_seed(*seed))).is_err();
    let failed: Vec<_> = chosen_seeds().unwrap_or(0..count).filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn the_survivors_save_all_but_two_steps_and_the_lag() {
    for_seeds(60, |random| {
        let (hosts, slow) = (random.u32(2..6), random.bool());
        let program = committing(hosts, false);
        let mut cluster = under_way(&program, random, slow);
        let lag = cluster.keepers[0].node.copy_lag().unwrap();
        let host = random.u32(..hosts);
        match random.bool() {
            true => power_off(&mut cluster, host),
            false => cluster.kill_keeper(2 * host + random.u32(..2)),
        }
        cluster.run_until(seconds(60));
        let lost = last_count(&cluster) - cluster.storage.saves.last().unwrap().count;
        assert!(lost <= 1 + if slow { lag } else { 0 }, "{lost} commits lost, with a lag of {lag}");
        let exits = cluster.exits().into_iter().filter(|exit| *exit == FAILED);
        assert!(exits.count() as u32 >= 2 * hosts - 2);
    });
}

#[test]
fn a_slow_network_makes_the_copies_lag_and_never_a_step() {
    let program = committing(3, false);
    let [fast, slow] = [false, true].map(|slow| {
        let mut cluster = under_way(&program, &mut Rng::with_seed(1), slow);
        cluster.run_until(seconds(8));
        (last_count(&cluster), cluster.keepers[5].node.copy_lag().unwrap())
    });
    assert!(fast.0 == slow.0 && fast.1 <= 1 && slow.1 > 2, "{fast:?} {slow:?}");
}

#[test]
fn a_second_loss_begins_the_save_again_or_leaves_the_previous_one() {
    for_seeds(60, |random| {
        let program = committing(5, false);
        let mut cluster = under_way(&program, random, true);
        let (first, second) = (random.u32(..5), random.u32(..5));
        let (before, kept) = (cluster.storage.saves.len(), cluster.keepers[0].node.kept_commit());
        power_off(&mut cluster, first);
        cluster.run_until(cluster.now + ms(random.u64(2000..3500)));
        power_off(&mut cluster, second);
        cluster.run_until(seconds(90));
        let lost = RankSet::from_iter([first, second].into_iter().flat_map(ranks_of));
        if lost.iter().all(|rank| !lost.contains(cluster.storage.holders[&rank])) {
            assert!(cluster.storage.saves.last().copied() >= kept, "{before} {kept:?}");
        }
        let mut survivors = (0..).zip(cluster.exits()).filter(|(rank, _)| !lost.contains(*rank));
        assert!(survivors.all(|(_, exit)| exit == FAILED));
    });
}

#[test]
fn all_survivors_ask_the_launcher_once_and_save_if_it_refuses() {
    for_seeds(40, |random| {
        let hosts = random.u32(2..6);
        let program = committing(hosts, true);
        let mut cluster = under_way(&program, random, false);
        let host = random.u32(..hosts);
        power_off(&mut cluster, host);
        cluster.run_until(seconds(30));
        let asked = regroups(&cluster);
        let survivors: RankSet = asked.iter().map(|(rank, _)| *rank).collect();
        let Regroup { reason, leaving, commit_id, restarts_used, .. } = asked[0].1.clone();
        assert!(asked.iter().all(|(_, regroup)| *regroup == asked[0].1));
        assert_eq!((reason, restarts_used), (RegroupReason::Lost, 1));
        assert_eq!(leaving, RankSet::from_iter(ranks_of(host)));
        assert_eq!(survivors, RankSet::all(2 * hosts) - &leaving);
        assert_whole(&cluster, commit_id.unwrap(), &survivors);
        assert!(commit_id.unwrap().count + 1 >= last_count(&cluster));
        assert!(cluster.exits().iter().all(Option::is_none));

        survivors.iter().for_each(|rank| cluster.tell(rank, Event::RegroupRefused));
        cluster.run_until(seconds(60));
        assert!(cluster.storage.saves.last().copied() >= commit_id);
        assert!(survivors.iter().all(|rank| cluster.exits()[rank as usize] == FAILED));
    });
}

#[test]
fn after_a_partition_the_keepers_either_restart_or_ask_the_launcher() {
    for_seeds(80, |random| {
        let hosts = random.u32(2..5);
        let program = committing(hosts, true);
        let slow = random.bool();
        let mut cluster = under_way(&program, random, slow);
        let side = ranks_of(random.u32(..hosts));
        cluster.cut_off(&side);
        cluster.end_worker(random.u32(..2 * hosts), SIGKILL);
        cluster.run_until(cluster.now + ms(random.u64(..5000)));
        cluster.heal();
        cluster.run_until(cluster.now + seconds(5));
        let asked = regroups(&cluster);
        if asked.is_empty() {
            return assert!(cluster.all_are_restarting());
        }
        assert_eq!(asked.len() as u32, 2 * hosts);
        assert!(cluster.keepers.iter().all(|keeper| !keeper.restarting));
        for (_, Regroup { leaving, commit_id, .. }) in asked {
            let staying = RankSet::all(2 * hosts) - &leaving;
            commit_id.into_iter().for_each(|whole| assert_whole(&cluster, whole, &staying));
        }
    });
}

#[test]
fn an_unhealthy_host_is_named_with_all_its_ranks_and_nothing_restarts_on_it() {
    for_seeds(40, |random| {
        let (elastic, sick) = (random.bool(), [random.u32(..3), random.u32(..3)]);
        let program = committing(3, elastic);
        let mut cluster = under_way(&program, random, false);
        let ranks = RankSet::from_iter(sick.into_iter().flat_map(ranks_of));
        cluster.unhealthy = ranks.clone();
        sick.into_iter().for_each(|host| cluster.end_worker(2 * host + 1, SIGKILL));
        cluster.run_until(seconds(30));
        let named = cluster.files.values().filter(|incident| incident.kind == "unhealthy");
        assert_eq!(named.map(|incident| &incident.culprits).collect::<RankSet>(), ranks);
        assert!(cluster.keepers.iter().all(|keeper| !keeper.restarting));
        let good = cluster.world.workers.iter().map(|worker| worker.snapshots.counted).max();
        if elastic {
            let asked = regroups(&cluster);
            let Regroup { reason, leaving, commit_id, .. } = &asked[0].1;
            assert_eq!((asked.len(), *reason, leaving), (6, RegroupReason::Unhealthy, &ranks));
            assert!(Some(*commit_id) >= good);
        } else {
            assert_eq!(cluster.exits().iter().flatten().count(), 6);
            assert!(Some(cluster.storage.saves.last().copied()) >= good);
        }
    });
}

#[test]
fn a_job_grows_at_a_commit_with_no_fault_and_no_restart_used() {
    for_seeds(20, |random| {
        let program = committing(2, true);
        let mut cluster = under_way(&program, random, false);
        cluster.tell(random.u32(..4), Event::GrowWanted);
        cluster.run_until(seconds(30));
        let commit_id = Some(CommitId { count: last_count(&cluster), ..CommitId::default() });
        let (reason, leaving) = (RegroupReason::Growing, RankSet::default());
        let expected =
            Regroup { reason, suspects: leaving.clone(), leaving, commit_id, restarts_used: 0 };
        assert_eq!(regroups(&cluster), [0, 1, 2, 3].map(|rank| (rank, expected.clone())));
        assert!(cluster.world.workers.iter().all(|worker| worker.exit == Some(Exit::PREEMPTED)));
        assert_eq!(cluster.first_fault(), None);
    });
}
