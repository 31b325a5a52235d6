//! Real slots in shared memory. Connections are on loopback, or recorded and played again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Instant;

use super::frames::Frames;
use super::pieces::invalid;
use super::*;
use crate::secure::{Credentials, KeyPair};
use crate::sys::memory;

fn commit(count: u64) -> CommitId {
    CommitId { count, ..CommitId::default() }
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The bytes of a slot as a worker lays it out, with `junk` as padding.
fn lay_out(count: u64, tensors: &[Vec<u8>], pickles: &[u8], junk: u8) -> Vec<u8> {
    let (mut bytes, mut places) = (vec![0; 4096], Vec::new());
    for tensor in tensors {
        places.push(serde_json::json!(["uint8", [tensor.len()], [1], "cpu", bytes.len()]));
        bytes.extend(tensor);
        bytes.resize(bytes.len().next_multiple_of(64), junk);
    }
    let table = serde_json::json!({"origin": "", "places": places}).to_string();
    let header =
        [commit(count).seal(), bytes.len() as u64, table.len() as u64, pickles.len() as u64];
    bytes[..32].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
    [&bytes, table.as_bytes(), pickles].concat()
}

fn slot(bytes: &[u8]) -> File {
    let file = memory::file("slot").unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.write_all_at(b"left from a longer commit", bytes.len() as u64).unwrap();
    file
}

fn pinned(count: u64, bytes: &[u8]) -> Arc<Pin> {
    Arc::new(Pin::new(commit(count), slot(bytes).into()))
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// A holder's keeper that has one commit pinned.
struct OnePin {
    pin: Arc<Pin>,
    held: RefCell<Option<Arc<Held>>>,
    lack: RefCell<String>,
}

impl OnePin {
    fn new(count: u64, bytes: &[u8]) -> Self {
        Self { pin: pinned(count, bytes), held: RefCell::default(), lack: RefCell::default() }
    }

    fn rebuild(&self) -> io::Result<Vec<u8>> {
        Ok(contents(&self.held.borrow().as_ref().unwrap().rebuild()?))
    }
}

impl holder::Keeper for OnePin {
    fn pin(&self, commit_id: CommitId) -> Option<Arc<Pin>> {
        (commit_id == self.pin.commit_id).then(|| self.pin.clone())
    }

    fn hold(&self, held: Arc<Held>) -> bool {
        self.held.replace(Some(held));
        true
    }

    fn lacks_memory(&self, error: &io::Error) {
        self.lack.replace(error.to_string());
    }
}

type Recording = VecDeque<Vec<u8>>;

/// One end of a connection in memory, which records what it sends.
struct End {
    outgoing: Option<mpsc::Sender<Vec<u8>>>,
    incoming: mpsc::Receiver<Vec<u8>>,
    sent: Recording,
    breaks_after: usize,
}

impl End {
    fn playing(recording: Recording) -> Self {
        let (frames, incoming) = mpsc::channel();
        recording.into_iter().for_each(|frame| frames.send(frame).unwrap());
        Self { outgoing: None, incoming, sent: Recording::new(), breaks_after: usize::MAX }
    }
}

impl Frames for End {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        if self.sent.len() == self.breaks_after {
            return Err(ErrorKind::BrokenPipe.into());
        }
        self.sent.push_back(frame.to_vec());
        let Some(outgoing) = &self.outgoing else { return Ok(()) };
        outgoing.send(frame.to_vec()).map_err(io::Error::other)
    }

    fn receive(&mut self, most: usize) -> io::Result<Vec<u8>> {
        self.incoming.recv().ok().filter(|frame| frame.len() <= most).ok_or(invalid("no frame"))
    }

    fn receive_into(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let frame = self.receive(room.len())?;
        room[..frame.len()].copy_from_slice(&frame);
        Ok(frame.len())
    }
}

struct Talk {
    is_held: bool,
    offered: Recording,
    answered: Recording,
}

impl Talk {
    fn bytes(&self) -> usize {
        self.offered.iter().chain(&self.answered).map(Vec::len).sum()
    }
}

fn talk(pin: &Pin, holder: &mut Holder, keeper: &OnePin, breaks_after: usize) -> Talk {
    let ((out, incoming), (back, returning)) = (mpsc::channel(), mpsc::channel());
    let end = |outgoing, incoming, breaks_after| End {
        outgoing: Some(outgoing),
        incoming,
        sent: Recording::new(),
        breaks_after,
    };
    let (mut near, mut far) = (end(out, returning, breaks_after), end(back, incoming, usize::MAX));
    thread::scope(|scope| {
        let sending = scope.spawn(move || {
            let is_held = sender::offer(&mut near, pin).unwrap_or(false);
            near.outgoing = None;
            (is_held, near.sent)
        });
        holder.take_offer(&mut far, keeper).or_log("take an offer");
        far.outgoing = None;
        let (is_held, offered) = sending.join().unwrap();
        Talk { is_held, offered, answered: far.sent }
    })
}

fn new_holder() -> Holder {
    Holder::new(room::PROC.into()).unwrap()
}

#[test]
fn replicas_of_many_tensors_cost_little_though_they_lie_elsewhere() {
    let shared: Vec<_> = (0..20_000).map(|seed| noise(seed, 1 + seed as usize % 100)).collect();
    let names = noise(0, 1 << 20);
    let rank = |own: u64, count, junk| {
        let mut tensors = shared.clone();
        tensors.splice(9_000..9_000, (0..own).map(|index| noise(own << 32 | index, 5056)));
        let pickles = [noise(own << 16 | count, 3000 + own as usize), names.clone()].concat();
        lay_out(count, &tensors, &pickles, junk)
    };
    let mut holder = new_holder();
    // Only the first copy brings the part of the table that differs.
    for (count, most) in [(1, 600_000), (2, 40_000)] {
        let keeper = OnePin::new(count, &rank(2, count, 0xaa));
        let talk = talk(&pinned(count, &rank(1, count, 0xbb)), &mut holder, &keeper, usize::MAX);
        assert!(talk.is_held && talk.bytes() < most, "{} bytes", talk.bytes());
        assert!(keeper.rebuild().unwrap() == rank(1, count, 0));
    }
}

#[test]
fn two_buffers_serve_in_turn_and_what_is_unchanged_is_sent_once() {
    let shard =
        |count| lay_out(count, &[noise(9, 1_500_000), noise(count, 50_000), vec![]], b"", 0);
    let (mut holder, keepers) =
        (new_holder(), [1, 2, 3].map(|count| OnePin::new(count, &lay_out(count, &[], b"own", 0))));
    let mut send = |count: u64| {
        talk(&pinned(count, &shard(count)), &mut holder, &keepers[count as usize - 1], usize::MAX)
    };
    assert!(send(1).bytes() > 1_550_000 && send(2).bytes() < 60_000);
    assert!(!send(3).is_held && keepers[0].rebuild().unwrap() == shard(1));
    keepers[0].pin.release();
    assert!(send(3).bytes() < 60_000 && keepers[0].rebuild().is_err());
    assert!(keepers[1].rebuild().unwrap() == shard(2) && keepers[2].rebuild().unwrap() == shard(3));
    let buffer = |keeper: &OnePin| keeper.held.borrow().as_ref().unwrap().buffer.clone();
    assert!(Arc::ptr_eq(&buffer(&keepers[0]), &buffer(&keepers[2])));
}

#[test]
fn a_transfer_goes_on_where_it_broke() {
    let bytes = lay_out(1, &Vec::from_iter((0..12).map(|seed| noise(seed, 999))), b"", 0);
    let (pin, mut holder, keeper) =
        (pinned(1, &bytes), new_holder(), OnePin::new(1, &lay_out(1, &[], b"", 0)));
    let tries = (1..20).find(|_| talk(&pin, &mut holder, &keeper, 6).is_held);
    assert_eq!(tries, Some(4));
    assert!(keeper.rebuild().unwrap() == bytes);
}

#[test]
fn a_slot_that_changes_is_never_held_or_rebuilt() {
    let rank = |own| lay_out(1, &[noise(0, 999), noise(own, 999)], b"", 0);
    let (pin, keeper) = (pinned(1, &rank(1)), OnePin::new(1, &rank(2)));
    assert!(talk(&pin, &mut new_holder(), &keeper, usize::MAX).is_held);
    keeper.pin.slot.slot.write_all_at(b"the next commit", 4096).unwrap();
    assert_eq!(keeper.rebuild().unwrap_err().kind(), ErrorKind::InvalidData);

    pin.slot.slot.write_all_at(b"the next commit", 4096 + 1024).unwrap();
    let (released, unsealed) = (pinned(1, &rank(1)), pinned(1, &rank(1)));
    released.release();
    unsealed.slot.slot.write_all_at(&[0; 8], 0).unwrap();
    for pin in [pin, released, unsealed] {
        let keeper = OnePin::new(1, &rank(2));
        assert!(!talk(&pin, &mut new_holder(), &keeper, usize::MAX).is_held);
        assert!(keeper.held.borrow().is_none());
    }
}

#[test]
fn a_holder_with_no_memory_says_so_and_takes_none() {
    let proc = std::env::temp_dir().join(format!("rankwatch-proc-{}", std::process::id()));
    std::fs::create_dir_all(&proc).unwrap();
    let set_free = |kib: u64| {
        std::fs::write(
            proc.join("meminfo"),
            format!("MemTotal: 9999999 kB\nMemAvailable: {kib} kB"),
        )
    };
    let (pin, keeper) =
        (pinned(1, &lay_out(1, &[], b"one", 0)), OnePin::new(1, &lay_out(1, &[], b"two", 0)));
    let mut holder = Holder::new(proc.clone()).unwrap();
    set_free(60_000).unwrap();
    assert!(!talk(&pin, &mut holder, &keeper, usize::MAX).is_held);
    assert_eq!(*keeper.lack.borrow(), "the host's free memory leaves 0 MiB for it");
    set_free(9_000_000).unwrap();
    assert!(talk(&pin, &mut holder, &keeper, usize::MAX).is_held);
    std::fs::remove_dir_all(proc).unwrap();
}

fn mutated(recording: &Recording, random: &mut fastrand::Rng) -> Recording {
    let mut frames = recording.clone();
    // The first frames say what the others are, so they get more than their share.
    let reach = if random.bool() { frames.len().min(3) } else { frames.len() };
    let number = random.usize(..reach);
    let index = random.usize(..frames[number].len());
    match random.u8(..7) {
        0 => drop(frames.remove(number)),
        1 => frames.insert(number, recording[random.usize(..recording.len())].clone()),
        2 => frames[number].truncate(index),
        3 => drop(frames[number].splice(index..index, [0xff, 0xff, 0xff, 0xff, 0x0f])),
        4 => frames[number] = noise(random.u64(..), random.usize(..64)),
        _ => frames[number][index] ^= random.u8(1..),
    }
    frames
}

#[test]
fn mutated_frames_end_in_an_error_or_in_the_right_commit() {
    let tensors = |own: u64| Vec::from_iter((0..40).map(|seed| noise(seed + seed % 2 * own, 70)));
    let bytes = lay_out(1, &tensors(100), b"pickles", 0);
    let (pin, keeper) = (pinned(1, &bytes), OnePin::new(1, &lay_out(1, &tensors(200), b"", 0)));
    let Talk { offered, answered, .. } = talk(&pin, &mut new_holder(), &keeper, usize::MAX);
    let (mut random, mut refused) = (fastrand::Rng::with_seed(15), 0);
    let mut holder = new_holder();
    for round in 0..600 {
        let (own, mut frames) = (contents(&keeper.pin.slot.slot), mutated(&offered, &mut random));
        // A faulty sender's digests would fit its lists.
        if round % 2 == 0
            && let Ok(mut offer) = frames::decode::<frames::Offer>(&frames[0])
        {
            let lists = offer.groups.iter_mut().zip(frames.iter().skip(1));
            lists.for_each(|(group, list)| *group = pieces::digest(list));
            frames[0] = pieces::encode(&offer).unwrap();
        }
        let keeper = OnePin::new(1, &own);
        if round % 20 == 0 {
            holder = new_holder();
        }
        holder.take_offer(&mut End::playing(frames), &keeper).or_log("take an offer");
        if keeper.held.borrow().is_none() {
            refused += 1;
        } else if round % 2 == 1 {
            assert!(keeper.rebuild().unwrap() == bytes);
        }
        keeper.pin.release();
        let answers = mutated(&answered, &mut random);
        let confirms = answers.contains(answered.back().unwrap());
        let outcome = sender::offer(&mut End::playing(answers), &pin);
        assert!(confirms || !outcome.unwrap_or(false));
    }
    assert!(refused > 400, "{refused}");
}

/// Two keepers' copies, with the holder's port.
struct Hosts {
    sender: Copies,
    holder: Copies,
    listener: TcpListener,
    keys: [Credentials; 2],
    reports: Vec<Report>,
}

impl Hosts {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let keys = [0, 1].map(|_| Credentials::new(KeyPair::generate().unwrap(), b""));
        let (sender, holder) = (Copies::new(|| {}), Copies::new(|| {}));
        Self { sender, holder, listener, keys, reports: Vec::new() }
    }

    fn send(&mut self, count: u64) -> Vec<u8> {
        let bytes = lay_out(count, &[noise(count, 9999)], b"", 0);
        let (address, key) = (self.listener.local_addr().unwrap(), self.keys[1].public_key());
        self.sender.pin(commit(count), Ok(slot(&bytes).into()));
        self.sender.copy(commit(count), 1, Route { address, key, me: self.keys[0].clone() });
        bytes
    }

    #[track_caller]
    fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !done(self) {
            assert!(Instant::now() < deadline, "it never happened");
            if let Ok((socket, _)) = self.listener.accept()
                && let Ok((cipher, _)) = Stream::answer(&socket, &self.keys[1], |_| true)
            {
                self.holder.accept(0, socket, cipher);
            }
            self.reports.extend(self.sender.reports().into_iter().chain(self.holder.reports()));
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn an_early_offer_waits_and_a_broken_connection_is_made_again() {
    let mut hosts = Hosts::new();
    for count in 1..=3 {
        let bytes = hosts.send(count);
        hosts.until(|hosts| !hosts.holder.early_offers.is_empty());
        hosts.holder.holders.get_mut(&0).unwrap().hang_up();
        hosts.holder.release(&[commit(count - 1), commit(count)]);
        hosts.holder.pin(commit(count), Ok(slot(&lay_out(count, &[], b"", 0)).into()));
        hosts.until(|hosts| hosts.reports.len() == 2);
        let expected = [Report::Holding(commit(count), 0), Report::Copied(commit(count))];
        assert_eq!(std::mem::take(&mut hosts.reports), expected);
        assert!(contents(&hosts.holder.rebuilder(commit(count), 0)().unwrap()) == bytes);
    }
    assert!((30_000..50_000).contains(&hosts.sender.bytes_sent()));
    assert!(hosts.holder.rebuilder(commit(1), 0)().is_err());
    assert!(hosts.holder.rebuilder(commit(3), 7)().is_err());
}

#[test]
fn a_lasting_obstacle_is_warned_of_once_and_a_released_commit_is_given_up() {
    let mut hosts = Hosts::new();
    hosts.sender.timeout = Duration::ZERO;
    let right = hosts.keys[1].clone();
    hosts.send(1);
    hosts.keys[1] = hosts.keys[0].clone();
    hosts.until(|hosts| !hosts.reports.is_empty());
    let later = Instant::now() + Duration::from_millis(100);
    hosts.until(|_| Instant::now() > later);

    hosts.sender.release(&[]);
    hosts.keys[1] = right;
    hosts.holder.pin(commit(2), Ok(slot(&lay_out(2, &[], b"", 0)).into()));
    hosts.send(2);
    hosts.until(|hosts| hosts.reports.contains(&Report::Copied(commit(2))));
    let [Report::Warning(text), Report::Holding(..), _] = &hosts.reports[..] else {
        panic!("{:?}", hosts.reports)
    };
    assert!(text.contains("rank 1 at 127.0.0.1") && text.contains("another process listens"));
}
