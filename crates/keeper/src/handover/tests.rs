use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use super::frames::{self, Frames, Reply, Request};
use super::*;
use crate::secure::{Credentials, KeyPair};
use crate::sys::memory;

const ALL: Span = Span::Whole { most: 1 << 20 };

/// Frames that are played to one end, and those that it sends.
#[derive(Default)]
struct Tape {
    incoming: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

impl Tape {
    fn of(incoming: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self { incoming: incoming.into_iter().collect(), sent: Vec::new() }
    }
}

impl Frames for Tape {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.sent.push(frame.to_vec());
        Ok(())
    }

    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>> {
        assert!(most <= 256 << 10, "no frame may ask for much memory");
        let frame = self.incoming.pop_front().ok_or(ErrorKind::UnexpectedEof)?;
        if frame.len() > most { Err(ErrorKind::InvalidData.into()) } else { Ok(frame) }
    }
}

/// The item "slot", in a file that goes on with bytes which are not to be served.
fn filled(size: usize) -> (Arc<Items>, Vec<u8>) {
    let mut chance = fastrand::Rng::with_seed(0);
    let bytes: Vec<u8> = (0..size).map(|_| chance.u8(..)).collect();
    let mut file = memory::file("test").unwrap();
    file.write_all(&[&bytes[..], b"beyond"].concat()).unwrap();
    let items = Arc::new(Items::default());
    items.put("slot".to_owned(), file, size as u64);
    (items, bytes)
}

fn contents(mut file: File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

fn request(span: Span) -> Vec<u8> {
    frames::encode(&Request::Read { name: "slot".to_owned(), span }).unwrap()
}

fn answer_to(request: Vec<u8>, items: &Items) -> Vec<Vec<u8>> {
    let mut tape = Tape::of([request]);
    let answered = frames::answer(&mut tape, items, || true);
    assert_eq!(answered.is_ok(), !tape.sent.is_empty());
    tape.sent
}

fn damage(frame: &mut Vec<u8>, chance: &mut fastrand::Rng) {
    let place = chance.usize(..frame.len());
    match chance.u8(..4) {
        0 => frame[place] ^= 1 << chance.u8(..8),
        1 => frame.truncate(place),
        2 => drop(frame.splice(place..place, vec![0xFF; chance.usize(1..10)])),
        _ => *frame = (0..chance.usize(..40)).map(|_| chance.u8(..)).collect(),
    }
}

#[test]
fn only_the_current_members_read() {
    let (items, bytes) = filled(300_000);
    let host = |token| Credentials::new(KeyPair::generate().unwrap(), token);
    let (holder, member, outsider) = (host(b"token"), host(b"token"), host(b"token"));
    let tokenless = host(b"");
    let server = Server::open(Some("127.0.0.1"), None, holder.clone(), items.clone()).unwrap();
    let dial = |caller| Client::dial(server.address, caller, &holder.public_key());
    items.admit([member.public_key(), tokenless.public_key()].into());
    for caller in [&outsider, &tokenless] {
        assert_eq!(dial(caller).err().unwrap().kind(), ErrorKind::PermissionDenied);
    }

    let mut client = dial(&member).unwrap();
    assert_eq!(contents(client.read("slot", ALL).unwrap().unwrap()), bytes);
    let part = client.read("slot", Span::Part { offset: 7, length: 100 });
    assert_eq!(contents(part.unwrap().unwrap()), bytes[7..107]);
    client.dismiss().unwrap();
    assert!(items.is_dismissed());

    items.admit([outsider.public_key()].into());
    assert!(client.read("slot", ALL).is_err() && !items.is_dismissed());
}

#[test]
fn a_reader_takes_no_more_than_it_has_allowed() {
    let endless = frames::encode(&Reply::Data { length: u64::MAX }).unwrap();
    for span in [ALL, Span::Part { offset: 0, length: 8 }] {
        let mut tape = Tape::of([endless.clone(), vec![0; 256 << 10]]);
        assert_eq!(
            frames::read(&mut tape, "slot", span).unwrap_err().kind(),
            ErrorKind::InvalidData
        );
        assert_eq!(tape.incoming.len(), 1);
    }
}

#[test]
fn a_damaged_answer_never_gives_other_bytes() {
    let (items, bytes) = filled(500);
    let span = Span::Part { offset: 100, length: 200 };
    let good = answer_to(request(span), &items);
    let elsewhere = answer_to(request(Span::Part { offset: 0, length: 200 }), &items);
    assert!(frames::read(&mut Tape::of(elsewhere), "slot", span).is_err());
    let mut refused = 0;
    for seed in 0..3000 {
        let (mut chance, mut answer) = (fastrand::Rng::with_seed(seed), good.clone());
        let (one, other) = (chance.usize(..answer.len()), chance.usize(..answer.len()));
        match chance.u8(..6) {
            0 => answer.swap(one, other),
            1 => answer.insert(one, good[other].clone()),
            _ => damage(&mut answer[one], &mut chance),
        }
        match frames::read(&mut Tape::of(answer), "slot", span) {
            Ok(Some(file)) => assert_eq!(contents(file), bytes[100..300], "seed {seed}"),
            Ok(None) | Err(_) => refused += 1,
        }
    }
    assert!((2000..3000).contains(&refused));
}

#[test]
fn no_request_reads_beyond_an_item() {
    let (items, bytes) = filled(500);
    let mut served = 0;
    for seed in 0..3000 {
        let mut chance = fastrand::Rng::with_seed(seed);
        let mut number =
            || [chance.u64(..510), u64::MAX - chance.u64(..510)][chance.usize(..4) / 3];
        let mut asked = request(Span::Part { offset: number(), length: number() });
        if chance.bool() {
            damage(&mut asked, &mut chance);
        }
        if let [_, data, _] = &answer_to(asked, &items)[..] {
            assert!(bytes.windows(data.len()).any(|window| window == data), "seed {seed}");
            served += 1;
        }
    }
    assert!(served > 100);
}
