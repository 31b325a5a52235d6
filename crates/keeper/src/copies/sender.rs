//! Sends this rank's commits to one holder.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rankwatch_core::types::commit::CommitId;
use tracing::debug;

use super::frames::{Answer, Frames, Offer, decode};
use super::pieces::{LARGEST_PIECE, encode, invalid};
use super::pin::Pin;
use crate::secure::{Credentials, PublicKey, Stream};

const CONNECT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How to reach a neighbour.
#[derive(Clone)]
pub struct Route {
    pub address: SocketAddr,
    pub key: PublicKey,
    pub me: Credentials,
}

pub struct Sender {
    route: Route,
    stream: Option<Stream>,
    bytes_sent: Arc<AtomicU64>,
    /// How long errors must go on to be worth a warning.
    timeout: Duration,
    failing_since: Option<Instant>,
}

impl Sender {
    pub fn new(route: Route, bytes_sent: Arc<AtomicU64>, timeout: Duration) -> Self {
        Self { route, stream: None, bytes_sent, timeout, failing_since: None }
    }

    /// Tries until the holder has the commit, which is returned, or until that is released.
    pub fn deliver(&mut self, pin: &Pin, warn: impl Fn(&io::Error)) -> Option<CommitId> {
        let (began, before, mut pause) =
            (Instant::now(), self.bytes_sent.load(Relaxed), FIRST_PAUSE);
        let commit_id = pin.commit_id;
        while !pin.is_released() {
            match self.attempt(pin) {
                Ok(is_held) => {
                    self.failing_since = None;
                    if is_held {
                        let bytes = self.bytes_sent.load(Relaxed) - before;
                        debug!(?commit_id, bytes, took = ?began.elapsed(), "a commit is copied");
                        return Some(commit_id);
                    }
                }
                Err(_) if pin.is_released() => break,
                Err(error) => {
                    debug!(?commit_id, %error, "a copy has failed, and is tried again");
                    if self.failing_since.get_or_insert_with(Instant::now).elapsed() >= self.timeout
                    {
                        warn(&error);
                    }
                }
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        None
    }

    fn attempt(&mut self, pin: &Pin) -> io::Result<bool> {
        let Route { address, key, me } = &self.route;
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => Stream::connect(TcpStream::connect_timeout(address, CONNECT)?, me, key)?,
        };
        let before = stream.bytes_sent();
        let outcome = offer(&mut stream, pin);
        self.bytes_sent.fetch_add(stream.bytes_sent() - before, Relaxed);
        self.stream = outcome.is_ok().then_some(stream);
        outcome
    }
}

/// Says whether the holder has the commit now. If not, it is to be offered again.
pub fn offer(holder: &mut impl Frames, pin: &Pin) -> io::Result<bool> {
    let index = pin.index()?;
    let groups = index.groups.iter().map(|(digest, _)| *digest).collect();
    holder.send(&encode(&Offer { commit_id: pin.commit_id, groups })?)?;

    let Some(wanted) = wants(holder, index.groups.len())? else { return Ok(false) };
    for number in wanted {
        holder.send(&encode(&index.pieces[index.groups[number].1.clone()])?)?;
    }

    let Some(wanted) = wants(holder, index.pieces.len())? else { return Ok(false) };
    let mut room = vec![0; LARGEST_PIECE];
    for number in wanted {
        let bytes =
            index.pieces[number].content.read(&pin.slot, index.offsets[number], &mut room)?;
        pin.check()?;
        holder.send(bytes)?;
    }

    match decode(&holder.receive(1)?)? {
        Answer::Held => Ok(true),
        Answer::NotYet | Answer::NoMemory => Ok(false),
        Answer::Wants(_) => Err(invalid("the holder has answered out of turn")),
    }
}

/// Which of `count` things the holder wants. `None` if it puts the sender off.
fn wants(holder: &mut impl Frames, count: usize) -> io::Result<Option<Vec<usize>>> {
    match decode(&holder.receive(8 + 4 * count)?)? {
        Answer::Wants(numbers)
            if numbers.is_sorted_by(|earlier, later| earlier < later)
                && numbers.last().is_none_or(|last| (*last as usize) < count) =>
        {
            Ok(Some(numbers.into_iter().map(|number| number as usize).collect()))
        }
        Answer::NotYet | Answer::NoMemory => Ok(None),
        Answer::Wants(_) | Answer::Held => Err(invalid("the holder wants what was not offered")),
    }
}
