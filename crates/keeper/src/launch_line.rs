//! `rankwatch exec -- COMMAND` with a state folder, which outlasts the command until its sidecars
//! have saved.
//!
//! They are not its children, so each connects to a socket that a variable names. It sends a byte
//! whenever its job's stage changes, and its connection closes as it exits.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Pid, geteuid, getpgid, getpgrp};
use rankwatch_core::Time;
use rankwatch_core::node::Stage;
use rankwatch_core::types::cause::Exit;

use crate::processes::forwarding::{Recipient, Signals};
use crate::processes::sentinel::Sentinel;
use crate::sys::clock::Clock;
use crate::sys::or_log::OrLog;
use crate::sys::{children, outbox, signals};

const SOCKET: &str = "_RANKWATCH_LAUNCH_LINE";
const RUNNING: u8 = b'r';
const ENDING: u8 = b'e';
const UNSAVED: u8 = b'u';

/// A job that has not begun to end so long after its command was left running on purpose.
const SETTLE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(200);
const LAST_TICK: Duration = Duration::from_millis(10);

/// A sidecar's end of the socket.
pub struct Link {
    socket: UnixStream,
    told: u8,
}

impl Link {
    /// `None` if no launch line on this host waits.
    pub fn connect() -> Option<Self> {
        let address = SocketAddr::from_abstract_name(std::env::var(SOCKET).ok()?).ok()?;
        let socket = UnixStream::connect_addr(&address).ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self { socket, told: RUNNING })
    }

    pub fn tell_stage(&mut self, stage: Stage) {
        self.tell(if stage == Stage::Running { RUNNING } else { ENDING });
    }

    pub fn tell_unsaved(&mut self) {
        self.tell(UNSAVED);
    }

    fn tell(&mut self, news: u8) {
        if news != self.told && self.socket.write_all(&[news]).is_ok() {
            self.told = news;
        }
    }
}

/// The sidecars that have connected.
struct Sidecars {
    listener: UnixListener,
    /// With what each has said last.
    living: Vec<(UnixStream, u8)>,
    /// The one that ended last did so with an unsaved commit. A later attempt makes up for that.
    unsaved: bool,
}

impl Sidecars {
    fn listen(name: &str) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, living: Vec::new(), unsaved: false })
    }

    fn hear(&mut self) {
        while let Ok((socket, _)) = self.listener.accept() {
            let peer = getsockopt(&socket, PeerCredentials);
            if peer.is_ok_and(|peer| peer.uid() == geteuid().as_raw())
                && socket.set_nonblocking(true).is_ok()
            {
                self.living.push((socket, RUNNING));
            }
        }
        self.living.retain_mut(|(socket, news)| {
            let lives = outbox::drain(socket, |bytes| {
                *news = bytes.last().copied().unwrap_or(*news);
                true
            });
            if !lives {
                self.unsaved = *news == UNSAVED;
            }
            lives
        });
    }

    fn are_awaited(&self, since_the_command: Duration) -> bool {
        self.living.iter().any(|(_, news)| *news != RUNNING || since_the_command < SETTLE)
    }
}

struct Child(Pid);

impl Recipient for Child {
    fn was_born_by(&self, _: Time) -> bool {
        true
    }

    fn has_left_the_group(&self) -> bool {
        getpgid(Some(self.0)).is_ok_and(|group| group != getpgrp())
    }

    fn signal(&mut self, signal: i32) {
        signals::send(self.0, signal);
    }
}

pub fn run(mut command: Command) -> io::Result<Exit> {
    let mut signals = Signals::block()?;
    let mut sentinel = Sentinel::start()?;
    let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let name = format!("rankwatch-launch-{number:x}");
    let mut sidecars = Sidecars::listen(&name)?;
    let (mut poll, mut ready) = (Poll::new()?, Events::with_capacity(1));
    let descriptor = signals.descriptor.as_raw_fd();
    poll.registry().register(&mut SourceFd(&descriptor), Token(0), Interest::READABLE)?;

    command.env(SOCKET, name);
    let mut child = Child(children::spawn(command, signals.inherited, None)?);
    sentinel.guard(Some(child.0));
    let mut clock = Clock::start();
    let exit = loop {
        let now = clock.read();
        signals.receive(now);
        if let Some((_, exit)) = children::reap().into_iter().find(|(pid, _)| *pid == child.0) {
            break exit;
        }
        signals.forward(now, &mut sentinel, &mut child);
        sidecars.hear();
        // The only error is an interruption, after a stop and a continue.
        poll.poll(&mut ready, Some(signals.timeout().unwrap_or(TICK))).or_log("wait for signals");
    };
    sentinel.guard(None);
    children::end(&[sentinel.pid]);

    let ended_at = clock.read();
    sidecars.hear();
    while sidecars.are_awaited(clock.read() - ended_at) {
        // SIGTERM is no reason to leave: a container would end with this process.
        if signals::take_pending(libc::SIGINT) {
            return Ok(Exit::Signal(libc::SIGINT));
        }
        std::thread::sleep(LAST_TICK);
        sidecars.hear();
    }
    let claims_a_save = exit == Exit::SUCCESS || exit == Exit::PREEMPTED;
    Ok(if claims_a_save && sidecars.unsaved { Exit::Status(1) } else { exit })
}
