//! One TCP connection between keepers, which never blocks.
//!
//! After the [`handshake`] the dialler sends its [`Hello`], the listener answers with its own, and
//! messages follow. A call for copies comes to the same port, and is handed on once it is proven.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::net::Shutdown;

use mio::net::TcpStream;
use rankwatch_core::Time;
use rankwatch_core::detect::links::{Obstacle, Peer};
use rankwatch_core::protocol::peer_message::Message;
use rankwatch_core::protocol::wire::{self, Decoder};
use rankwatch_core::types::ranks::Rank;
use serde::{Deserialize, Serialize};
use snow::TransportState;

use super::endpoint::Endpoint;
use super::session::Stamp;
use crate::secure::handshake::{self, Calling, LARGEST_RECORD, Purpose, TAG};
use crate::secure::{Credentials, PublicKey, Refusal};
use crate::sys::or_log::OrLog;
use crate::sys::outbox::{self, Outbox};

/// Has room for the longest path. No more than this is kept for a caller that is not yet proven.
const LARGEST_HELLO: usize = 8 << 10;
const READ: usize = 16 << 10;
/// How many reads one connection gets before the others, and the worker, have their turn.
const READS_A_TURN: usize = 64;

/// A keeper's introduction. With the endpoint, either end can dial again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub peer: Peer,
    pub endpoint: Endpoint,
}

pub struct Identity {
    pub hello: Hello,
    pub credentials: Credentials,
    /// The neighbours' keys, as the store lists them. No other key gets as far as a handshake.
    pub listed: BTreeMap<Rank, PublicKey>,
}

pub enum Arrival {
    Hello(Box<Hello>),
    Message(Stamp, Box<Message>),
    /// A caller claims this rank, with a key that is not listed for it.
    Unlisted(Rank),
    /// This rank has called to send copies. Nothing more is read from the connection.
    Copies(Rank, Box<TransportState>),
}

#[derive(Debug, PartialEq)]
pub enum End {
    /// Closed, reset, or sent something that a keeper of this job would not.
    Broken,
    /// One end turned the other away.
    Refused(Refusal),
}

enum Stage {
    Accepted,
    /// The listener has heard a preamble.
    PreambleRead(Purpose),
    /// The dialler has sent its preamble to the keeper with this key.
    Dialled(Calling, PublicKey),
    /// A caller for copies has yet to show that it is no recording.
    Proving(TransportState, Rank),
    Greeting(TransportState, PublicKey),
    Talking(TransportState),
    Ended,
}

pub struct Connection {
    pub socket: TcpStream,
    pub opened_at: Time,
    stage: Stage,
    inbox: Vec<u8>,
    decoder: Decoder,
    /// The stamp of the message that comes next.
    stamp: Option<Stamp>,
    outbox: Outbox,
}

fn push_record(outbox: &mut Outbox, record: &[u8]) {
    outbox.push(&(record.len() as u16).to_le_bytes());
    outbox.push(record);
}

impl Connection {
    pub fn accepted(now: Time, socket: TcpStream) -> Self {
        socket.set_nodelay(true).or_log("set TCP_NODELAY");
        Self {
            socket,
            opened_at: now,
            stage: Stage::Accepted,
            inbox: Vec::new(),
            decoder: Decoder::default(),
            stamp: None,
            outbox: Outbox::default(),
        }
    }

    pub fn dial(now: Time, to: &Endpoint, me: &Identity) -> Option<Self> {
        let mut connection = Self::accepted(now, TcpStream::connect(to.address).ok()?);
        let (calling, call) = Calling::start(&me.credentials, &to.key, Purpose::Link)?;
        push_record(&mut connection.outbox, &handshake::preamble(&to.key, Purpose::Link));
        // The rank tells a listener that does not know the key where to look for it.
        let rank = me.hello.peer.rank.to_le_bytes();
        push_record(&mut connection.outbox, &[&call[..], &rank].concat());
        connection.stage = Stage::Dialled(calling, to.key);
        Some(connection)
    }

    /// Whether the other host has answered, whatever its keeper does.
    pub fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    pub fn is_congested(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn greet(&mut self, me: &Identity) {
        self.write(&wire::encode(&me.hello).unwrap_or_default());
    }

    pub fn send(&mut self, stamp: Stamp, frame: &[u8]) {
        self.write(&[&wire::encode(&stamp).unwrap_or_default(), frame].concat());
    }

    fn write(&mut self, bytes: &[u8]) {
        let (Stage::Greeting(cipher, _) | Stage::Talking(cipher)) = &mut self.stage else { return };
        for chunk in bytes.chunks(LARGEST_RECORD - TAG) {
            let mut record = vec![0; chunk.len() + TAG];
            if cipher.write_message(chunk, &mut record).is_ok() {
                push_record(&mut self.outbox, &record);
            }
        }
        self.outbox.flush(&mut self.socket);
        if self.outbox.is_overfull() {
            self.socket.shutdown(Shutdown::Both).or_log("shut a connection down");
        }
    }

    /// Reads and writes what it can, and says whether more may be waiting.
    pub fn serve(&mut self, me: &Identity, arrivals: &mut Vec<Arrival>) -> Result<bool, End> {
        // Reading comes first, because a socket gives its error only once.
        let more = self.read(me, arrivals);
        if self.is_congested() && self.is_connected() {
            self.outbox.flush(&mut self.socket);
        }
        more
    }

    fn read(&mut self, me: &Identity, arrivals: &mut Vec<Arrival>) -> Result<bool, End> {
        let mut buffer = [0; READ];
        for _ in 0..READS_A_TURN {
            match (self.socket.read(&mut buffer).map_err(|error| error.kind()), &self.stage) {
                (Ok(read @ 1..), _) => self.inbox.extend_from_slice(&buffer[..read]),
                (Err(ErrorKind::Interrupted), _) => {}
                (Err(ErrorKind::WouldBlock), _) => return Ok(false),
                (Err(ErrorKind::ConnectionRefused), Stage::Dialled(..)) => {
                    return Err(End::Refused(Refusal::Absent));
                }
                _ => return Err(End::Broken),
            }
            while let Some(record) = self.next_record()? {
                self.take_record(me, &record, arrivals)?;
            }
        }
        Ok(true)
    }

    fn next_record(&mut self) -> Result<Option<Vec<u8>>, End> {
        let Some(header) = self.inbox.first_chunk::<2>() else { return Ok(None) };
        let length = usize::from(u16::from_le_bytes(*header));
        let expected = match self.stage {
            Stage::Accepted => length == handshake::PREAMBLE,
            Stage::PreambleRead(Purpose::Link) => length == handshake::CALL + size_of::<Rank>(),
            Stage::PreambleRead(Purpose::Stream) => length == handshake::CALL,
            Stage::Dialled(..) => length == handshake::ANSWER || length == 1,
            Stage::Proving(..) => length == TAG,
            Stage::Greeting(..) => length <= LARGEST_HELLO,
            Stage::Talking(_) | Stage::Ended => true,
        };
        if !expected {
            return Err(End::Broken);
        }
        let record = self.inbox.get(2..2 + length).map(<[u8]>::to_vec);
        Ok(record.inspect(|_| drop(self.inbox.drain(..2 + length))))
    }

    fn take_record(
        &mut self,
        me: &Identity,
        record: &[u8],
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), End> {
        match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Accepted => {
                let purpose = handshake::read_preamble(record, &me.hello.endpoint.key);
                let purpose =
                    purpose.ok_or(End::Broken)?.map_err(|refusal| self.refuse(refusal))?;
                self.stage = Stage::PreambleRead(purpose);
            }
            Stage::PreambleRead(purpose) => {
                let (call, claimed) = record.split_at(handshake::CALL);
                let key = handshake::caller(call).ok_or(End::Broken)?;
                let Some((rank, _)) = me.listed.iter().find(|(_, listed)| **listed == key) else {
                    let claimed = claimed.try_into().map(Rank::from_le_bytes);
                    arrivals.extend(claimed.map(Arrival::Unlisted));
                    return Err(self.refuse(Refusal::Unlisted));
                };
                let (cipher, answer) = handshake::answer(&me.credentials, purpose, call)
                    .ok_or_else(|| self.refuse(Refusal::Obstacle(Obstacle::Token)))?;
                push_record(&mut self.outbox, &answer);
                self.stage = match purpose {
                    Purpose::Link => Stage::Greeting(cipher, key),
                    Purpose::Stream => Stage::Proving(cipher, *rank),
                };
            }
            Stage::Dialled(calling, key) => {
                let cipher = calling.finish(record).ok_or(End::Broken)?.map_err(End::Refused)?;
                self.stage = Stage::Greeting(cipher, key);
                self.greet(me);
            }
            Stage::Proving(mut cipher, rank) => {
                self.decrypt(&mut cipher, record)?;
                arrivals.push(Arrival::Copies(rank, Box::new(cipher)));
            }
            Stage::Greeting(mut cipher, key) => {
                self.decrypt(&mut cipher, record)?;
                let hello: Box<Hello> = self.decoder.take().ok().flatten().ok_or(End::Broken)?;
                if hello.endpoint.key != key || me.listed.get(&hello.peer.rank) != Some(&key) {
                    return Err(End::Broken);
                }
                arrivals.push(Arrival::Hello(hello));
                self.stage = Stage::Talking(cipher);
            }
            Stage::Talking(mut cipher) => {
                self.decrypt(&mut cipher, record)?;
                self.take_messages(arrivals).or(Err(End::Broken))?;
                self.stage = Stage::Talking(cipher);
            }
            Stage::Ended => return Err(End::Broken),
        }
        Ok(())
    }

    fn refuse(&mut self, refusal: Refusal) -> End {
        push_record(&mut self.outbox, &[refusal.byte()]);
        End::Refused(refusal)
    }

    fn decrypt(&mut self, cipher: &mut TransportState, record: &[u8]) -> Result<(), End> {
        let mut plain = vec![0; record.len()];
        let length = cipher.read_message(record, &mut plain).or(Err(End::Broken))?;
        self.decoder.feed(&plain[..length]);
        Ok(())
    }

    fn take_messages(&mut self, arrivals: &mut Vec<Arrival>) -> Result<(), wire::WireError> {
        loop {
            if self.stamp.is_none() {
                self.stamp = self.decoder.take()?;
            }
            let Some(stamp) = self.stamp else { return Ok(()) };
            let Some(message) = self.decoder.take()? else { return Ok(()) };
            arrivals.push(Arrival::Message(stamp, message));
            self.stamp = None;
        }
    }

    /// Ends the output once it is all sent, and says whether the other end is still open.
    pub fn wind_down(&mut self) -> bool {
        self.outbox.flush(&mut self.socket);
        if self.outbox.is_empty() {
            self.socket.shutdown(Shutdown::Write).or_log("close the sending half of a connection");
        }
        outbox::drain(&mut self.socket, |_| true)
    }
}
