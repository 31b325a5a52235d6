//! Hosts that vanish, and networks that fail for a while or in part.

use std::time::Duration;

use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::Cluster;
use crate::directed::{
    FAILED, add_to_all, all_reduce, assert_untouched, assert_verdict, seconds, training,
};
use crate::program::{FOREVER, Program, Step, ms};

const HOSTS: [[Rank; 2]; 3] = [[0, 1], [2, 3], [4, 5]];
const LIMIT: Duration = seconds(10);
/// When the ten steps of a job are over.
const TRAINED: Duration = ms(1020);

/// After ten steps, no call finishes for this long.
fn pausing(pause: Duration) -> Program {
    let mut program = training(6, 10);
    add_to_all(&mut program, &[Step::Python(pause)]);
    add_to_all(&mut program, &all_reduce(0));
    program
}

/// Each seed has the network fail at another point between two heartbeats.
fn trained(program: &Program, seed: u64) -> Cluster<'_> {
    let mut cluster = Cluster::new(program, seed);
    cluster.run_until(TRAINED + ms(seed * 17));
    cluster
}

#[test]
fn a_silent_host_is_unreachable_after_its_limit_and_within_a_second_more() {
    for seed in 0..36 {
        let host = HOSTS[seed as usize % 3];
        let limit = [seconds(1), seconds(2), LIMIT, LIMIT][seed as usize % 4];
        let mut program = training(6, 10);
        program.config.unreachable = Some(limit);
        host.into_iter().for_each(|rank| program.script(rank).main.push(Step::Python(FOREVER)));
        add_to_all(&mut program, &all_reduce(0));
        let mut cluster = trained(&program, seed);
        let lost_at = cluster.now;
        host.into_iter().for_each(|rank| cluster.silence(rank));
        cluster.run_until(seconds(60));
        let took = assert_verdict(&cluster, "unreachable", &host) - lost_at;
        assert!((limit..limit + seconds(1)).contains(&took), "seed {seed}: {took:?}");
        assert_eq!(cluster.exits().iter().filter(|exit| **exit == FAILED).count(), 4);
        assert_eq!(cluster.files.len(), 1);
    }
}

#[test]
fn a_silent_host_is_no_fault_while_calls_with_it_finish() {
    for host in HOSTS {
        let program = training(6, 300);
        let mut cluster = trained(&program, 0);
        cluster.cut_off(&host);
        cluster.run_until(seconds(60));
        assert_untouched(&cluster);
    }
}

#[test]
fn a_partition_as_long_as_the_limit_is_no_fault() {
    for seed in 0..18 {
        let program = pausing(seconds(15));
        let mut cluster = trained(&program, seed);
        cluster.cut_off(&HOSTS[seed as usize % 3]);
        cluster.run_until(cluster.now + LIMIT);
        cluster.heal();
        cluster.run_until(seconds(60));
        assert_untouched(&cluster);
    }
}

#[test]
fn ranks_that_finish_during_a_partition_wait_to_say_goodbye() {
    for host in HOSTS {
        let mut program = training(6, 10);
        add_to_all(&mut program, &[Step::Python(seconds(1))]);
        program.script(0).main.push(Step::Python(seconds(20)));
        let mut cluster = trained(&program, 0);
        cluster.cut_off(&host);
        cluster.run_until(seconds(9));
        cluster.heal();
        cluster.run_until(seconds(60));
        assert_untouched(&cluster);
    }
}

#[test]
fn and_end_by_themselves_if_there_is_no_limit() {
    let mut program = training(6, 30);
    program.config.unreachable = None;
    let mut cluster = trained(&program, 0);
    cluster.cut_off(&HOSTS[1]);
    cluster.run_until(seconds(70));
    assert_untouched(&cluster);
}

#[test]
fn one_broken_link_is_no_fault_even_beside_a_short_partition() {
    for (one, other) in [(0, 1), (0, 2), (4, 5), (3, 5)] {
        let program = pausing(seconds(40));
        let mut cluster = trained(&program, 0);
        cluster.cut(&[one], &[other]);
        cluster.run_until(seconds(20));
        cluster.cut_off(&[other]);
        cluster.run_until(seconds(25));
        cluster.heal();
        cluster.cut(&[one], &[other]);
        cluster.run_until(seconds(60));
        assert_untouched(&cluster);
    }
}

#[test]
fn an_alarm_goes_around_a_broken_link() {
    let mut program = pausing(seconds(40));
    program.script(2).main = training(6, 10).scripts[2].main.clone();
    program.script(2).main.extend([Step::Python(seconds(20)), Step::Exit(Exit::Status(3))]);
    let mut cluster = trained(&program, 0);
    cluster.cut(&[0], &[2]);
    cluster.run_until(TRAINED + seconds(20) + ms(100));
    assert!(cluster.keepers.iter().all(|keeper| keeper.faults_told.len() == 1));
    cluster.run_until(seconds(30));
    assert_verdict(&cluster, "died", &[2]);
}

#[test]
fn each_side_of_a_long_partition_ends_with_a_report_of_its_own() {
    for heals_at in [13, 18, 100] {
        let mut program = pausing(seconds(500));
        for script in &mut program.scripts {
            script.handlers = vec![vec![Step::Python(seconds(5))]];
        }
        let mut cluster = trained(&program, 0);
        cluster.cut_off(&HOSTS[1]);
        cluster.run_until(seconds(heals_at));
        cluster.heal();
        cluster.run_until(seconds(100));
        assert_eq!(cluster.exits(), [FAILED; 6]);
        let files =
            cluster.files.iter().map(|(name, incident)| (&name[..], incident.culprits.clone()));
        let expected = [
            ("-attempt0-fault0-side0.json", RankSet::from_iter([2, 3])),
            ("-attempt0-fault0-side2.json", RankSet::from_iter([0, 1, 4, 5])),
        ];
        assert_eq!(files.collect::<Vec<_>>(), expected, "healed at {heals_at} s");
        let mut faults_told = cluster.keepers.iter().flat_map(|keeper| &keeper.faults_told);
        assert!(faults_told.all(|(_, info)| cluster.files[&info.report].culprits == info.culprits));
    }
}

#[test]
fn a_death_during_a_short_partition_reaches_the_other_side_afterwards() {
    for host in HOSTS {
        let mut program = pausing(seconds(500));
        program.script(3).main = training(6, 10).scripts[3].main.clone();
        program.script(3).main.extend([Step::Python(seconds(1)), Step::Exit(Exit::Status(3))]);
        let mut cluster = trained(&program, 0);
        cluster.cut_off(&host);
        cluster.run_until(seconds(8));
        cluster.heal();
        cluster.run_until(seconds(12));
        assert!(cluster.exits().iter().all(Option::is_some));
        let [incident] = cluster.files.values().collect::<Vec<_>>()[..] else { panic!() };
        assert_eq!((&incident.kind[..], &incident.culprits), ("died", &RankSet::one(3)));
        let unseen: Vec<_> =
            incident.cohorts.iter().filter(|cohort| cohort.calls.is_empty()).collect();
        assert!(unseen.is_empty(), "with {host:?} cut off: {unseen:?}");
    }
}
