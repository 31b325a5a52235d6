//! One small job for each behaviour that random programs do not reach.

use std::time::Duration;

use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{GroupId, Op, Route};
use rankwatch_core::types::cause::{Cause, Exit, Raised};
use rankwatch_core::types::config::Policy;
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::backend::SMALL;
use crate::cluster::{Cluster, SIGTERM};
use crate::generate::LARGE;
use crate::program::{FOREVER, INT32, Program, Request, Script, Step, ms};

pub const GLOO: bool = false;
pub const NCCL: bool = true;
pub const FAILED: Option<Exit> = Some(Exit::Status(1));

pub const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A job whose ranks have formed the default group.
pub fn job(world_size: u32, on_gpu: bool) -> Program {
    let script = Script { main: vec![Step::Form(0)], ..Script::default() };
    let mut program = Program { scripts: vec![script; world_size as usize], ..Program::default() };
    program.add_group(RankSet::all(world_size), on_gpu);
    program
}

pub fn add_to_all(program: &mut Program, steps: &[Step]) {
    program.scripts.iter_mut().for_each(|script| script.main.extend_from_slice(steps));
}

pub fn all_reduce(group: GroupId) -> [Step; 2] {
    [Step::Start(vec![Request::new(group, Route::All, Op::AllReduce, LARGE)]), Step::Wait]
}

/// A `State`, and then steps with `work`, an all_reduce and a commit.
pub fn add_committed_steps(program: &mut Program, steps: u32, work: Duration) {
    add_to_all(program, &[Step::Say(FromWorker::StateMade)]);
    for _ in 0..steps {
        add_to_all(program, &[Step::Python(work)]);
        add_to_all(program, &all_reduce(0));
        add_to_all(program, &[Step::Commit]);
    }
}

/// Steps of 100 ms, each with an all_reduce.
pub fn training(world_size: u32, steps: u32) -> Program {
    let mut program = job(world_size, GLOO);
    for _ in 0..steps {
        add_to_all(&mut program, &[Step::Python(ms(100))]);
        add_to_all(&mut program, &all_reduce(0));
    }
    program
}

/// Rank 0 takes these steps first. Rank 1 waits for it, 2 for 1 and 3 for 2, each in a group.
fn chain_behind(first: Vec<Step>, on_gpu: bool) -> Program {
    let mut program = job(4, on_gpu);
    program.config.timeout = Some(Some(seconds(2)));
    let pairs = [[0, 1], [1, 2], [2, 3]];
    for pair in pairs {
        let group = program.add_group(RankSet::from_iter(pair), on_gpu);
        for rank in pair {
            program.script(rank).main.push(Step::Form(group));
        }
    }
    // The first call on NCCL connects, and blocks the host.
    for steps in [vec![], first] {
        program.script(0).main.extend(steps);
        for (group, pair) in (1..).zip(pairs) {
            pair.into_iter().for_each(|rank| program.script(rank).main.extend(all_reduce(group)));
        }
    }
    program
}

pub fn declare(number: u32) -> Step {
    let raised = Raised { text: "bad batch".into(), ..Raised::default() };
    Step::Say(FromWorker::Failed(number, Cause::Declared(raised)))
}

fn run(program: &Program) -> Cluster<'_> {
    let mut cluster = Cluster::new(program, 0);
    cluster.run_until(seconds(200));
    cluster
}

#[track_caller]
pub fn assert_untouched(cluster: &Cluster) {
    assert_eq!(cluster.first_fault(), None);
    assert!(cluster.exits().iter().all(|exit| *exit == Some(Exit::SUCCESS)));
}

/// Returns when the first rank heard.
#[track_caller]
pub fn assert_verdict(cluster: &Cluster, kind: &str, culprits: &[Rank]) -> Duration {
    let culprits: RankSet = culprits.iter().copied().collect();
    let incident = cluster.announced.first().expect("an incident");
    assert_eq!((incident.kind.as_str(), &incident.culprits), (kind, &culprits), "{incident:?}");
    cluster.first_fault().expect("a fault").0
}

fn in_phase(timeout: Duration, lasts: Duration) -> Vec<Step> {
    let entered =
        FromWorker::PhaseEntered { id: 1, name: "save".into(), timeout: Some(Some(timeout)) };
    vec![Step::Say(entered), Step::Python(lasts), Step::Say(FromWorker::PhaseLeft { id: 1 })]
}

#[test]
fn a_phase_excuses_a_whole_chain_of_waiters() {
    for backend in [GLOO, NCCL] {
        assert_untouched(&run(&chain_behind(in_phase(seconds(20), seconds(15)), backend)));
    }
}

#[test]
fn a_phase_expires() {
    for backend in [GLOO, NCCL] {
        let program = chain_behind(in_phase(seconds(10), FOREVER), backend);
        let heard_at = assert_verdict(&run(&program), "timeout", &[0]);
        assert!((seconds(10)..seconds(11)).contains(&heard_at), "{heard_at:?}");
    }
}

#[test]
fn limits_pause_under_a_debugger_and_then_go_on() {
    let session = |after| {
        let debugging = |on| Step::Say(FromWorker::Debugging(on));
        chain_behind(
            vec![debugging(true), Step::Python(seconds(60)), debugging(false), after],
            GLOO,
        )
    };
    assert_untouched(&run(&session(Step::Python(seconds(1)))));
    let heard_at = assert_verdict(&run(&session(Step::Python(FOREVER))), "timeout", &[0]);
    assert!((seconds(61)..seconds(63)).contains(&heard_at), "{heard_at:?}");
}

#[test]
fn an_endless_kernel_is_told_from_a_stuck_thread() {
    for (step, doing) in
        [(Step::Kernel(1, FOREVER), "GPU kernel"), (Step::Python(FOREVER), "Python")]
    {
        let program = chain_behind(vec![step], NCCL);
        let cluster = run(&program);
        assert_verdict(&cluster, "timeout", &[0]);
        assert!(cluster.announced[0].summary.contains(doing), "{:?}", cluster.announced[0]);
    }
}

#[test]
fn an_endless_kernel_is_shown_though_a_later_call_waits_on_another_stream() {
    let mut program = job(2, NCCL);
    program.config.timeout = Some(Some(seconds(2)));
    let other = program.add_group(RankSet::all(2), NCCL);
    add_to_all(&mut program, &[Step::Form(other)]);
    add_to_all(&mut program, &all_reduce(0));
    let [start, _] = all_reduce(0);
    program.script(0).main.extend([Step::Kernel(0, FOREVER), start]);
    program.script(1).main.extend(all_reduce(0));
    add_to_all(&mut program, &all_reduce(other));
    let cluster = run(&program);
    assert_verdict(&cluster, "timeout", &[0]);
    assert!(cluster.announced[0].summary.contains("GPU kernel"), "{:?}", cluster.announced[0]);
}

#[test]
fn a_long_wait_is_a_warning_that_names_the_end_of_the_chain() {
    let mut program = chain_behind(vec![Step::Python(seconds(40))], GLOO);
    program.config.timeout = None;
    let cluster = run(&program);
    assert_untouched(&cluster);
    assert!(!cluster.warnings.is_empty());
    assert!(
        cluster.warnings.iter().all(|warning| warning.contains(": rank 0 is")),
        "{:?}",
        cluster.warnings
    );
}

#[test]
fn a_rank_that_never_joins_a_new_group_is_named() {
    let mut program = job(3, GLOO);
    program.config.timeout = Some(Some(seconds(2)));
    let group = program.add_group(RankSet::all(3), GLOO);
    program.script(1).main.push(Step::Python(FOREVER));
    add_to_all(&mut program, &[Step::Form(group)]);
    assert_verdict(&run(&program), "timeout", &[1]);
}

#[test]
fn a_rank_that_joins_late_is_heard_though_it_alone_waits() {
    for (delay, limit) in [(1, 2), (25, 2), (25, 10)].map(|(a, b)| (seconds(a), seconds(b))) {
        let mut program = job(4, GLOO);
        program.config.timeout = Some(Some(limit));
        let pair = program.add_group(RankSet::from_iter([2, 3]), GLOO);
        // The others are queried again and again while they wait for it.
        program.script(3).main.insert(0, Step::Python(delay));
        program.script(3).main.push(Step::Form(pair));
        add_to_all(&mut program, &[Step::Python(FOREVER)]);
        let mut cluster = Cluster::new(&program, 0);
        cluster.link_late(3, delay);
        cluster.run_until(seconds(60));
        let waited = assert_verdict(&cluster, "timeout", &[2]) - delay;
        assert!((limit..limit + ms(200)).contains(&waited), "{delay:?}, {limit:?}: {waited:?}");
    }
}

#[test]
fn the_exit_waits_for_a_mismatch_between_ranks_that_made_different_numbers_of_calls() {
    let mut program = job(2, NCCL);
    let request = |op| Request::new(0, Route::Pair { from: 0, to: 1, tag: 0 }, op, SMALL);
    let (send, mut receive) = (Step::Start(vec![request(Op::Send)]), request(Op::Recv));
    receive.signature.dtype = Some(INT32);
    program.script(0).main.extend([send.clone(), send, Step::Wait]);
    program.script(1).main.extend([Step::Start(vec![receive]), Step::Wait]);
    assert_verdict(&run(&program), "mismatch", &[0, 1]);
}

#[test]
fn an_abort_in_a_call_that_differs_is_a_mismatch() {
    let mut program = training(3, 2);
    let short = Request::new(0, Route::All, Op::AllReduce, SMALL);
    let aborts = [Step::Start(vec![short]), Step::Python(ms(1)), Step::Exit(Exit::ABORT)];
    program.script(1).main.extend(aborts);
    add_to_all(&mut program, &all_reduce(0));
    assert_verdict(&run(&program), "mismatch", &[1]);
}

#[test]
fn a_closed_link_is_a_dead_keeper() {
    for rank in [0, 3] {
        let program = training(5, 50);
        let mut cluster = Cluster::new(&program, 0);
        cluster.run_until(seconds(1));
        cluster.kill_keeper(rank);
        cluster.run_until(seconds(5));
        assert!(assert_verdict(&cluster, "died", &[rank]) < ms(1100));
        assert_eq!(cluster.exits().iter().filter(|exit| **exit == FAILED).count(), 4);
    }
}

/// Rank 1 declares a fault, after which all ranks form group 1 and make a call in it.
fn recovering(on_gpu: bool) -> Program {
    let mut program = job(4, on_gpu);
    let group = program.add_group(RankSet::all(4), on_gpu);
    add_to_all(&mut program, &all_reduce(0));
    program.script(1).main.extend([Step::Python(ms(100)), declare(0), Step::Python(ms(100))]);
    add_to_all(&mut program, &all_reduce(0));
    let mut handler = vec![Step::Destroy(0), Step::Form(group), Step::Say(FromWorker::Reformed)];
    handler.extend(all_reduce(group));
    program.scripts.iter_mut().for_each(|script| script.handlers.push(handler.clone()));
    program
}

#[test]
fn a_new_default_group_closes_a_fault() {
    for backend in [GLOO, NCCL] {
        let program = recovering(backend);
        let cluster = run(&program);
        assert_verdict(&cluster, "declared", &[1]);
        assert_eq!(cluster.exits(), [Some(Exit::SUCCESS); 4]);
    }
}

#[test]
fn a_second_fault_is_an_incident_of_its_own() {
    for (backend, pause) in [(GLOO, 0), (GLOO, 3000), (NCCL, 0), (NCCL, 3000)] {
        let mut program = recovering(backend);
        for (rank, script) in program.scripts.iter_mut().enumerate() {
            script.handlers[0].push(Step::Python(ms(pause)));
            script.handlers[0].extend((rank == 2).then_some(Step::Exit(Exit::Status(7))));
            script.handlers[0].extend(all_reduce(1));
        }
        let cluster = run(&program);
        let mut verdicts: Vec<_> = cluster
            .announced
            .iter()
            .map(|incident| (incident.fault, incident.kind.as_str(), incident.culprits.first()))
            .collect();
        verdicts.sort();
        verdicts.dedup();
        assert_eq!(verdicts, [(0, "declared", Some(1)), (1, "died", Some(2))], "after {pause} ms");
        assert_eq!(cluster.exits(), [FAILED, FAILED, Some(Exit::Status(7)), FAILED]);
    }
}

#[test]
fn the_grace_is_followed_by_sigterm_and_then_sigkill() {
    let mut program = training(4, 3);
    program.script(0).main.push(Step::Exit(Exit::Status(7)));
    add_to_all(&mut program, &all_reduce(0));
    for (rank, lasts) in [(1, seconds(20)), (2, FOREVER), (3, FOREVER)] {
        program.script(rank).handlers.push(vec![Step::Python(lasts)]);
    }
    program.script(3).ignores_sigterm = true;
    let cluster = run(&program);
    assert_verdict(&cluster, "died", &[0]);
    let whole = |at: Option<Duration>| at.map(|at| at.as_secs());
    let ends =
        cluster.keepers.iter().map(|keeper| (whole(keeper.terminated_at), whole(keeper.killed_at)));
    let expected = [(None, None), (None, None), (Some(30), None), (Some(30), Some(35))];
    assert_eq!(ends.collect::<Vec<_>>(), expected);
    assert_eq!(cluster.exits(), [Some(Exit::Status(7)), FAILED, FAILED, FAILED]);
}

#[test]
fn the_kill_policy_gives_no_grace() {
    let mut program = chain_behind(vec![Step::Python(FOREVER)], NCCL);
    program.config.policy = Policy::Kill;
    let cluster = run(&program);
    let heard_at = assert_verdict(&cluster, "timeout", &[0]);
    assert!(cluster.keepers[1].killed_at.is_some_and(|at| at < heard_at + ms(500)));
    assert_eq!(cluster.exits(), [FAILED; 4]);
}

#[test]
fn a_stop_signal_on_all_ranks_is_no_incident() {
    for spread in [0, 1, 20] {
        let program = training(4, 50);
        let mut cluster = Cluster::new(&program, 0);
        for rank in 0..4 {
            cluster.run_until(ms(1000 + spread * u64::from(rank)));
            cluster.signal(rank, SIGTERM);
        }
        cluster.run_until(seconds(5));
        assert_eq!(cluster.announced, []);
        assert_eq!(cluster.exits(), [Some(Exit::Signal(SIGTERM)); 4]);
    }
}

#[test]
fn a_stop_signal_on_one_rank_is_a_death() {
    let program = training(4, 50);
    let mut cluster = Cluster::new(&program, 0);
    cluster.run_until(seconds(1));
    cluster.signal(2, SIGTERM);
    cluster.run_until(seconds(5));
    assert_verdict(&cluster, "died", &[2]);
}

/// Whether the ranks are told that they are clean, after rank 0 has cancelled an all_reduce.
fn settles_clean(on_gpu: bool, others_enter: bool) -> bool {
    let mut program = job(3, on_gpu);
    add_to_all(&mut program, &all_reduce(0));
    let [start, wait] = all_reduce(0);
    program.script(0).main.extend([start, Step::Python(ms(100)), declare(0), wait]);
    for rank in 1..3 {
        program.script(rank).main.push(Step::Python(ms(if others_enter { 105 } else { 900 })));
        program.script(rank).main.extend(all_reduce(0).into_iter().chain([Step::Python(ms(900))]));
    }
    let mut cluster = Cluster::new(&program, 0);
    cluster.latency = 20_000..20_001;
    cluster.run_until(seconds(5));
    let settled = &cluster.keepers[0].settled;
    assert!(settled.len() == 1 && cluster.keepers.iter().all(|keeper| keeper.settled == *settled));
    settled[0]
}

#[test]
fn a_job_is_tainted_only_if_a_cancelled_kernel_met_a_live_one() {
    assert!(!settles_clean(NCCL, true));
    assert!(settles_clean(NCCL, false));
    assert!(settles_clean(GLOO, true));
}

#[test]
fn a_thousand_ranks_hear_an_alarm_in_a_few_hops() {
    let script = Script { main: vec![Step::Python(FOREVER)], ..Script::default() };
    let mut program = Program { scripts: vec![script; 1000], ..Program::default() };
    program.script(617).main = vec![Step::Python(ms(100)), Step::Exit(Exit::Status(7))];
    let mut cluster = Cluster::new(&program, 0);
    cluster.latency = 1000..1001;
    // Links span every power of two in both directions, so a hop settles two bits of a distance.
    cluster.run_until(ms(100 + 5));
    assert!(cluster.keepers.iter().all(|keeper| keeper.faults_told.len() == 1));
    cluster.run_until(ms(300));
    assert_verdict(&cluster, "died", &[617]);
    assert_eq!(cluster.announced.len(), 500);
}
