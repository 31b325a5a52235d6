//! A fault that comes twice on one host, which then swaps places with another.

use rankwatch_core::node::Node;
use rankwatch_core::protocol::peer_message::RegroupReason::{self, Swap, Unhealthy};
use rankwatch_core::protocol::replay::ReplayNote;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::cause::{Cause, CudaError, Exit};
use rankwatch_core::types::incident::{Incident, Outcome, Replay};
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::{Cluster, peer};
use crate::directed::{add_committed_steps, add_to_all, all_reduce, job, seconds};
use crate::program::{Program, Step, ms};

/// Of two hosts with two ranks each, the second has this one at first.
const CULPRIT: Rank = 3;
/// The rank that is on the same GPU after the swap.
const SUCCESSOR: Rank = 1;

/// In the step after the commits, one rank loses its context after 100 ms. The others take `work`.
fn program(earlier: u64, commits: u32, failing: Option<Rank>, work: u64) -> Program {
    let mut program = job(4, false);
    (program.config.elastic, program.config.restarts) = (true, 9);
    let notes = [ReplayNote::Resumed { commits: Some(earlier) }, ReplayNote::Begins { call_id: 1 }];
    add_to_all(&mut program, &notes.map(|note| Step::Say(FromWorker::Replay(note))));
    add_committed_steps(&mut program, commits, ms(100));
    for rank in 0..4 {
        let error = Cause::CudaError(CudaError::default());
        let failure = [Step::Say(FromWorker::Failed(0, error)), Step::Exit(Exit::Status(1))];
        let steps = &mut program.script(rank).main;
        match failing == Some(rank) {
            true => steps.extend([Step::Python(ms(100))].into_iter().chain(failure)),
            false => steps.push(Step::Python(ms(work))),
        }
        steps.extend(all_reduce(0));
    }
    program
}

fn asked(cluster: &Cluster) -> Option<(RegroupReason, RankSet)> {
    let regroup = cluster.keepers[0].regroup.clone()?;
    assert!(cluster.keepers.iter().all(|keeper| keeper.regroup.as_ref() == Some(&regroup)));
    Some((regroup.reason, regroup.leaving | &regroup.suspects))
}

/// Fails twice, and runs the `third` attempt with the hosts swapped.
fn after_a_swap(third: &Program) -> Cluster<'_> {
    let (first, second) = (program(0, 3, Some(CULPRIT), 10), program(3, 0, Some(CULPRIT), 10));
    let mut before = Cluster::new(&first, 1);
    before.run_until(seconds(5));
    before.restart_with(&second);
    before.run_until(seconds(10));
    assert_eq!(asked(&before), Some((Swap, RankSet::one(CULPRIT))));

    let mut after = Cluster::new(third, 1);
    for (rank, keeper) in (0..).zip(&mut after.keepers) {
        let (old, mut config) = (&before.keepers[rank as usize ^ 2].node, third.config.clone());
        config.attempt = 2;
        let mut me = peer(rank);
        me.host = old.me().host;
        keeper.node = Node::new(me, 4, config);
        keeper.node.resume_replays(old.replays_after_a_swap());
        keeper.rename_hosts(|rank| peer(rank ^ 2).host);
    }
    after.run_until(seconds(60));
    after
}

fn third_fault(cluster: &Cluster) -> Incident {
    let mut files = cluster.files.values();
    files.find(|incident| incident.attempt == 2 && incident.kind == "cuda_error").unwrap().clone()
}

#[test]
fn a_fault_that_stays_on_its_host_makes_that_unhealthy() {
    let third = program(3, 0, Some(SUCCESSOR), 10);
    let cluster = after_a_swap(&third);
    assert_eq!(asked(&cluster), Some((Unhealthy, RankSet::from_iter([0, 1]))));
    let incident = third_fault(&cluster);
    assert_eq!(incident.replay, Some(Replay::Recurred));
    assert_eq!(incident.outcome, Some(Outcome::Restarting));
}

#[test]
fn no_host_is_blamed_if_the_fault_moves_or_may_only_have_come_there_first() {
    for (failing, work, words) in
        [(CULPRIT, 10, "has followed rank 3"), (SUCCESSOR, 5000, "had not come that far")]
    {
        let third = program(3, 0, Some(failing), work);
        let cluster = after_a_swap(&third);
        assert!(asked(&cluster).is_none() && cluster.exits().iter().all(Option::is_some));
        let incident = third_fault(&cluster);
        assert_eq!(incident.outcome, Some(Outcome::Ended));
        assert!(incident.details[1].contains(words), "{:?}", incident.details);
    }
}

#[test]
fn a_fault_in_another_step_is_a_first_one() {
    // The job has gone further, or has begun from an older commit.
    for third in [program(3, 1, Some(SUCCESSOR), 10), program(2, 0, Some(SUCCESSOR), 10)] {
        let cluster = after_a_swap(&third);
        assert!(cluster.all_are_restarting());
        assert_eq!(third_fault(&cluster).replay, None);
    }
}
