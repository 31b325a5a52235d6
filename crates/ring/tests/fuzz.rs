//! A wild write of the worker's can reach the ring, and the keeper must outlive it.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use rankwatch_core::detect::links::Peer;
use rankwatch_core::node::{Action, Event, Node};
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::call::{
    Call, CallPosition, Channel, Group, Op, Progress, Route, Signature,
};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::ranks::RankSet;
use rankwatch_ring::{CallSlot, Change, Reader, Ring};

const CALLS: u64 = 12;

/// Says whether the keeper reported the worker's end, and then ended itself.
fn survives(seed: u64) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let ((ring, file), mut reader) = (Ring::create().unwrap(), Reader::default());
    let mut node = Node::new(Peer::default(), 1, JobConfig::default());
    node.handle(Event::Joined { rank: 0, world_size: 1 });
    let group = Group { id: 1, name: String::new(), members: RankSet::all(1), on_gpu: true };
    node.handle(Event::Worker(FromWorker::Group(group)));
    // From the words after the life lock to the end of the slots in use.
    let offset = |address: usize| (address - ring.region().0) as u64 / 8;
    let start = offset(std::ptr::from_ref(&*ring).addr());
    let end = offset(std::ptr::from_ref::<CallSlot>(ring.slot(CALLS + 1)).addr());

    let (mut reported, mut finished) = (false, false);
    for turn in 1..CALLS + 40 {
        if turn <= CALLS {
            let position =
                CallPosition { channel: Channel { group: 1, route: Route::All }, seq: turn };
            let signature = Signature::bare(Op::AllReduce);
            let call = Call {
                call_id: 0,
                position,
                signature,
                digest: 3,
                splits: Default::default(),
                site: 0,
                limit: None,
            };
            let call_id = ring.publish(call);
            ring.slot(call_id).advance(call_id, random.choice(Progress::ALL).unwrap());
        }
        let words = [0, 1, u64::MAX, u64::MAX - 1, random.u64(..), random.u64(..4096)];
        for _ in 0..4 {
            // The worker's own next call would trip over the head.
            let word = random.u64(start + u64::from(turn < CALLS)..end);
            file.write_all_at(&random.choice(words).unwrap().to_le_bytes(), word * 8).unwrap();
        }
        let now = Duration::from_millis(250 * turn);
        node.advance(now, 0.0);
        node.journal.gpu_wait = ring.gpu_wait();
        reader.poll(&ring, |change| match change {
            Change::Seen(call, status) => node.journal.record(now, call, status),
            Change::Overwritten(call_id) => node.journal.forget(call_id),
        });
        if turn == CALLS + 4 {
            node.handle(Event::Reaped { exit: Exit::Signal(11), out_of_memory: false });
        }
        for action in node.poll() {
            reported |= matches!(action, Action::Report { announce: true, .. });
            finished |= matches!(action, Action::Finish(_));
            if matches!(action, Action::CheckHost { .. }) {
                node.handle(Event::HostChecked(None));
            }
        }
        if finished {
            break;
        }
    }
    reported && finished
}

#[test]
fn a_keeper_reports_and_ends_whatever_is_in_the_ring() {
    let times = std::env::var("FUZZ").map_or(1, |text| text.parse().expect("FUZZ is a number"));
    let failed: Vec<_> = (0..300 * times).filter(|seed| !survives(*seed)).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
