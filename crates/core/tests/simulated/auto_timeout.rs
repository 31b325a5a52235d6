//! `--timeout auto` finds a stuck rank within a minute, and leaves slow ones alone.

use std::time::Duration;

use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::Cluster;
use crate::directed::{GLOO, add_to_all, all_reduce, job, seconds, training};
use crate::generate::Generator;
use crate::plant::Flaw;
use crate::program::{FOREVER, Pause, Program, Step};
use crate::property::chosen_seeds;
use crate::world::World;

const PROGRAMS: u64 = 60;
const MINUTE: Duration = seconds(60);

fn sleep(count: u64) -> Step {
    Step::Pause(Pause::Sleep, seconds(count))
}

/// Where a script has formed its groups.
fn start_of(steps: &[Step]) -> usize {
    steps.iter().rposition(|step| matches!(step, Step::Form(_))).map_or(0, |last| last + 1)
}

/// Turns the option on, and begins with a few training steps so that the job is under way.
fn under_way(mut program: Program) -> Program {
    program.config.auto_timeout = true;
    for script in &mut program.scripts {
        let start = start_of(&script.main);
        script.main.splice(start..start, [0; 3].into_iter().flat_map(all_reduce));
    }
    program
}

/// Rank 1 takes each of these steps, and the job trains a little after each.
fn with_delays(delays: &[Step]) -> Program {
    let mut program = under_way(training(3, 0));
    for delay in delays {
        program.script(1).main.push(delay.clone());
        add_to_all(&mut program, &all_reduce(0));
    }
    program
}

/// Runs until the next fault or the job's end, and gives the seconds until the fault.
fn next_fault(cluster: &mut Cluster) -> Option<u64> {
    let (start, known) = (cluster.now, cluster.keepers[0].faults_told.len());
    while cluster.exits().contains(&None) && cluster.now < start + seconds(1000) {
        cluster.run_until(cluster.now + seconds(1));
        if let Some((at, _)) = cluster.keepers[0].faults_told.get(known) {
            return Some((*at - start).as_secs());
        }
    }
    None
}

fn first_fault(program: &Program) -> Option<u64> {
    next_fault(&mut Cluster::new(program, 1))
}

#[test]
fn random_programs_may_compile_evaluate_and_save_for_minutes() {
    for seed in chosen_seeds().unwrap_or(0..PROGRAMS) {
        let Generator { mut rng, mut program, .. } = Generator::new(seed);
        let long = seconds(rng.u64(61..130));
        let slow = [
            Step::Python(long),
            if program.group(0).on_gpu { Step::Kernel(0, long) } else { Step::Python(long) },
            Step::Pause(Pause::Write, long),
            Step::Pause(Pause::In("upload_checkpoint"), long),
        ];
        for step in [rng.choice(slow).unwrap(), sleep(rng.u64(..33))] {
            let rank = if rng.bool() { 0 } else { rng.u32(..program.world_size()) };
            let steps = &mut program.script(rank).main;
            steps.insert(rng.usize(start_of(steps)..steps.len()), step);
        }
        let program = under_way(program);
        let mut cluster = Cluster::new(&program, seed);
        cluster.run_until(World::new(&program).run_unwatched().still_at + seconds(6));
        assert_eq!(cluster.first_claim, None, "seed {seed}\n{program}");
        assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)), "seed {seed}");
    }
}

#[test]
fn a_stuck_rank_of_a_random_program_is_named_within_a_minute() {
    for seed in chosen_seeds().unwrap_or(0..PROGRAMS) {
        let mut generator = Generator::new(seed);
        let Some(rank) = generator.plant(Flaw::Stuck) else { continue };
        let program = under_way(generator.program);
        let mut cluster = Cluster::new(&program, seed);
        cluster.run_until(MINUTE);
        let culprits = cluster.first_claim.map(|claim| claim.culprits);
        assert_eq!(culprits, Some(RankSet::one(rank)), "seed {seed}\n{program}");
    }
}

#[test]
fn a_pause_that_the_job_came_out_of_lengthens_the_limit() {
    assert!(matches!(first_fault(&with_delays(&[sleep(55)])), Some(40..50)));
    assert_eq!(first_fault(&with_delays(&[sleep(35), sleep(55), sleep(90)])), None);
    let stuck = first_fault(&with_delays(&[sleep(35), Step::Python(FOREVER)]));
    assert!(matches!(stuck, Some(90..115)), "{stuck:?}");
}

#[test]
fn slow_work_does_not_lengthen_the_limit() {
    let phase = FromWorker::PhaseEntered { id: 0, name: "serve".into(), timeout: Some(None) };
    let delays = [
        Step::Python(seconds(100)),
        Step::Pause(Pause::Write, seconds(100)),
        Step::Pause(Pause::In("evaluate"), seconds(100)),
        Step::Say(phase),
        sleep(100),
        Step::Say(FromWorker::PhaseLeft { id: 0 }),
        Step::Python(FOREVER),
    ];
    let stuck = first_fault(&with_delays(&delays));
    assert!(matches!(stuck, Some(440..450)), "{stuck:?}");
}

#[test]
fn a_wait_at_the_start_is_no_fault_and_does_not_lengthen_the_limit() {
    let mut program = job(2, GLOO);
    program.config.auto_timeout = true;
    program.script(0).main.push(sleep(100));
    add_to_all(&mut program, &[all_reduce(0), all_reduce(0), all_reduce(0)].concat());
    program.script(1).main.push(Step::Python(FOREVER));
    add_to_all(&mut program, &all_reduce(0));
    let stuck = first_fault(&program);
    assert!(matches!(stuck, Some(140..150)), "{stuck:?}");
}

#[test]
fn a_rank_may_sleep_while_another_works() {
    let mut program = under_way(training(3, 0));
    program.script(0).main.push(Step::Python(seconds(100)));
    program.script(1).main.push(sleep(110));
    add_to_all(&mut program, &all_reduce(0));
    assert_eq!(first_fault(&program), None);
}

#[test]
fn a_wait_that_comes_back_in_the_replay_gets_twice_the_time() {
    let mut program = with_delays(&[sleep(70)]);
    (program.config.restarts, program.config.grace) = (5, Some(seconds(1)));
    let mut cluster = Cluster::new(&program, 1);
    assert!(matches!(next_fault(&mut cluster), Some(40..50)));
    let is_urgent = |rank: Rank| cluster.keepers[rank as usize].faults_told[0].1.urgent;
    assert_eq!([0, 1, 2].map(is_urgent), [false, true, false]);
    cluster.run_until(MINUTE);
    assert!(cluster.all_are_restarting());
    cluster.restart_with(&program);
    assert_eq!(next_fault(&mut cluster), None);
    assert_eq!(cluster.exits(), [Some(Exit::SUCCESS); 3]);
}

#[test]
fn ranks_that_are_all_stuck_are_a_stall() {
    let mut program = under_way(training(3, 0));
    add_to_all(&mut program, &[Step::Python(FOREVER)]);
    let mut cluster = Cluster::new(&program, 1);
    cluster.run_until(MINUTE);
    assert_eq!(cluster.first_claim.map(|claim| claim.cause.kind()), Some("stall"));
}
