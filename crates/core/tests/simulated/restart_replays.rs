//! What comes of a replay, what the incidents say, and restarts that are earned back.

use rankwatch_core::protocol::replay::{self, ReplayNote};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{Op, Route};
use rankwatch_core::types::cause::{Cause, Exit, Raised};
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::incident::Outcome::{Continuing, Ended, Restarting};
use rankwatch_core::types::incident::Replay::{Passed, Recurred};
use rankwatch_core::types::incident::{Incident, Outcome, Replay};
use rankwatch_core::types::stack::Frame;

use crate::cluster::{Cluster, SIGKILL};
use crate::directed::{declare, job, seconds};
use crate::program::{Program, Request, Step, ms};

/// The commits of the save that the job begins from.
const SAVED: u64 = 40;

/// What all ranks do in one attempt, and what rank 1 does after that.
#[derive(Clone, Default)]
struct Attempt {
    commits: u64,
    /// How long each of their steps takes.
    minutes: u64,
    /// After the last commit.
    calls: u64,
    failure: Vec<Step>,
}

fn note(note: ReplayNote) -> Step {
    Step::Say(FromWorker::Replay(note))
}

fn raises_at(line: u32) -> Vec<Step> {
    let stack = vec![Frame::new("train.py", line, "main")];
    let raised = Raised { class: "ValueError".into(), text: String::new(), stack };
    vec![Step::Say(FromWorker::Failed(0, Cause::Exception(raised))), Step::Exit(Exit::Status(1))]
}

fn killed_by(signal: i32) -> Vec<Step> {
    vec![Step::Exit(Exit::Signal(signal))]
}

fn attempt(commits: u64, calls: u64, failure: &[Step]) -> Attempt {
    Attempt { commits, calls, failure: failure.to_vec(), minutes: 0 }
}

fn program(config: &JobConfig, attempt: &Attempt) -> Program {
    let mut program = job(3, false);
    program.config = config.clone();
    let call = [Step::Start(vec![Request::new(0, Route::All, Op::AllReduce, 4)]), Step::Wait];
    for rank in 0..3 {
        let steps = &mut program.script(rank).main;
        steps.push(note(ReplayNote::Resumed { commits: Some(SAVED) }));
        steps.push(note(ReplayNote::Begins { call_id: 1 }));
        for _ in 0..attempt.commits {
            steps.push(Step::Python(seconds(attempt.minutes * 60)));
            steps.extend(call.iter().cloned().chain([Step::Commit]));
        }
        (0..attempt.calls).for_each(|_| steps.extend(call.clone()));
        steps.push(Step::Python(ms(100)));
        steps.extend(attempt.failure.iter().filter(|_| rank == 1).cloned());
        steps.extend(call.clone());
    }
    program
}

/// Runs the attempts until the job ends, and returns its incidents as they are left.
fn run(config: JobConfig, attempts: &[Attempt]) -> Vec<Incident> {
    let programs: Vec<_> = attempts.iter().map(|attempt| program(&config, attempt)).collect();
    let (mut cluster, mut later) = (Cluster::new(&programs[0], 1), programs[1..].iter());
    while cluster.exits().iter().any(Option::is_none) {
        cluster.run_until(cluster.now + seconds(1));
        assert!(cluster.now < seconds(20_000), "the job never ends");
        if cluster.all_are_restarting() {
            cluster.restart_with(later.next().expect("one restart too many"));
        }
    }
    assert!(later.next().is_none(), "the job has ended early");
    let incidents: Vec<_> = cluster.files.values().cloned().collect();
    for paged in &cluster.announced {
        let kept = &incidents[paged.attempt as usize];
        assert_eq!((paged.commit, paged.outcome), (kept.commit, kept.outcome));
    }
    incidents
}

fn restarts(restarts: u32) -> JobConfig {
    JobConfig { restarts, ..JobConfig::default() }
}

fn course(incidents: &[Incident]) -> Vec<(u64, Outcome, Option<Replay>)> {
    let parts =
        |found: &Incident| (found.commit.unwrap() - SAVED, found.outcome.unwrap(), found.replay);
    incidents.iter().map(parts).collect()
}

#[test]
fn the_third_occurrence_ends_the_job_even_with_a_kill_in_between() {
    for failure in [raises_at(7), killed_by(11)] {
        let (again, kill) = (attempt(0, 1, &failure), attempt(0, 0, &killed_by(SIGKILL)));
        let found = run(restarts(9), &[attempt(3, 1, &failure), again.clone(), kill, again]);
        let recurred = (3, Restarting, Some(Recurred));
        let expected = [recurred, recurred, (3, Restarting, None), (3, Ended, Some(Recurred))];
        assert_eq!(course(&found), expected);
    }
}

#[test]
fn a_fault_at_another_line_call_or_commit_is_another_fault() {
    let failures = [(3, 1, 7), (0, 1, 8), (0, 2, 7), (1, 1, 7), (1, 1, 7)];
    let failures = failures.map(|(commits, calls, line)| attempt(commits, calls, &raises_at(line)));
    // The last replay is passed by the script's end, with no further commit.
    let found = run(restarts(9), &[&failures[..], &[attempt(0, 2, &[])]].concat());
    assert_eq!(course(&found), [3, 3, 3, 4, 5].map(|commit| (commit, Restarting, Some(Passed))));
}

#[test]
fn kills_from_outside_never_recur() {
    let mut attempts = vec![attempt(0, 1, &killed_by(SIGKILL)); 4];
    attempts.push(attempt(1, 0, &[]));
    assert_eq!(course(&run(restarts(4), &attempts)), [(0, Restarting, Some(Passed)); 4]);
}

#[test]
fn calls_that_only_a_resumed_worker_makes_cost_no_further_attempt() {
    let again = attempt(0, 3, &raises_at(7));
    let found = run(restarts(9), &[attempt(2, 1, &raises_at(7)), again.clone(), again]);
    assert!(found.iter().all(|incident| incident.replay == Some(Recurred)));
}

#[test]
fn a_step_that_recurs_is_left_out_with_no_restart_until_the_skips_are_used_up() {
    let skip = Ok("the plan".to_owned());
    let step = replay::Step { is_finite: true, number: 1, batches: "batch 5".into(), skip };
    let failure = [vec![note(ReplayNote::Step(step))], raises_at(7)].concat();
    let (first, again) = (attempt(2, 1, &failure), attempt(0, 1, &failure));
    let config = JobConfig { max_skips: 1, ..restarts(2) };
    let found = run(config, &[first.clone(), again.clone(), first, again]);
    let expected = [(2, Restarting), (2, Restarting), (4, Restarting), (4, Ended)];
    assert_eq!(course(&found), expected.map(|(commit, outcome)| (commit, outcome, Some(Recurred))));
    assert!(found[1].details[0].ends_with("The step is left out on all ranks."));
    assert_eq!(found[1].details[1], "In that step, rank 1 took batch 5.");
    assert!(found[3].details[0].ends_with("--max-skips 1 is used up."));
}

#[test]
fn without_restarts_the_outcome_is_the_scripts_for_as_long_as_all_workers_live() {
    let found = run(restarts(0), &[attempt(2, 1, &killed_by(SIGKILL))]);
    assert_eq!(course(&found), [(2, Ended, None)]);
    let mut program =
        program(&restarts(0), &attempt(2, 1, &[declare(0), Step::Python(seconds(1))]));
    program
        .scripts
        .iter_mut()
        .for_each(|script| script.handlers = vec![vec![Step::Python(seconds(5))]]);
    let mut cluster = Cluster::new(&program, 1);
    cluster.run_until(seconds(60));
    assert_eq!(course(&cluster.announced[..1]), [(2, Continuing, None)]);
}

#[test]
fn each_hour_with_commits_gives_a_restart_back() {
    let after = |commits, minutes| Attempt { minutes, ..attempt(commits, 1, &killed_by(SIGKILL)) };
    // An earlier grouping of hosts has used the one restart.
    let config = JobConfig { restarts_used: 1, ..restarts(1) };
    let found = run(config, &[after(1, 61), after(2, 31), after(2, 1)]);
    let outcomes = found.iter().map(|incident| (incident.attempt, incident.outcome.unwrap()));
    assert!(outcomes.eq([(0, Restarting), (1, Restarting), (2, Ended)]));
}

#[test]
fn a_lost_host_is_restarting_only_under_a_launcher_that_can_regroup() {
    for (elastic, outcome) in [(false, Ended), (true, Restarting)] {
        let config = JobConfig { elastic, ..restarts(1) };
        let program = program(&config, &attempt(2, 1, &[Step::Python(seconds(30))]));
        let mut cluster = Cluster::new(&program, 1);
        cluster.run_until(seconds(1));
        cluster.kill_keeper(2);
        cluster.run_until(seconds(5));
        assert_eq!(course(&cluster.announced[..1]), [(2, outcome, None)]);
    }
}
