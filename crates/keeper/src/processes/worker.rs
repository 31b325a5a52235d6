//! Talks to one worker, and notices when it stops or dies.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream as StdStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::UnixStream;
use mio::{Interest, Registry, Token};
use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::detect::journal::Journal;
use rankwatch_core::node::Event;
use rankwatch_core::protocol::wire::{self, Decoder};
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::text::secrets;
use rankwatch_ring::{Change, Reader, Ring};

use crate::processes::oom::OomWatch;
use crate::sys::memory::{self, Memory};
use crate::sys::or_log::OrLog;
use crate::sys::outbox::{self, Outbox};
use crate::sys::pidfd::PidFd;
use crate::sys::{children, procfs, signals};

/// The heartbeat is this late before `/proc` is asked why.
const LATE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    /// The fork server has yet to fork it.
    Unborn,
    Alive,
    /// Its life lock is free.
    Dying,
    Reaped,
}

pub struct Worker {
    pub pid: Pid,
    pub life: Life,
    pub ring: Arc<Ring>,
    /// Where Python's `faulthandler` writes the worker's stacks.
    pub dump: File,
    /// A thread waits for its life lock.
    pub awaited: bool,
    socket: UnixStream,
    ring_file: File,
    /// Our end and the worker's of the socket on which its State gets the GPU slots and the pool.
    state_sockets: (StdStream, Option<StdStream>),
    decoder: Decoder,
    outbox: Outbox,
    reader: Reader,
    /// What is to reach it once it is born.
    owed: (Vec<ToWorker>, Vec<i32>),
    /// The last moment at which it was not born yet.
    unborn_at: Option<Time>,
    released_at: Option<Instant>,
    /// The last heartbeat, and when it was first seen.
    beat: (u64, Time),
    /// Messages that are read and not yet handed out.
    unread: Vec<FromWorker>,
    /// Something else has written to its socket.
    garbled: bool,
    warned_of_garbage: bool,
    pidfd: Option<PidFd>,
    /// What `/proc` showed as its life lock came free.
    seen_exit: Option<Exit>,
    /// What it has said of its own end.
    announced_exit: Option<Exit>,
    oom: OomWatch,
}

impl Worker {
    pub fn new(socket: StdStream, (registry, token): (&Registry, Token)) -> io::Result<Self> {
        let (ring, ring_file) = Ring::create()?;
        socket.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE)?;
        Ok(Self {
            pid: Pid::from_raw(0),
            life: Life::Unborn,
            ring: Arc::new(ring),
            dump: memory::file("rankwatch-dump")?,
            awaited: false,
            socket,
            ring_file,
            state_sockets: StdStream::pair().map(|(ours, theirs)| (ours, Some(theirs)))?,
            decoder: Decoder::default(),
            outbox: Outbox::default(),
            reader: Reader::default(),
            owed: Default::default(),
            unborn_at: None,
            released_at: None,
            beat: (0, Time::ZERO),
            unread: Vec::new(),
            garbled: false,
            warned_of_garbage: false,
            pidfd: None,
            seen_exit: None,
            announced_exit: None,
            oom: OomWatch::default(),
        })
    }

    /// A worker that was never born leaves what it was owed.
    pub fn take_over_from(&mut self, other: &mut Self) {
        (self.owed, self.unborn_at) = (std::mem::take(&mut other.owed), other.unborn_at);
    }

    /// For one that the fork server forks, before it is released.
    pub fn give_order(&mut self, order: &serde_json::Value) {
        let text = order.to_string();
        let frame = [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        io::Write::write_all(&mut self.socket, &frame).or_log("give the worker its variables");
    }

    /// For a standby that has been released before.
    pub fn take_over(&mut self, welcome: &ToWorker) {
        self.released_at = Some(Instant::now());
        self.tell(welcome);
    }

    pub fn released_at(&self) -> Option<Instant> {
        self.released_at
    }

    /// Lets the process at the other end of the socket begin.
    pub fn release(&mut self, pid: Pid, memory: &Memory, welcome: &ToWorker) {
        (self.pid, self.life, self.released_at) = (pid, Life::Alive, Some(Instant::now()));
        self.pidfd = PidFd::open(pid);
        let files = [&self.ring_file, &self.dump, &memory.imports, &memory.compiled];
        let files = files.into_iter().chain(&memory.slots);
        let state_socket = self.state_sockets.1.take();
        let descriptors = state_socket.iter().map(AsRawFd::as_raw_fd);
        let descriptors: Vec<_> = descriptors.chain(files.map(AsRawFd::as_raw_fd)).collect();
        // This fails only if it has died already, which is noticed by itself.
        children::hand_over(&self.socket, b"!", &descriptors)
            .or_log("hand the worker its descriptors");
        let (messages, signals) = std::mem::take(&mut self.owed);
        [welcome].into_iter().chain(&messages).for_each(|message| self.tell(message));
        signals.into_iter().for_each(|signal| self.signal(signal));
    }

    /// Lets its State go on, now or when there is one.
    pub fn begin_state(&self, memory: &Memory) {
        let pool = memory.pool.iter().flat_map(|pool| [pool.table.as_fd(), pool.memory.as_fd()]);
        let descriptors = memory.gpu_slots.descriptors().chain(pool);
        let descriptors: Vec<_> = descriptors.map(|one| one.as_raw_fd()).collect();
        children::hand_over(&self.state_sockets.0, b"!", &descriptors)
            .or_log("hand the worker the pool");
    }

    pub fn is_unborn(&self) -> bool {
        self.life == Life::Unborn
    }

    pub fn was_born_by(&self, time: Time) -> bool {
        !self.is_unborn() && self.unborn_at < Some(time)
    }

    /// `None` while there is no number, and once it could be another process's.
    pub fn unreaped(&self) -> Option<Pid> {
        matches!(self.life, Life::Alive | Life::Dying).then_some(self.pid)
    }

    pub fn signal(&mut self, signal: i32) {
        match self.unreaped() {
            Some(pid) => signals::send(pid, signal),
            None if self.is_unborn() => self.owed.1.push(signal),
            None => {}
        }
    }

    pub fn tell(&mut self, message: &ToWorker) {
        if self.is_unborn() {
            self.owed.0.push(message.clone());
        } else if let (Life::Alive, Ok(frame)) = (self.life, wire::encode(message)) {
            self.outbox.push(&frame);
            self.outbox.flush(&mut self.socket);
        }
    }

    pub fn messages(&mut self) -> Vec<FromWorker> {
        self.outbox.flush(&mut self.socket);
        self.read();
        std::mem::take(&mut self.unread)
    }

    fn read(&mut self) {
        outbox::drain(&mut self.socket, |bytes| {
            self.decoder.feed(bytes);
            true
        });
        while let Some(frame) = self.decoder.take_marked().transpose() {
            match frame {
                Ok(FromWorker::Secret(secret)) => secrets::learn(&secret),
                Ok(mut message) => {
                    // The keeper that writes the report may not know this rank's secrets.
                    if let FromWorker::PhaseEntered { name: text, .. }
                    | FromWorker::BackendError { text, .. } = &mut message
                    {
                        *text = secrets::mask(text);
                    }
                    self.note_announcement(&message);
                    self.unread.push(message);
                }
                Err(_) => self.garbled = true,
            }
        }
    }

    /// Is given once.
    pub fn garbage_warning(&mut self, rank: Rank) -> Option<String> {
        (self.garbled && !std::mem::replace(&mut self.warned_of_garbage, true)).then(|| {
            format!(
                "something in rank {rank} has written to rankwatch's own socket, which is \
                 ignored: the script may be using a file descriptor that it has closed"
            )
        })
    }

    fn note_announcement(&mut self, message: &FromWorker) {
        match message {
            FromWorker::Failing => self.announced_exit = Some(Exit::Status(1)),
            FromWorker::Exiting => drop(self.announced_exit.get_or_insert(Exit::SUCCESS)),
            // A script can catch its own `SystemExit` and go on.
            FromWorker::Group(_) => self.announced_exit = None,
            _ => {}
        }
    }

    pub fn read_calls(&mut self, now: Time, journal: &mut Journal) {
        journal.gpu_wait = self.ring.gpu_wait();
        self.reader.poll(&self.ring, |change| match change {
            Change::Seen(call, status) => journal.record(now, call, status),
            Change::Overwritten(call_id) => journal.forget(call_id),
        });
    }

    /// `None` before the worker's watchdog has started, and after it has gone.
    pub fn pulse(&mut self, now: Time) -> Option<Event> {
        if self.is_unborn() {
            self.unborn_at = Some(now);
        }
        let heartbeat = self.ring.heartbeat();
        if heartbeat == 0 || self.life != Life::Alive {
            return None;
        }
        self.oom.sample(now, self.pid);
        if heartbeat != self.beat.0 {
            self.beat = (heartbeat, now);
        }
        let traced = now - self.beat.1 >= LATE && procfs::is_held(self.pid);
        if traced {
            // Time under a debugger does not count towards the limit.
            self.beat.1 = now - LATE;
        }
        Some(Event::Pulse { silent: now - self.beat.1, traced })
    }

    fn out_of_memory(&self, exit: Option<Exit>) -> bool {
        exit == Some(Exit::Signal(libc::SIGKILL)) && self.oom.has_struck()
    }

    /// The life lock is free. With no failure to show, the worker exits with 0 or runs `exec`.
    pub fn dies(&mut self) -> Option<Event> {
        (self.life == Life::Alive).then(|| self.life = Life::Dying)?;
        self.seen_exit = procfs::exit_so_far(self.pid);
        let failure = self.seen_exit.filter(|exit| *exit != Exit::SUCCESS);
        Some(Event::Dying { exit: failure, out_of_memory: self.out_of_memory(failure) })
    }

    pub fn ends(&mut self, exit: Exit) -> Event {
        self.life = Life::Reaped;
        Event::Reaped { exit, out_of_memory: self.out_of_memory(Some(exit)) }
    }

    /// How a worker has ended that is not the keeper's child, if it has.
    pub fn exit_seen_from_outside(&mut self) -> Option<Exit> {
        // An emulator may never free the life lock.
        let has_ended = || self.pidfd.as_ref().is_some_and(PidFd::has_ended);
        let may_have = self.life == Life::Dying || !self.awaited || has_ended();
        let pid = self.unreaped().filter(|_| may_have)?;
        if !procfs::has_ended(pid) {
            return None;
        }
        // Its parent may have reaped it already, and then only a newer kernel still knows.
        let exit = procfs::exit_so_far(pid).or_else(|| self.pidfd.as_ref()?.exit());
        self.read();
        Some(exit.or(self.seen_exit).or(self.announced_exit).unwrap_or(Exit::KILLED_UNSEEN))
    }
}
