//! Which failures are followed by a restart, and which use one up.

use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::{Cause, Exit, Raised};

use crate::cluster::Cluster;
use crate::directed::{FAILED, add_to_all, seconds, training};
use crate::program::{FOREVER, Program, Step};

fn raises(text: &str) -> FromWorker {
    let raised = Raised { class: "RuntimeError".into(), text: text.into(), ..Raised::default() };
    FromWorker::Failed(0, Cause::Exception(raised))
}

/// Rank 1 says these things and fails.
fn failing(restarts: u32, messages: &[FromWorker]) -> Program {
    let mut program = training(3, 2);
    program.config.restarts = restarts;
    let steps = messages.iter().cloned().map(Step::Say).chain([Step::Exit(Exit::Status(1))]);
    program.script(1).main.extend(steps);
    program
}

/// Runs the program again after each restart, and returns the kinds of its incidents.
fn incidents_of(program: &Program) -> Vec<String> {
    let mut cluster = Cluster::new(program, 1);
    loop {
        cluster.run_until(cluster.now + seconds(1));
        assert!(cluster.now < seconds(600), "the job never ends");
        if cluster.all_are_restarting() {
            cluster.restart_with(program);
        } else if cluster.exits().iter().all(Option::is_some) {
            assert_eq!(cluster.exits()[1], FAILED);
            return cluster.files.values().map(|incident| incident.kind.clone()).collect();
        }
    }
}

#[test]
fn a_full_gpu_gets_one_restart_for_free_if_commits_held_some_of_it() {
    let (held, full) = (FromWorker::HoldsGpuMemory(true), raises("CUDA out of memory."));
    for restarts in [0, 1] {
        let attempts = |messages: &[FromWorker]| incidents_of(&failing(restarts, messages)).len();
        let usual = restarts as usize + 1;
        assert_eq!(attempts(&[held.clone(), full.clone()]), usual + 1);
        assert_eq!(attempts(std::slice::from_ref(&full)), usual);
        assert_eq!(attempts(&[held.clone(), raises("a bad batch")]), usual);
    }
}

#[test]
fn an_error_that_no_restart_mends_is_not_retried() {
    assert_eq!(incidents_of(&failing(5, &[FromWorker::Unfixable, raises("refused")])).len(), 1);
}

#[test]
fn a_step_that_is_never_finite_ends_the_job_the_third_time() {
    let cause = Cause::NonFinite { what: "model.weight".into(), sharded: false };
    assert_eq!(incidents_of(&failing(9, &[FromWorker::Failed(0, cause)])), ["non_finite"; 3]);
}

#[test]
fn a_stall_is_a_fault_only_under_a_limit_that_the_user_has_set() {
    let mut program = training(5, 2);
    add_to_all(&mut program, &[Step::Python(FOREVER)]);
    let mut cluster = Cluster::new(&program, 1);
    cluster.run_until(seconds(120));
    cluster.warnings.dedup();
    assert_eq!((cluster.warnings.len(), cluster.files.len()), (1, 0));
    program.config.timeout = Some(Some(seconds(60)));
    assert_eq!(incidents_of(&program), ["stall"]);
}
