//! Real links on loopback, on a clock that the test moves.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use mio::{Events, Poll};
use rankwatch_core::detect::links::Obstacle;

use super::*;
use crate::secure::Stream;
use crate::secure::handshake::{self, Purpose};

struct TestKeeper {
    poll: Poll,
    peers: Peers,
    now: Time,
    events: Vec<Event>,
    /// The neighbour's endpoint as the store has it, for when the keeper asks.
    in_store: Option<Endpoint>,
    copies: Vec<(Rank, Stream)>,
}

impl TestKeeper {
    fn new(rank: Rank, token: &str) -> Self {
        Self::at(rank, token, None)
    }

    fn at(rank: Rank, token: &str, port: Option<u16>) -> Self {
        let (poll, me) = (Poll::new().unwrap(), Peer { rank, ..Peer::default() });
        let ports = port.map(|port| port..=port);
        let peers = Peers::open(poll.registry(), me, 2, Some("127.0.0.1"), ports, token.into());
        let (events, copies) = (Vec::new(), Vec::new());
        Self { peers: peers.unwrap(), poll, now: Time::ZERO, events, in_store: None, copies }
    }

    fn endpoint(&self) -> Endpoint {
        self.peers.me.hello.endpoint.clone()
    }

    fn dial(&mut self, endpoint: &Endpoint) {
        self.peers.dial(self.now, &postcard::to_stdvec(endpoint).unwrap());
    }

    /// As the later of the two.
    fn join(&mut self, earlier: &mut Self) {
        earlier.in_store = Some(self.endpoint());
        self.dial(&earlier.endpoint());
    }

    fn turn(&mut self) {
        let mut ready = Events::with_capacity(256);
        self.poll.poll(&mut ready, Some(Duration::from_millis(1))).unwrap();
        ready
            .iter()
            .for_each(|event| self.events.extend(self.peers.serve(self.now, event.token())));
        self.peers.tend(self.now);
        for call in self.peers.take_calls() {
            match call {
                Call::LookUp(_) => self.in_store.clone().iter().for_each(|found| self.dial(found)),
                Call::Copies(rank, socket, cipher) => {
                    self.copies.push((rank, Stream::adopt(socket, *cipher).unwrap()));
                }
            }
        }
    }

    fn say(&mut self, number: u64) {
        self.peers.send(&[1 - self.endpoint().rank], &Message::Ask { after: number });
    }

    fn heard(&self) -> Vec<u64> {
        let number = |event: &Event| match event {
            Event::Heard(_, Message::Ask { after }) => Some(*after),
            _ => None,
        };
        self.events.iter().filter_map(number).collect()
    }

    fn obstacle(&self) -> Option<Obstacle> {
        self.events.iter().find_map(|event| match event {
            Event::Obstructed(obstacle) => Some(*obstacle),
            _ => None,
        })
    }

    fn linkings(&self) -> (usize, usize) {
        let count = |test: fn(&&Event) -> bool| self.events.iter().filter(test).count();
        (
            count(|event| matches!(event, Event::Linked(_))),
            count(|event| matches!(event, Event::Unlinked(_))),
        )
    }

    fn call(&self) -> TcpStream {
        let socket = TcpStream::connect(self.endpoint().address).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    }
}

#[track_caller]
fn until<const N: usize>(
    mut keepers: [&mut TestKeeper; N],
    mut done: impl FnMut(&[&mut TestKeeper; N]) -> bool,
) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done(&keepers) {
        assert!(Instant::now() < deadline, "it never happened");
        keepers.iter_mut().for_each(|keeper| keeper.turn());
    }
}

fn all_linked<const N: usize>(keepers: &[&mut TestKeeper; N]) -> bool {
    keepers.iter().all(|keeper| keeper.linkings().0 > 0)
}

fn pair() -> (TestKeeper, TestKeeper) {
    let (mut a, mut b) = (TestKeeper::new(0, "token"), TestKeeper::new(1, "token"));
    a.join(&mut b);
    until([&mut a, &mut b], all_linked);
    (a, b)
}

/// Reads what has come into `into`, and says whether the other end has hung up.
fn has_ended(mut socket: &TcpStream, into: &mut Vec<u8>) -> bool {
    !socket.read_to_end(into).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn broken_connections_lose_nothing_and_repeat_nothing() {
    let (mut a, mut b) = pair();
    let mut random = fastrand::Rng::with_seed(5);
    for number in 0..600 {
        for keeper in [&mut a, &mut b] {
            keeper.now += Duration::from_millis(20);
            keeper.say(number);
            for (_, connection) in keeper.peers.connections.values() {
                if random.u8(..20) == 0 {
                    let _ = connection.socket.shutdown(Shutdown::Both);
                }
            }
            if random.bool() {
                keeper.turn();
            }
        }
    }
    assert!(a.peers.last_token > LISTENER.0 + 20, "few connections broke");
    for keeper in [&mut a, &mut b] {
        keeper.now += Duration::from_millis(200);
    }
    until([&mut a, &mut b], |all| all.iter().all(|keeper| keeper.heard().len() >= 600));
    for keeper in [a, b] {
        assert_eq!(keeper.heard(), Vec::from_iter(0..600));
        assert_eq!(keeper.linkings(), (1, 0));
    }
}

#[test]
fn a_dead_keeper_is_known_with_no_time_passing_and_after_its_last_words() {
    for dialler_dies in [true, false] {
        let (a, b) = pair();
        let (mut dying, mut survivor) = if dialler_dies { (a, b) } else { (b, a) };
        dying.say(7);
        drop(dying);
        until([&mut survivor], |[survivor]| survivor.linkings() == (1, 1));
        assert_eq!(survivor.heard(), [7]);
    }
}

#[test]
fn a_keeper_of_another_attempt_is_not_taken_for_the_old_one() {
    let (mut a, b) = pair();
    let port = b.endpoint().address.port();
    drop(b);
    let mut successor = TestKeeper::at(1, "token", Some(port));
    successor.dial(&a.endpoint());
    until([&mut a, &mut successor], |[a, successor]| {
        a.linkings().1 == 1 && successor.peers.connections.is_empty()
    });
    assert_eq!((a.linkings(), successor.linkings()), ((1, 1), (0, 0)));

    let mut fresh = TestKeeper::new(0, "token");
    fresh.join(&mut successor);
    until([&mut fresh, &mut successor], all_linked);
}

#[test]
fn a_endpoint_that_leads_to_another_job_links_nobody() {
    let (mut a, mut other) = (TestKeeper::new(0, ""), TestKeeper::new(1, ""));
    a.dial(&Endpoint { key: KeyPair::generate().unwrap().public, ..other.endpoint() });
    until([&mut a, &mut other], |[a, _]| a.peers.links.is_empty());
    assert!(a.events.is_empty() && other.events.is_empty());
}

#[test]
fn one_who_has_read_the_store_can_neither_join_nor_pose_as_a_keeper() {
    let (mut a, mut b) = (TestKeeper::new(0, ""), TestKeeper::new(1, ""));
    a.in_store = Some(b.endpoint());
    let mut reader = TestKeeper::new(1, "");
    reader.dial(&a.endpoint());
    until([&mut a, &mut reader], |[a, reader]| {
        a.peers.me.listed.contains_key(&1) && reader.peers.connections.is_empty()
    });

    // It answers a call that was meant for the true keeper, and shows that keeper's key.
    let mut called = TestKeeper::new(0, "");
    reader.peers.me.hello.endpoint.key = b.endpoint().key;
    reader.peers.me.listed.insert(0, called.endpoint().key);
    called.dial(&reader.endpoint());
    until([&mut called, &mut reader], |[called, _]| called.peers.connections.is_empty());
    assert_eq!([a.linkings(), called.linkings(), reader.linkings()], [(0, 0); 3]);

    b.dial(&a.endpoint());
    until([&mut a, &mut b], all_linked);
}

#[test]
fn one_way_is_enough_and_an_earlier_attempts_key_is_replaced() {
    let (mut a, mut b) = (TestKeeper::new(0, ""), TestKeeper::new(1, ""));
    let closed = TestKeeper::new(1, "").endpoint();
    a.dial(&closed);
    b.join(&mut a);
    a.in_store = Some(Endpoint { address: closed.address, ..b.endpoint() });
    until([&mut a, &mut b], |[a, b]| {
        a.peers.me.listed[&1] == b.endpoint().key && a.peers.links.is_empty()
    });
    until([&mut a, &mut b], |[_, b]| b.peers.connections.is_empty());
    b.now += Duration::from_secs(1);
    until([&mut a, &mut b], all_linked);
}

#[test]
fn copies_come_to_the_same_port_and_only_from_a_neighbour() {
    let (a, mut b) = pair();
    let Route { address, key, me } = a.peers.route(1).unwrap();
    let stranger = Credentials::new(KeyPair::generate().unwrap(), b"token");
    let [refused, admitted] = [stranger, me].map(|me| {
        let call = move || Stream::connect(TcpStream::connect(address)?, &me, &key);
        let calling = std::thread::spawn(call);
        until([&mut b], |_| calling.is_finished());
        calling.join().unwrap()
    });
    assert_eq!(Refusal::of(&refused.err().unwrap()), Some(Refusal::Unlisted));
    admitted.unwrap().send(b"a piece").unwrap();
    let [(0, stream)] = &mut b.copies[..] else { panic!("rank 0 alone has a stream") };
    assert_eq!(stream.receive(7).unwrap(), b"a piece");
}

#[test]
fn both_ends_learn_that_their_tokens_differ() {
    let (mut a, mut b) = (TestKeeper::new(0, "one"), TestKeeper::new(1, "another"));
    a.join(&mut b);
    until([&mut a, &mut b], |all| {
        all.iter().all(|keeper| keeper.obstacle() == Some(Obstacle::Token))
    });
    assert_eq!((a.linkings(), b.linkings()), ((0, 0), (0, 0)));
}

#[test]
fn another_version_is_told_so() {
    let mut keeper = TestKeeper::new(1, "");
    let mut preamble = handshake::preamble(&keeper.endpoint().key, Purpose::Link);
    *preamble.last_mut().unwrap() ^= 1;
    let (mut socket, mut answer) = (keeper.call(), Vec::new());
    socket.write_all(&[&[preamble.len() as u8, 0], &preamble[..]].concat()).unwrap();
    until([&mut keeper], |_| has_ended(&socket, &mut answer));
    assert_eq!(answer, [1, 0, b'V']);
    assert_eq!(keeper.obstacle(), Some(Obstacle::Version));
}

/// All that a dialler sends up to its first message, which reaches the listener.
fn record(listener: &mut TestKeeper) -> Vec<u8> {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut dialler = TestKeeper::new(0, "");
    listener.peers.me.listed.insert(0, dialler.endpoint().key);
    dialler.dial(&Endpoint { address: relay.local_addr().unwrap(), ..listener.endpoint() });
    let (near, far) = (relay.accept().unwrap().0, listener.call());
    near.set_nonblocking(true).unwrap();
    let (mut recording, mut said) = (Vec::new(), false);
    while listener.heard().is_empty() {
        dialler.turn();
        listener.turn();
        // The listener's own endpoint names its true address, so the dialler is shown that.
        dialler.peers.links.get_mut(&1).unwrap().endpoint = listener.endpoint();
        if dialler.linkings().0 == 1 && !std::mem::replace(&mut said, true) {
            dialler.say(7);
        }
        let (mut out, mut back) = (Vec::new(), Vec::new());
        assert!(!has_ended(&near, &mut out) && !has_ended(&far, &mut back));
        (&far).write_all(&out).unwrap();
        (&near).write_all(&back).unwrap();
        recording.extend(out);
    }
    recording
}

#[test]
fn a_recording_is_refused_whole_or_mutated() {
    let mut keeper = TestKeeper::new(1, "");
    let recording = record(&mut keeper);
    until([&mut keeper], |[keeper]| keeper.linkings() == (1, 1));
    // With the link forgotten, only the cryptography stands in the way.
    keeper.peers.links.clear();
    keeper.events.clear();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..120 {
        let mut bytes = recording.clone();
        for _ in 0..round % 3 {
            bytes[random.usize(..recording.len())] = random.u8(..);
        }
        let mut socket = keeper.call();
        socket.write_all(&bytes).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        until([&mut keeper], |_| has_ended(&socket, &mut Vec::new()));
    }
    assert!(keeper.heard().is_empty() && keeper.peers.links.is_empty());
}

#[test]
fn garbage_and_oversized_records_are_refused_with_no_time_passing() {
    let mut keeper = TestKeeper::new(1, "");
    let handshake =
        record(&mut keeper)[..2 + handshake::PREAMBLE + 2 + handshake::CALL + 4].to_vec();
    let oversized = [&handshake[..], &[0xff, 0xff]].concat();
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &[0xff; 2],
        &[0; 2],
        &[handshake::PREAMBLE as u8, 0].repeat(2000),
        &oversized,
    ] {
        let mut socket = keeper.call();
        socket.write_all(bytes).unwrap();
        until([&mut keeper], |_| has_ended(&socket, &mut Vec::new()));
    }
}

#[test]
fn idle_callers_are_few_and_brief_and_keep_no_keeper_out() {
    let (mut a, mut b) = (TestKeeper::new(0, ""), TestKeeper::new(1, ""));
    let mut idlers = Vec::new();
    for _ in 0..2 * MOST_STRANGERS {
        idlers.push(b.call());
        b.turn();
        assert!(b.peers.connections.len() <= MOST_STRANGERS);
    }
    a.join(&mut b);
    until([&mut a, &mut b], all_linked);
    b.now += HANDSHAKE;
    until([&mut a, &mut b], |_| idlers.iter().all(|idler| has_ended(idler, &mut Vec::new())));
    a.say(7);
    until([&mut a, &mut b], |[_, b]| b.heard() == [7]);
}

#[test]
fn a_message_larger_than_a_turn_arrives() {
    let (mut a, mut b) = pair();
    let config = rankwatch_core::types::config::JobConfig {
        job: "x".repeat(1_500_000),
        ..Default::default()
    };
    a.peers.send(&[1], &Message::JobConfig(config));
    a.say(7);
    until([&mut a, &mut b], |[_, b]| b.heard() == [7]);
    assert!(
        matches!(&b.events[1], Event::Heard(0, Message::JobConfig(config)) if config.job.len() == 1_500_000)
    );
}

#[test]
fn megabytes_that_were_sent_into_a_broken_connection_all_arrive() {
    let (mut a, mut b) = pair();
    for (_, connection) in a.peers.connections.values() {
        connection.socket.shutdown(Shutdown::Both).unwrap();
    }
    a.say(1);
    let session = &mut a.peers.links.get_mut(&1).unwrap().session;
    let config = rankwatch_core::types::config::JobConfig {
        job: "x".repeat(4_300_000),
        ..Default::default()
    };
    session.keep(wire::encode(&Message::JobConfig(config)).unwrap().into()).unwrap();
    a.say(2);
    until([&mut a, &mut b], |[_, b]| b.heard().contains(&2));
    assert_eq!((b.heard(), b.events.len()), (vec![1, 2], 4));
}

#[test]
fn a_link_with_no_more_room_falls_silent_and_is_taken_for_no_death() {
    let (mut a, mut b) = pair();
    let session = &mut a.peers.links.get_mut(&1).unwrap().session;
    for frame in [vec![0; 1 << 20], Vec::new()].map(Rc::<[u8]>::from) {
        while session.keep(frame.clone()).is_some() {}
    }
    a.say(1);
    assert_eq!(a.peers.links[&1].session.unconfirmed().count(), 0);
    let tokens = a.peers.last_token;
    while a.peers.last_token < tokens + 10 {
        for keeper in [&mut a, &mut b] {
            keeper.now += Duration::from_millis(20);
            keeper.say(2);
            keeper.turn();
        }
    }
    assert!(a.heard().is_empty() && b.heard().is_empty());
    assert_eq!((a.linkings(), b.linkings()), ((1, 0), (1, 0)));
}
