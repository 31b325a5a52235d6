//! The local socket at which `rankwatch status` and `rankwatch restart` ask. Both ends check that
//! the other is the user's.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{self, Sender};

use nix::unistd::geteuid;
use rankwatch_core::protocol::restart::RestartNews;
use rankwatch_core::protocol::status::Status;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::stack::Stack;
use rankwatch_core::types::text::secrets::mask_fields;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys::or_log::OrLog;
use crate::sys::same_user::{TIMEOUT, check};

/// After the greeting, one of these says what is wanted.
const STATUS: u8 = b'?';
const RESTART: u8 = b'r';
const RESTART_ANYWAY: u8 = b'R';

/// What a keeper says first.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub job: String,
    pub rank: u32,
    pub world_size: u32,
    pub joined: bool,
    pub command: String,
}

pub enum Request {
    Greeting(Sender<Greeting>),
    Status(Sender<Status>),
    Restart { resume_anyway: bool, requester: Requester },
}

/// A `rankwatch restart` that waits for news. The keeper never waits for it.
pub struct Requester(UnixStream);

impl Requester {
    /// Says whether it listens on.
    pub fn tell(&mut self, news: &RestartNews) -> bool {
        write(&mut self.0, news).is_ok() && !news.is_final()
    }
}

fn prefix() -> String {
    format!("rankwatch-status-{}-", geteuid())
}

/// Serves on a thread of its own, and passes each request on to `ask`.
pub fn open(ask: impl Fn(Request) + Send + 'static) -> io::Result<()> {
    let number = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let address = SocketAddr::from_abstract_name(format!("{}{number:x}", prefix()))?;
    let listener = UnixListener::bind_addr(&address)?;
    let serve = move |mut socket: UnixStream| -> io::Result<()> {
        answer(&mut socket, |reply| ask(Request::Greeting(reply)))?;
        let mut wanted = [0];
        socket.read_exact(&mut wanted)?;
        match wanted[0] {
            STATUS => answer(&mut socket, |reply| ask(Request::Status(reply))),
            wanted @ (RESTART | RESTART_ANYWAY) => {
                socket.set_nonblocking(true)?;
                let (resume_anyway, requester) = (wanted == RESTART_ANYWAY, Requester(socket));
                ask(Request::Restart { resume_anyway, requester });
                Ok(())
            }
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    };
    let work = move || {
        for socket in listener.incoming() {
            match socket {
                Ok(socket) => check(socket).and_then(&serve).or_log("answer a status request"),
                Err(_) => std::thread::sleep(TIMEOUT),
            }
        }
    };
    std::thread::Builder::new().name("status".into()).spawn(work).map(drop)
}

fn answer<T: Serialize + DeserializeOwned>(
    socket: &mut UnixStream,
    ask: impl FnOnce(Sender<T>),
) -> io::Result<()> {
    let (reply, replies) = mpsc::channel();
    ask(reply);
    write(socket, &replies.recv_timeout(TIMEOUT).map_err(io::Error::other)?)
}

fn write<T: Serialize + DeserializeOwned>(socket: &mut UnixStream, value: &T) -> io::Result<()> {
    let mut line = serde_json::to_vec(&mask_fields(value)?)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// One of this user's keepers on this host.
pub struct StatusSocket {
    name: String,
    pub greeting: Greeting,
}

impl StatusSocket {
    /// The keepers that answer, and how many do not.
    pub fn all() -> io::Result<(Vec<Self>, usize)> {
        let (table, prefix) = (std::fs::read("/proc/net/unix")?, prefix());
        let table = String::from_utf8_lossy(&table);
        let names = table.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
        let names: std::collections::BTreeSet<_> =
            names.filter(|name| name.starts_with(&prefix)).collect();
        let greet = |name: &str| {
            let greeting = read(&mut connect(name)?)?;
            Ok::<_, io::Error>(Self { name: name.to_owned(), greeting })
        };
        // A stopped keeper takes the whole timeout, so they are asked side by side.
        let keepers: Vec<_> = std::thread::scope(|scope| {
            let asked: Vec<_> = names.iter().map(|name| scope.spawn(|| greet(name))).collect();
            asked.into_iter().filter_map(|thread| thread.join().ok()?.ok()).collect()
        });
        let silent = names.len() - keepers.len();
        Ok((keepers, silent))
    }

    pub fn status(&self) -> io::Result<Status> {
        read(&mut self.ask(STATUS)?)
    }

    /// The news ends early if the keeper goes.
    pub fn restart(&self, resume_anyway: bool) -> io::Result<impl Iterator<Item = RestartNews>> {
        let mut socket = self.ask(if resume_anyway { RESTART_ANYWAY } else { RESTART })?;
        socket.get_ref().set_read_timeout(None)?;
        Ok(std::iter::from_fn(move || read(&mut socket).ok()))
    }

    fn ask(&self, wanted: u8) -> io::Result<BufReader<UnixStream>> {
        let mut socket = connect(&self.name)?;
        read::<Greeting>(&mut socket)?;
        socket.get_mut().write_all(&[wanted])?;
        Ok(socket)
    }
}

/// Where the workers are of this job's keepers on this host that have not joined.
pub fn latecomers(job: &str) -> Vec<(Rank, Stack)> {
    let keepers = StatusSocket::all().map(|(keepers, _)| keepers).unwrap_or_default();
    let late =
        keepers.iter().filter(|keeper| keeper.greeting.job == job && !keeper.greeting.joined);
    let stacks = late.filter_map(|keeper| {
        let (rank, mut cohorts) = (keeper.greeting.rank, keeper.status().ok()?.cohorts.into_iter());
        Some((rank, cohorts.find(|cohort| cohort.ranks.contains(rank))?.stack))
    });
    stacks.collect()
}

fn connect(name: &str) -> io::Result<BufReader<UnixStream>> {
    check(UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?).map(BufReader::new)
}

fn read<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>) -> io::Result<T> {
    let mut line = String::new();
    socket.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
