//! Copies of commits on other hosts.
//!
//! All reading, hashing and sending is done by threads of low priority, over connections of
//! their own. The keeper's loop only passes messages to them, so it never waits for one.

mod frames;
mod held;
mod holder;
mod pieces;
mod pin;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rankwatch_core::types::commit::CommitId;
use rankwatch_core::types::ranks::Rank;
use rankwatch_memory::image::Image;
use rankwatch_memory::room;
use snow::TransportState;
use tracing::debug;

use held::Held;
use holder::Holder;
use pin::Pin;
pub use sender::Route;
use sender::Sender;

use crate::secure::Stream;
use crate::sys::or_log::OrLog;

/// How long an offer waits for this keeper to pin its commit, before it must be made again.
const AWAIT_PIN: Duration = Duration::from_secs(1);
/// How long a copy must fail before the user hears of it.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Added to the keeper's own. With more, even small copies would starve where no core is free.
const NICENESS: i32 = 5;

/// What the keeper's loop is to know.
#[derive(Debug, PartialEq)]
pub enum Report {
    Copied(CommitId),
    Holding(CommitId, Rank),
    Warning(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    Memory,
    Route,
    Resources,
}

/// From the threads to the loop.
enum News {
    Copied(CommitId),
    Offered(Rank, CommitId, mpsc::Sender<Arc<Pin>>),
    Arrived(Rank, Arc<Held>, mpsc::Sender<()>),
    Obstructed(Obstacle, String),
}

#[derive(Clone)]
struct Post {
    news: mpsc::Sender<News>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Post {
    fn send(&self, news: News) {
        self.news.send(news).or_log("post to the keeper's loop");
        (self.wake)();
    }
}

/// The keeper as the holder of one rank's commits sees it.
struct HolderLine(Post, Rank);

impl holder::Keeper for HolderLine {
    fn pin(&self, commit_id: CommitId) -> Option<Arc<Pin>> {
        let (reply, pin) = mpsc::channel();
        self.0.send(News::Offered(self.1, commit_id, reply));
        pin.recv_timeout(AWAIT_PIN).ok()
    }

    fn hold(&self, held: Arc<Held>) -> bool {
        let (reply, taken) = mpsc::channel();
        self.0.send(News::Arrived(self.1, held, reply));
        taken.recv().is_ok()
    }

    fn lacks_memory(&self, error: &io::Error) {
        let why = format!(
            "there is no memory for a copy of rank {}'s commits, as {error}. Give the job more \
             memory, or put less in State.",
            self.1
        );
        self.0.send(News::Obstructed(Obstacle::Memory, why));
    }
}

/// The thread that holds one rank's commits.
struct HolderThread {
    calls: mpsc::Sender<(TcpStream, TransportState)>,
    /// The connection that it was given last.
    socket: Option<TcpStream>,
}

impl HolderThread {
    fn hang_up(&mut self) {
        if let Some(socket) = self.socket.take() {
            socket.shutdown(Shutdown::Both).or_log("end a connection for copies");
        }
    }
}

impl Drop for HolderThread {
    fn drop(&mut self) {
        self.hang_up();
    }
}

pub struct Copies {
    pins: BTreeMap<CommitId, Arc<Pin>>,
    held: BTreeMap<(CommitId, Rank), Arc<Held>>,
    /// Each rank's last offer, if that came before its pin.
    early_offers: BTreeMap<Rank, (CommitId, mpsc::Sender<Arc<Pin>>)>,
    senders: BTreeMap<Rank, mpsc::Sender<Arc<Pin>>>,
    holders: BTreeMap<Rank, HolderThread>,
    post: Post,
    news: mpsc::Receiver<News>,
    warned_of: Vec<Obstacle>,
    bytes_sent: Arc<AtomicU64>,
    timeout: Duration,
}

fn in_background(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let humbly = move || {
        // SAFETY: takes only a number. On Linux it changes the calling thread alone.
        unsafe { libc::nice(NICENESS) };
        work();
    };
    std::thread::Builder::new().name(name.to_owned()).spawn(humbly).map(drop)
}

impl Copies {
    /// `wake` is called from other threads whenever [`Self::reports`] is due. None starts yet.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (post, news) = mpsc::channel();
        Self {
            pins: BTreeMap::new(),
            held: BTreeMap::new(),
            early_offers: BTreeMap::new(),
            senders: BTreeMap::new(),
            holders: BTreeMap::new(),
            post: Post { news: post, wake: Arc::new(wake) },
            news,
            warned_of: Vec::new(),
            bytes_sent: Arc::default(),
            timeout: TIMEOUT,
        }
    }

    /// `slot` holds this rank's commit, and stays as it is until that is released.
    pub fn pin(&mut self, commit_id: CommitId, slot: io::Result<Image>) {
        if let Entry::Vacant(entry) = self.pins.entry(commit_id) {
            match slot {
                Ok(slot) => drop(entry.insert(Arc::new(Pin::new(commit_id, slot)))),
                Err(error) => self.lacks_resources(&error),
            }
        }
        self.answer_offers();
    }

    /// Sends a pinned commit to the neighbour `to`, until it is there or released.
    pub fn copy(&mut self, commit_id: CommitId, to: Rank, route: Route) {
        let Some(pin) = self.pins.get(&commit_id).cloned() else { return };
        if !self.senders.contains_key(&to) {
            match self.start_sender(to, route) {
                Ok(orders) => drop(self.senders.insert(to, orders)),
                Err(error) => return self.lacks_resources(&error),
            }
        }
        self.senders[&to].send(pin).or_log("order a copy");
    }

    fn start_sender(&self, to: Rank, route: Route) -> io::Result<mpsc::Sender<Arc<Pin>>> {
        let ((orders, pins), post, address) = (mpsc::channel(), self.post.clone(), route.address);
        let mut sender = Sender::new(route, self.bytes_sent.clone(), self.timeout);
        in_background("rankwatch-send", move || {
            let warn = |error: &io::Error| {
                let why = format!("commits cannot be copied to rank {to} at {address}: {error}.");
                post.send(News::Obstructed(Obstacle::Route, why));
            };
            let copied = pins.iter().filter_map(|pin: Arc<Pin>| sender.deliver(&pin, warn));
            copied.for_each(|commit_id| post.send(News::Copied(commit_id)));
        })?;
        Ok(orders)
    }

    /// Takes a connection on which the neighbour `from` has proven itself, in place of its last.
    pub fn accept(&mut self, from: Rank, socket: TcpStream, cipher: TransportState) {
        if !self.holders.contains_key(&from) {
            match self.start_holder(from) {
                Ok(holder) => drop(self.holders.insert(from, holder)),
                Err(error) => return self.lacks_resources(&error),
            }
        }
        let Some(holder) = self.holders.get_mut(&from) else { return };
        holder.hang_up();
        holder.socket = socket.try_clone().ok();
        holder.calls.send((socket, cipher)).or_log("pass a connection for copies on");
    }

    fn start_holder(&self, from: Rank) -> io::Result<HolderThread> {
        let (mut holder, (calls, connections)) = (Holder::new(room::PROC.into())?, mpsc::channel());
        let keeper = HolderLine(self.post.clone(), from);
        in_background("rankwatch-hold", move || {
            for (socket, cipher) in connections {
                let Ok(mut stream) = Stream::adopt(socket, cipher) else { continue };
                let error = loop {
                    if let Err(error) = holder.take_offer(&mut stream, &keeper) {
                        break error;
                    }
                };
                debug!(from, %error, "a connection for copies has ended");
                // The loop has it open too.
                stream.socket().shutdown(Shutdown::Both).or_log("end a connection for copies");
            }
        })?;
        Ok(HolderThread { calls, socket: None })
    }

    fn lacks_resources(&self, error: &io::Error) {
        let why = format!("commits cannot be copied to another host: {error}.");
        self.post.send(News::Obstructed(Obstacle::Resources, why));
    }

    /// Drops the pins, copies and transfers of all other commits. Their slots are free at once.
    pub fn release(&mut self, keep: &[CommitId]) {
        let others = self.pins.values().filter(|pin| !keep.contains(&pin.commit_id));
        others.for_each(|pin| pin.release());
        self.pins.retain(|_, pin| !pin.is_released());
        self.held.retain(|(commit_id, _), _| keep.contains(commit_id));
        if keep.is_empty() {
            // The job makes no copies now. The threads end, and free their buffers.
            self.holders.clear();
        }
    }

    fn answer_offers(&mut self) {
        self.early_offers.retain(|_, (commit_id, reply)| {
            let Some(pin) = self.pins.get(commit_id) else { return true };
            reply.send(pin.clone()).or_log("answer an offer");
            false
        });
    }

    /// What has happened since the last call. Nothing in it is about a released commit.
    pub fn reports(&mut self) -> Vec<Report> {
        let mut reports = Vec::new();
        while let Ok(news) = self.news.try_recv() {
            match news {
                News::Copied(commit_id) if self.pins.contains_key(&commit_id) => {
                    reports.push(Report::Copied(commit_id));
                }
                News::Offered(from, commit_id, reply) => {
                    self.early_offers.insert(from, (commit_id, reply));
                    self.answer_offers();
                }
                News::Arrived(from, held, reply) if !held.own.is_released() => {
                    let commit_id = held.own.commit_id;
                    if let Entry::Vacant(entry) = self.held.entry((commit_id, from)) {
                        entry.insert(held);
                        reports.push(Report::Holding(commit_id, from));
                    }
                    reply.send(()).or_log("confirm a copy");
                }
                News::Obstructed(obstacle, why) if !self.warned_of.contains(&obstacle) => {
                    self.warned_of.push(obstacle);
                    let cost = "While that lasts, a lost host costs all work since the last copy \
                                or save.";
                    reports.push(Report::Warning(format!("{why} {cost}")));
                }
                News::Copied(_) | News::Arrived(..) | News::Obstructed(..) => {}
            }
        }
        reports
    }

    /// Makes that rank's sealed slot, with every piece checked. It is for another thread to call.
    pub fn rebuilder(
        &self,
        commit_id: CommitId,
        rank: Rank,
    ) -> impl FnOnce() -> io::Result<File> + Send + use<> {
        let held = self.held.get(&(commit_id, rank)).cloned();
        let missing = move || io::Error::other(format!("there is no copy of rank {rank}'s commit"));
        move || held.ok_or_else(missing)?.rebuild()
    }

    /// Over the keeper's life, with all that encryption adds.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Relaxed)
    }
}
