//! Real streams on loopback.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use rankwatch_core::detect::links::Obstacle;

use super::handshake::{self, Purpose, with_length};
use super::*;

fn credentials(token: &str) -> Credentials {
    Credentials::new(KeyPair::generate().unwrap(), token.as_bytes())
}

fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

/// The caller's end and the listener's.
fn meet(
    caller: &Credentials,
    listener: &Credentials,
    called: PublicKey,
    admitted: PublicKey,
) -> [io::Result<Stream>; 2] {
    let (near, far) = sockets();
    thread::scope(|scope| {
        let accepted = scope.spawn(|| Stream::accept(far, listener, |key| *key == admitted));
        [Stream::connect(near, caller, &called), accepted.join().unwrap().map(|(stream, _)| stream)]
    })
}

fn pair() -> [Stream; 2] {
    let (caller, listener) = (credentials("token"), credentials("token"));
    meet(&caller, &listener, listener.public_key(), caller.public_key()).map(Result::unwrap)
}

#[test]
fn frames_arrive_whole_and_within_their_bound() {
    let [mut near, mut far] = pair();
    let frames = [0, 1, 65_519, 65_520, 200_000]
        .map(|length| (0..length).map(|index| (index % 251) as u8).collect::<Vec<_>>());
    thread::scope(|scope| {
        scope.spawn(|| frames.iter().for_each(|frame| near.send(frame).unwrap()));
        frames.iter().for_each(|frame| assert!(far.receive(frame.len()).unwrap() == *frame));
    });
    far.send(b"four").unwrap();
    far.send(b"five!").unwrap();
    let mut room = [0; 4];
    assert_eq!((near.receive_into(&mut room).unwrap(), &room), (4, b"four"));
    assert_eq!(near.receive_into(&mut room).unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn both_ends_learn_why_they_cannot_talk() {
    let (caller, listener, other) = (credentials("one"), credentials("one"), credentials("two"));
    let (ours, theirs, others) = (caller.public_key(), listener.public_key(), other.public_key());
    let mut impostor = credentials("one");
    impostor.keys.public = ours;
    for (caller, called, admitted, expected) in [
        (&caller, others, ours, Refusal::Absent),
        (&caller, theirs, others, Refusal::Unlisted),
        (&other, theirs, others, Refusal::Obstacle(Obstacle::Token)),
        (&impostor, theirs, ours, Refusal::Obstacle(Obstacle::Token)),
    ] {
        for end in meet(caller, &listener, called, admitted) {
            assert_eq!(Refusal::of(&end.err().unwrap()), Some(expected));
        }
    }
}

#[test]
fn another_version_is_told_so() {
    let (listener, (mut near, far)) = (credentials(""), sockets());
    let mut preamble = handshake::preamble(&listener.public_key(), Purpose::Stream);
    *preamble.last_mut().unwrap() ^= 1;
    near.write_all(&[with_length(&preamble), with_length(b"anything")].concat()).unwrap();
    assert!(Stream::accept(far, &listener, |_| true).is_err());
    let mut answer = Vec::new();
    near.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, [1, 0, b'V']);
}

#[test]
fn a_frame_is_unreadable_on_the_wire_and_no_change_to_it_is_taken() {
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..20 {
        let [mut near, mut far] = pair();
        let before = near.bytes_sent();
        near.send(b"the weights").unwrap();
        let mut wire = vec![0; (near.bytes_sent() - before) as usize];
        far.socket().read_exact(&mut wire).unwrap();
        assert!(!wire.windows(7).any(|bytes| bytes == b"weights"));
        if round > 0 {
            let index = random.usize(..wire.len());
            wire[index] ^= random.u8(1..);
        }
        near.socket().write_all(&wire).unwrap();
        near.socket().shutdown(Shutdown::Write).unwrap();
        assert_eq!(far.receive(100).is_ok(), round == 0);
    }
}

#[test]
fn keys_survive_as_text() {
    let keys = KeyPair::generate().unwrap();
    assert_eq!(KeyPair::from_text(&keys.to_text()).unwrap().public, keys.public);
    assert_eq!(keys.public.to_string().parse::<PublicKey>().unwrap(), keys.public);
    for text in ["", "ab", &"g".repeat(64), &"é".repeat(32)] {
        assert!(text.parse::<PublicKey>().is_err());
    }
}
