//! One TCP connection between keepers, authenticated and encrypted with Noise (`NNpsk0`).
//!
//! The dialler sends the first handshake record and the listener the second. Then each end sends
//! its [`Peer`], and messages follow. A record is a 16-bit length and that many bytes. Keys are
//! fresh for each connection, so a recording gets no further than the second record.

use std::net::Shutdown;

use mio::net::TcpStream;
use rankwatch_core::Time;
use rankwatch_core::links::Peer;
use rankwatch_core::mesh_message::Message;
use rankwatch_core::ranks::Rank;
use rankwatch_core::wire::{self, Decoder};
use snow::{Builder, HandshakeState, TransportState};

use crate::outbox::{self, Outbox};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const TAG: usize = 16;
const HANDSHAKE_RECORD: usize = 32 + TAG;
const LARGEST_RECORD: usize = u16::MAX as usize;

pub type Secret = [u8; 32];

pub enum Arrival {
    Peer(Peer),
    Message(Rank, Message),
}

enum Cipher {
    Handshake(Box<HandshakeState>),
    Transport(TransportState),
    Broken,
}

pub struct Connection {
    /// Known once the other end has proven itself.
    pub peer: Option<Rank>,
    pub dialled: bool,
    pub opened_at: Time,
    socket: TcpStream,
    cipher: Cipher,
    inbox: Vec<u8>,
    decoder: Decoder,
    outbox: Outbox,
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
    pub fn new(now: Time, socket: TcpStream, secret: &Secret, dialled: bool) -> Option<Self> {
        let builder = Builder::new(PATTERN.parse().ok()?).psk(0, secret).ok()?;
        let built = if dialled { builder.build_initiator() } else { builder.build_responder() };
        let (mut handshake, mut outbox) = (built.ok()?, Outbox::default());
        if dialled {
            push_handshake(&mut outbox, &mut handshake)?;
        }
        let cipher = Cipher::Handshake(Box::new(handshake));
        let (inbox, decoder) = (Vec::new(), Decoder::default());
        Some(Self { peer: None, dialled, opened_at: now, socket, cipher, inbox, decoder, outbox })
    }

    pub fn send(&mut self, message: &impl serde::Serialize) {
        let (Cipher::Transport(cipher), Ok(frame)) = (&mut self.cipher, wire::encode(message))
        else {
            return;
        };
        for chunk in frame.chunks(LARGEST_RECORD - TAG) {
            let mut record = vec![0; chunk.len() + TAG];
            if cipher.write_message(chunk, &mut record).is_ok() {
                push_record(&mut self.outbox, &record);
            }
        }
        self.outbox.flush(&mut self.socket);
        if self.outbox.is_overfull() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }

    /// Reads and writes what it can. Returns what arrived, and whether the connection goes on.
    pub fn serve(&mut self, me: &Peer) -> (Vec<Arrival>, bool) {
        let mut arrivals = Vec::new();
        loop {
            let mut full = false;
            let open = outbox::drain(&mut self.socket, |bytes| {
                self.inbox.extend_from_slice(bytes);
                full = self.inbox.len() > LARGEST_RECORD;
                !full
            });
            let sound = self.take_records(me, &mut arrivals).is_some();
            self.outbox.flush(&mut self.socket);
            if !(full && sound) {
                return (arrivals, open && sound);
            }
        }
    }

    /// `None` if the other end has sent anything that a keeper of this job would not.
    fn take_records(&mut self, me: &Peer, arrivals: &mut Vec<Arrival>) -> Option<()> {
        while let Some(header) = self.inbox.first_chunk::<2>() {
            let length = usize::from(u16::from_le_bytes(*header));
            if matches!(self.cipher, Cipher::Handshake(_)) && length != HANDSHAKE_RECORD {
                return None;
            }
            if self.inbox.len() < 2 + length {
                break;
            }
            let record: Vec<u8> = self.inbox.drain(..2 + length).skip(2).collect();
            self.take_record(me, &record)?;
            if self.peer.is_none()
                && let Some(peer) = self.decoder.take::<Peer>().ok()?
            {
                self.peer = Some(peer.rank);
                arrivals.push(Arrival::Peer(peer));
            }
            while let Some(from) = self.peer
                && let Some(message) = self.decoder.take().ok()?
            {
                arrivals.push(Arrival::Message(from, message));
            }
        }
        Some(())
    }

    fn take_record(&mut self, me: &Peer, record: &[u8]) -> Option<()> {
        let mut plain = vec![0; record.len()];
        match std::mem::replace(&mut self.cipher, Cipher::Broken) {
            Cipher::Handshake(mut handshake) => {
                handshake.read_message(record, &mut plain).ok()?;
                if !self.dialled {
                    push_handshake(&mut self.outbox, &mut handshake)?;
                }
                self.cipher = Cipher::Transport(handshake.into_transport_mode().ok()?);
                self.send(me);
            }
            Cipher::Transport(mut cipher) => {
                let length = cipher.read_message(record, &mut plain).ok()?;
                self.decoder.feed(&plain[..length]);
                self.cipher = Cipher::Transport(cipher);
            }
            Cipher::Broken => return None,
        }
        Some(())
    }

    /// Ends the output once it is all sent, and says whether the other end is still open.
    pub fn wind_down(&mut self) -> bool {
        self.outbox.flush(&mut self.socket);
        if self.outbox.is_empty() {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
        outbox::drain(&mut self.socket, |_| true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use super::*;

    fn sockets() -> (std::net::TcpStream, std::net::TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialler = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (dialler, listener.accept().unwrap().0)
    }

    fn connection(socket: std::net::TcpStream, secret: u8, dialled: bool) -> Connection {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        Connection::new(Time::ZERO, TcpStream::from_std(socket), &[secret; 32], dialled).unwrap()
    }

    /// Serves both ends until the listener has a message or has hung up.
    fn first_message(dialler: &mut Connection, listener: &mut Connection) -> Option<Message> {
        loop {
            dialler.serve(&Peer::default());
            dialler.send(&Message::Ask { after: 7 });
            let (arrivals, open) = listener.serve(&Peer::default());
            let message = arrivals.into_iter().find_map(|arrival| match arrival {
                Arrival::Message(_, message) => Some(message),
                Arrival::Peer(_) => None,
            });
            if message.is_some() || !open {
                return message;
            }
        }
    }

    #[test]
    fn only_a_peer_with_the_secret_is_heard() {
        for (secret, heard) in [(1, true), (2, false)] {
            let (a, b) = sockets();
            let (mut a, mut b) = (connection(a, secret, true), connection(b, 1, false));
            let message = first_message(&mut a, &mut b);
            assert_eq!(matches!(message, Some(Message::Ask { after: 7 })), heard);
            assert_eq!(b.peer.is_some(), heard);
        }
    }

    #[test]
    fn a_recorded_conversation_is_refused() {
        let ((dialler, mut near), (mut far, listener)) = (sockets(), sockets());
        let (mut dialler, mut listener) =
            (connection(dialler, 1, true), connection(listener, 1, false));
        let (mut recording, mut buffer) = (Vec::new(), [0; 4096]);
        while listener.peer.is_none() {
            dialler.serve(&Peer::default());
            for socket in [&near, &far] {
                socket.set_nonblocking(true).unwrap();
            }
            let read = near.read(&mut buffer).unwrap_or(0);
            recording.extend_from_slice(&buffer[..read]);
            far.write_all(&buffer[..read]).unwrap();
            listener.serve(&Peer::default());
            let read = far.read(&mut buffer).unwrap_or(0);
            near.write_all(&buffer[..read]).unwrap();
        }

        let (mut replayer, listener) = sockets();
        let mut listener = connection(listener, 1, false);
        replayer.write_all(&recording).unwrap();
        while listener.serve(&Peer::default()).1 {}
        assert_eq!(listener.peer, None);
    }
}
