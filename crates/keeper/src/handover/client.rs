//! A connection to another host's server.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::frames::{self, Span};
use crate::secure::{Credentials, PublicKey, Stream};

/// Has room for a first packet that is lost twice.
const CONNECT: Duration = Duration::from_secs(4);
/// A server that lives says something every second, even of what it has yet to make.
const SILENCE: Duration = Duration::from_secs(10);

/// After any error it is of no more use.
pub struct Client(Stream);

impl Client {
    pub fn dial(address: SocketAddr, me: &Credentials, server: &PublicKey) -> io::Result<Self> {
        let stream = Stream::connect(TcpStream::connect_timeout(&address, CONNECT)?, me, server)?;
        stream.socket().set_read_timeout(Some(SILENCE))?;
        stream.socket().set_write_timeout(Some(SILENCE))?;
        Ok(Self(stream))
    }

    /// New memory with the checked bytes. `None` says to ask again, since they are being made.
    pub fn read(&mut self, name: &str, span: Span) -> io::Result<Option<File>> {
        frames::read(&mut self.0, name, span)
    }

    /// Tells a host that has left the job that its server is needed no more.
    pub fn dismiss(&mut self) -> io::Result<()> {
        frames::dismiss(&mut self.0)
    }
}
