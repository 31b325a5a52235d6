//! Lets admitted hosts read from a commit server, each connection on a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::Builder;
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;

use super::frames;
use super::items::Items;
use crate::peers::interface;
use crate::secure::{Credentials, Stream};
use crate::sys::or_log::OrLog;

/// More callers than this that have proven nothing push out the one that has waited longest.
const MOST_STRANGERS: usize = 128;
/// A reader that is silent for so long must dial again.
const IDLE: Duration = Duration::from_secs(60);
/// After an error such as a lack of descriptors.
const PAUSE: Duration = Duration::from_millis(50);

/// Listens until it is dropped.
pub struct Server {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
}

struct Shared {
    me: Credentials,
    items: Arc<Items>,
    /// In the order of their calls.
    strangers: Mutex<BTreeMap<u64, TcpStream>>,
}

impl Server {
    /// Listens on the address that a keeper would choose.
    pub fn open(
        store_host: Option<&str>,
        ports: Option<RangeInclusive<u16>>,
        me: Credentials,
        items: Arc<Items>,
    ) -> io::Result<Self> {
        let host = interface::choose(store_host, 0)?.ip();
        let mut bound = Err(io::Error::other("the port range is empty"));
        // Keepers take theirs from the other end.
        for port in ports.unwrap_or(0..=0).rev() {
            bound = bound.or_else(|_| TcpListener::bind((host, port)));
        }
        let listener = Arc::new(bound?);
        let server = Self { address: listener.local_addr()?, listener: listener.clone() };
        let shared = Arc::new(Shared { me, items, strangers: Mutex::default() });
        Builder::new()
            .name("rankwatch-handover".to_owned())
            .spawn(move || listen(&listener, &shared))?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        shutdown(self.listener.as_raw_fd(), Shutdown::Both).or_log("close the server");
    }
}

fn listen(listener: &TcpListener, shared: &Arc<Shared>) {
    for (number, call) in (0..).zip(listener.incoming()) {
        match call.and_then(|socket| take_call(number, socket, shared)) {
            Ok(()) => {}
            // It has been shut down.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
            Err(error) => {
                tracing::debug!(%error, "the server cannot take a call");
                shared.strangers.lock().remove(&number);
                std::thread::sleep(PAUSE);
            }
        }
    }
}

fn take_call(number: u64, socket: TcpStream, shared: &Arc<Shared>) -> io::Result<()> {
    let mut strangers = shared.strangers.lock();
    strangers.insert(number, socket.try_clone()?);
    if strangers.len() > MOST_STRANGERS
        && let Some((_, oldest)) = strangers.pop_first()
    {
        oldest.shutdown(std::net::Shutdown::Both).or_log("push a stranger out");
    }
    let shared = shared.clone();
    let serve = move || serve(number, socket, &shared).or_log("go on serving a reader");
    Builder::new().spawn(serve).map(drop)
}

fn serve(number: u64, socket: TcpStream, shared: &Shared) -> io::Result<()> {
    let Shared { me, items, strangers } = shared;
    let accepted = Stream::accept(socket, me, |caller| items.admits(caller));
    strangers.lock().remove(&number);
    let (mut stream, reader) = accepted?;
    stream.socket().set_read_timeout(Some(IDLE))?;
    stream.socket().set_write_timeout(Some(IDLE))?;
    loop {
        frames::answer(&mut stream, items, || items.admits(&reader))?;
    }
}
