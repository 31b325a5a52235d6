//! Starts the worker, talks to it, and notices when it stops or dies.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use mio::net::UnixStream;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rankwatch_core::Time;
use rankwatch_core::cause::Exit;
use rankwatch_core::journal::Journal;
use rankwatch_core::node::Event;
use rankwatch_core::wire::{self, Decoder};
use rankwatch_core::worker_message::{DESCRIPTORS, FromWorker, ToWorker};
use rankwatch_ring::{Change, Reader, Ring};

use crate::oom::OomWatch;
use crate::outbox::{self, Outbox};
use crate::procfs;

/// The heartbeat is this late before `/proc` is asked why.
const LATE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Alive,
    /// Its life lock is free.
    Dying,
    Reaped,
}

pub struct Worker {
    pub pid: Pid,
    pub life: Life,
    pub socket: UnixStream,
    pub ring: &'static Ring,
    /// Where Python's `faulthandler` writes the worker's stacks.
    pub dump: File,
    decoder: Decoder,
    outbox: Outbox,
    reader: Reader,
    /// The last heartbeat, and when it was first seen.
    beat: (u64, Time),
    oom: OomWatch,
}

impl Worker {
    pub fn start(mut command: Command, mask: SigSet) -> io::Result<Self> {
        let (ring, ring_file) = Ring::create()?;
        let dump = File::from(memfd_create(c"rankwatch-dump", MFdFlags::MFD_CLOEXEC)?);
        let (socket, theirs) = std::os::unix::net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let passed = [theirs.as_raw_fd(), ring_file.as_raw_fd(), dump.as_raw_fd()];
        command.env(DESCRIPTORS, passed.map(|it| it.to_string()).join(","));
        let prepare = move || {
            for descriptor in passed {
                // SAFETY: the three stay open until `spawn` has returned.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `prepare` makes only system calls that are safe after a fork.
        let child = unsafe { command.pre_exec(prepare) }.spawn().map_err(|error| {
            let program = command.get_program().display();
            io::Error::new(error.kind(), format!("cannot start {program}: {error}"))
        })?;
        Ok(Self {
            pid: Pid::from_raw(child.id() as i32),
            life: Life::Alive,
            socket: UnixStream::from_std(socket),
            ring: Box::leak(Box::new(ring)),
            dump,
            decoder: Decoder::default(),
            outbox: Outbox::default(),
            reader: Reader::default(),
            beat: (0, Time::ZERO),
            oom: OomWatch::default(),
        })
    }

    /// `None` once the number could be another process's.
    pub fn unreaped(&self) -> Option<Pid> {
        (self.life != Life::Reaped).then_some(self.pid)
    }

    pub fn tell(&mut self, message: &ToWorker) {
        if let (Life::Alive, Ok(frame)) = (self.life, wire::encode(message)) {
            self.outbox.push(&frame);
            self.outbox.flush(&mut self.socket);
        }
    }

    pub fn messages(&mut self) -> Vec<FromWorker> {
        self.outbox.flush(&mut self.socket);
        outbox::drain(&mut self.socket, |bytes| {
            self.decoder.feed(bytes);
            true
        });
        std::iter::from_fn(|| self.decoder.take().ok().flatten()).collect()
    }

    pub fn read_calls(&mut self, now: Time, journal: &mut Journal) {
        journal.gpu_wait = self.ring.gpu_wait();
        self.reader.poll(self.ring, |change| match change {
            Change::Seen(call, status) => journal.record(now, call, status),
            Change::Overwritten(ticket) => journal.forget(ticket),
        });
    }

    /// `None` before the worker's watchdog has started, and after it has gone.
    pub fn pulse(&mut self, now: Time) -> Option<Event> {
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
        let exit = procfs::early_failure(self.pid);
        Some(Event::Dying { exit, out_of_memory: self.out_of_memory(exit) })
    }

    /// Reaps every child that has ended, adopted orphans too.
    pub fn reap(&mut self) -> Option<Event> {
        let mut event = None;
        loop {
            let mut status = 0;
            // SAFETY: `status` is a valid place to write to.
            let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
            if pid <= 0 {
                return event;
            }
            if Some(Pid::from_raw(pid)) == self.unreaped() {
                self.life = Life::Reaped;
                let exit = procfs::decode_exit(status);
                event = Some(Event::Reaped { exit, out_of_memory: self.out_of_memory(Some(exit)) });
            }
        }
    }
}
