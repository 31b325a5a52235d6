//! One node, fed the orders of events that real jobs only produce now and then.

use std::time::Duration;

use rankwatch_core::detect::links::Peer;
use rankwatch_core::node::{Action, Event, Node};
use rankwatch_core::protocol::peer_message::{Alarm, Message};
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, Group, Op, Progress, Route, Signature,
};
use rankwatch_core::types::cause::{Cause, Claim, Raised};
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::ranks::RankSet;

const POSITION: CallPosition =
    CallPosition { channel: Channel { group: 7, route: Route::All }, seq: 1 };

fn call() -> Call {
    let signature = Signature::bare(Op::AllReduce);
    Call {
        call_id: 1,
        position: POSITION,
        signature,
        digest: 3,
        splits: Default::default(),
        site: 0,
        limit: None,
    }
}

/// Rank 0 of two, in a call, when it hears that rank 1 has failed.
fn alarmed(finished: &[CallPosition]) -> Node {
    let mut node = Node::new(Peer::default(), 2, JobConfig::default());
    node.handle(Event::Joined { rank: 0, world_size: 2 });
    let group = Group { id: 7, name: String::new(), members: RankSet::all(2), on_gpu: false };
    node.handle(Event::Worker(FromWorker::Group(group)));
    node.journal.record(Duration::ZERO, call(), Progress::Running.into());
    let claim = Claim { culprits: RankSet::one(1), cause: Cause::Declared(Raised::default()) };
    let (job, finished) = (String::new(), finished.to_vec());
    let alarm = Alarm { job, attempt: 0, number: 0, time: 0.0, claim, finished, side: None };
    node.handle(Event::Heard(1, Message::Alarm(alarm)));
    node
}

fn tells_at(node: &mut Node, millis: u64) -> bool {
    node.advance(Duration::from_millis(millis), 0.0);
    node.poll().iter().any(|action| matches!(action, Action::Tell(ToWorker::Fault(_))))
}

#[test]
fn a_call_that_the_culprit_never_finished_is_cancelled_at_once() {
    assert!(tells_at(&mut alarmed(&[]), 0));
}

#[test]
fn a_call_that_the_culprit_finished_may_finish_here() {
    let mut node = alarmed(&[POSITION]);
    assert!(!tells_at(&mut node, 5));
    node.journal.record(Duration::from_millis(6), call(), Progress::Done.into());
    assert!(tells_at(&mut node, 6));
}

#[test]
fn but_is_not_waited_for_long() {
    let mut node = alarmed(&[POSITION]);
    assert!(!tells_at(&mut node, 39));
    assert!(tells_at(&mut node, 40));
}

#[test]
fn an_error_from_a_cancelled_group_is_no_second_failure() {
    let mut node = alarmed(&[]);
    node.handle(Event::Worker(FromWorker::Armed));
    node.handle(Event::Worker(FromWorker::BackendError { call: call(), text: String::new() }));
    assert_eq!(node.journal.failed(), None);
}
