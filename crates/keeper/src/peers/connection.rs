//! One TCP connection between keepers, authenticated and encrypted with Noise (`NNpsk0`).
//!
//! A record is a 16-bit length and that many bytes. The dialler sends a [`Preamble`] and the first
//! handshake record, and the listener the second or a [`Refusal`]. Then the dialler sends its
//! [`Hello`], the listener answers with its own, and messages follow. Keys are fresh for each
//! connection, so a recording gets no further than the handshake.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;

use mio::net::TcpStream;
use rankwatch_core::Time;
use rankwatch_core::detect::links::{Obstacle, Peer};
use rankwatch_core::protocol::peer_message::Message;
use rankwatch_core::protocol::wire::{self, Decoder};
use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState, TransportState};

use super::endpoint::{Endpoint, Preamble, Refusal};
use super::session::Stamp;
use crate::sys::or_log::OrLog;
use crate::sys::outbox::{self, Outbox};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const TAG: usize = 16;
const HANDSHAKE_RECORD: usize = 32 + TAG;
/// Has room for the longest path. No more than this is kept for a caller that is not yet proven.
const LARGEST_HELLO: usize = 8 << 10;
const LARGEST_RECORD: usize = u16::MAX as usize;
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
    pub token: Vec<u8>,
}

pub enum Arrival {
    Hello(Box<Hello>),
    Message(Stamp, Box<Message>),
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
    PreambleRead(Box<HandshakeState>),
    /// The dialler has sent its preamble.
    Dialled(Box<HandshakeState>),
    Greeting(TransportState),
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

fn handshake(
    preamble: &[u8],
    listener: &Endpoint,
    me: &Identity,
    dials: bool,
) -> Option<Box<HandshakeState>> {
    let secret = listener.secret(&me.token);
    let builder =
        Builder::new(PATTERN.parse().ok()?).psk(0, &secret).ok()?.prologue(preamble).ok()?;
    if dials { builder.build_initiator() } else { builder.build_responder() }.ok().map(Box::new)
}

fn push_record(outbox: &mut Outbox, record: &[u8]) {
    outbox.push(&(record.len() as u16).to_le_bytes());
    outbox.push(record);
}

fn push_handshake(outbox: &mut Outbox, handshake: &mut HandshakeState) -> Option<()> {
    let mut record = [0; HANDSHAKE_RECORD + TAG];
    let length = handshake.write_message(&[], &mut record).ok()?;
    push_record(outbox, &record[..length]);
    Some(())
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
        let preamble = Preamble::write(to);
        let mut handshake = handshake(&preamble, to, me, true)?;
        push_record(&mut connection.outbox, &preamble);
        push_handshake(&mut connection.outbox, &mut handshake)?;
        connection.stage = Stage::Dialled(handshake);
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
        let (Stage::Greeting(cipher) | Stage::Talking(cipher)) = &mut self.stage else { return };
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
                (Err(ErrorKind::ConnectionRefused), Stage::Dialled(_)) => {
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
            Stage::Accepted => length == Preamble::LENGTH,
            Stage::PreambleRead(..) => length == HANDSHAKE_RECORD,
            Stage::Dialled(..) => length == HANDSHAKE_RECORD || length == 1,
            Stage::Greeting(_) => length <= LARGEST_HELLO,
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
                let answer = Preamble::read(record, &me.hello.endpoint).ok_or(End::Broken)?;
                answer.map_err(|refusal| self.refuse(refusal))?;
                let handshake = handshake(record, &me.hello.endpoint, me, false);
                self.stage = Stage::PreambleRead(handshake.ok_or(End::Broken)?);
            }
            Stage::PreambleRead(mut handshake) => {
                if handshake.read_message(record, &mut []).is_err() {
                    return Err(self.refuse(Refusal::Obstacle(Obstacle::Token)));
                }
                push_handshake(&mut self.outbox, &mut handshake).ok_or(End::Broken)?;
                self.stage = Stage::Greeting(handshake.into_transport_mode().or(Err(End::Broken))?);
            }
            Stage::Dialled(mut handshake) => {
                if let [byte] = record {
                    return Err(End::Refused(Refusal::from_byte(*byte).ok_or(End::Broken)?));
                }
                handshake.read_message(record, &mut []).or(Err(End::Broken))?;
                self.stage = Stage::Greeting(handshake.into_transport_mode().or(Err(End::Broken))?);
                self.greet(me);
            }
            Stage::Greeting(mut cipher) => {
                self.decrypt(&mut cipher, record)?;
                arrivals
                    .push(Arrival::Hello(self.decoder.take().ok().flatten().ok_or(End::Broken)?));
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
