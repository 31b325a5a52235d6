//! `rankwatch restart`, asked of any keeper at any moment.

use fastrand::Rng;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::restart::RestartNews::{self, *};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::config::{JobConfig, Policy};

use crate::cluster::{Cluster, SIGKILL, SIGTERM};
use crate::directed::{FAILED, add_committed_steps, add_to_all, job, seconds};
use crate::program::{Program, Step, ms};
use crate::property::chosen_seeds;

const RANKS: u32 = 5;

fn script(configure: impl Fn(&mut JobConfig)) -> Program {
    let mut program = job(RANKS, false);
    configure(&mut program.config);
    add_committed_steps(&mut program, 30, ms(50));
    program
}

fn broken(program: &Program) -> Program {
    let mut program = program.clone();
    program.scripts.iter_mut().for_each(|script| script.main = vec![Step::Exit(Exit::Status(1))]);
    program
}

fn for_seeds(trial: impl Fn(&mut Rng)) {
    for seed in chosen_seeds().unwrap_or(0..25) {
        println!("SEED={seed}");
        trial(&mut Rng::with_seed(seed));
    }
}

/// Returns the keeper that was asked, too.
fn asked<'a>(program: &'a Program, random: &mut Rng) -> (Cluster<'a>, usize) {
    let (mut cluster, rank) = (Cluster::new(program, random.u64(..)), random.u32(..RANKS));
    cluster.run_until(ms(random.u64(200..600)));
    assert_eq!(cluster.ask_to_restart(rank, false), Accepted);
    (cluster, rank as usize)
}

/// Says whether the job restarts, and does not end.
fn restarts(cluster: &mut Cluster) -> bool {
    let deadline = cluster.now + seconds(40);
    while !cluster.all_are_restarting() && cluster.now < deadline {
        cluster.run_until(cluster.now + ms(20));
    }
    cluster.all_are_restarting()
}

fn assert_finishes(cluster: &mut Cluster, restarts_used: u32) {
    cluster.run_until(cluster.now + seconds(40));
    assert_eq!(cluster.exits(), [Some(Exit::SUCCESS); RANKS as usize]);
    assert!(cluster.keepers.iter().all(|it| it.node.config().restarts_used == restarts_used));
}

fn checks(cluster: &Cluster) -> Vec<(bool, bool)> {
    let welcomes = cluster.keepers.iter().map(|keeper| keeper.welcomes.last().unwrap());
    let mut checks: Vec<_> = welcomes.map(|it| (it.checks_settings, it.resume_anyway)).collect();
    checks.dedup();
    checks
}

#[test]
fn two_requests_make_one_restart_that_loses_no_step_and_uses_none() {
    for_seeds(|random| {
        let (saves, elastic) = (random.bool(), random.bool());
        let program = script(|config| (config.saves, config.elastic) = (saves, elastic));
        let (mut cluster, first) = asked(&program, random);
        cluster.run_until(cluster.now + ms(random.u64(..8)));
        let second = (first + random.usize(1..RANKS as usize)) % RANKS as usize;
        let is_in_time = cluster.ask_to_restart(second as u32, false) == Accepted;
        if elastic {
            cluster.tell(0, Event::GrowWanted);
        }
        assert!(restarts(&mut cluster));
        let old = cluster.restart_with(&program);
        let last = cluster.keepers[0].resumed[0].unwrap();
        for (keeper, worker) in cluster.keepers.iter().zip(&old.workers) {
            assert_eq!(keeper.resumed, [Some(last)]);
            assert_eq!(worker.records.len() as u64, 1 + last.count, "a step follows the commit");
        }
        assert_eq!(checks(&cluster), [(true, false)]);
        assert_finishes(&mut cluster, 0);
        assert_eq!((cluster.first_fault(), cluster.storage.saves.contains(&last)), (None, saves));
        for rank in [first].into_iter().chain(is_in_time.then_some(second)) {
            assert!(matches!(cluster.keepers[rank].restart_news[..], [Restarting(_), Committed]));
        }
    });
}

#[test]
fn if_one_rank_refuses_all_go_on_and_a_later_request_is_met() {
    for_seeds(|random| {
        let (program, refuser) = (script(|_| {}), random.usize(..RANKS as usize));
        let (mut cluster, rank) = asked(&program, random);
        cluster.world.workers[refuser].snapshots.refuses_restarts = true;
        cluster.run_until(cluster.now + ms(300));
        assert_eq!(cluster.keepers[rank].restart_news, [Refused("SyntaxError".to_owned())]);
        assert!(cluster.world.workers.iter().all(|worker| worker.exit.is_none()));
        cluster.world.workers[refuser].snapshots.refuses_restarts = false;
        assert_eq!(cluster.ask_to_restart(random.u32(..RANKS), true), Accepted);
        assert!(restarts(&mut cluster));
        cluster.restart_with(&program);
        assert_eq!(checks(&cluster), [(true, true)]);
        assert_finishes(&mut cluster, 0);
    });
}

#[test]
fn a_fault_on_the_way_gives_one_restart_whose_settings_are_checked() {
    for_seeds(|random| {
        let program = script(|config| config.restarts = 2);
        let (mut cluster, rank) = asked(&program, random);
        cluster.run_until(cluster.now + ms(random.u64(10..60)));
        cluster.end_worker(random.u32(..RANKS), SIGKILL);
        assert!(restarts(&mut cluster));
        let old = cluster.restart_with(&program);
        let has_stopped = old.workers.iter().any(|worker| worker.snapshots.is_at_last);
        assert_eq!(checks(&cluster), [(true, false)]);
        let used = cluster.keepers[0].node.config().restarts_used;
        assert!(used == 0 || !has_stopped);

        cluster.run_until(cluster.now + ms(500));
        assert_eq!(cluster.keepers[rank].restart_news.last(), Some(&Committed));
        cluster.end_worker(0, SIGKILL);
        assert!(restarts(&mut cluster));
        cluster.restart_with(&program);
        assert_eq!(checks(&cluster), [(false, false)]);
        assert_finishes(&mut cluster, used + 1);
    });
}

#[test]
fn a_job_that_is_told_to_stop_on_the_way_stops() {
    for_seeds(|random| {
        let program = script(|_| {});
        let (mut cluster, rank) = asked(&program, random);
        (0..RANKS).for_each(|rank| cluster.signal(rank, SIGTERM));
        assert!(!restarts(&mut cluster) && !cluster.exits().contains(&None));
        assert_eq!(cluster.keepers[rank].restart_news, []);
    });
}

#[test]
fn a_script_that_fails_before_its_first_commit_leaves_the_last_one_saved() {
    for_seeds(|random| {
        let program = script(|config| config.saves = true);
        let edited = broken(&program);
        let (mut cluster, rank) = asked(&program, random);
        cluster.storage.takes = 1..3000;
        assert!(restarts(&mut cluster));
        cluster.restart_with(&edited);
        assert!(!restarts(&mut cluster));
        assert_eq!(cluster.exits(), [FAILED; RANKS as usize]);
        assert_eq!(cluster.storage.saves.last().copied(), cluster.keepers[0].resumed[0]);
        assert!(matches!(cluster.keepers[rank].restart_news[..], [Restarting(_), Failed(_)]));
    });
}

#[test]
fn with_no_state_folder_the_job_waits_a_while_for_the_script_to_be_mended() {
    for is_mended in [true, false] {
        let program = script(|_| {});
        let edited = broken(&program);
        let (mut cluster, _) = asked(&program, &mut Rng::with_seed(0));
        assert!(restarts(&mut cluster));
        cluster.restart_with(&edited);
        cluster.run_until(cluster.now + seconds(595));
        assert_eq!(cluster.exits(), [None; RANKS as usize]);
        if is_mended {
            assert_eq!(cluster.ask_to_restart(3, false), Accepted);
            assert!(restarts(&mut cluster));
            cluster.restart_with(&program);
            assert!(cluster.keepers.iter().all(|it| it.resumed[0] == it.resumed[1]));
            assert_finishes(&mut cluster, 0);
            assert_eq!(cluster.keepers[3].restart_news.last(), Some(&Committed));
        } else {
            assert!(!restarts(&mut cluster));
            assert_eq!(cluster.exits(), [FAILED; RANKS as usize]);
        }
    }
}

#[test]
fn a_job_that_could_not_go_on_refuses() {
    let mut stateless = job(RANKS, false);
    add_to_all(&mut stateless, &[Step::Python(seconds(9))]);
    let programs = [
        (stateless, "no rankwatch.State"),
        (script(|config| config.sidecar = true), "did not start its workers"),
        (script(|config| config.policy = Policy::Observe), "observe"),
    ];
    for (program, words) in programs {
        let mut cluster = Cluster::new(&program, 0);
        cluster.run_until(ms(300));
        let answer = cluster.ask_to_restart(1, false);
        assert!(matches!(&answer, RestartNews::Refused(why) if why.contains(words)), "{answer:?}");
        assert_finishes(&mut cluster, 0);
    }
}
