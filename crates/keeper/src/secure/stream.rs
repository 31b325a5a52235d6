//! A blocking stream of frames. A frame is a record with its length, and then records of its bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use rankwatch_core::detect::links::Obstacle;
use snow::TransportState;

use super::handshake::{self, Calling, LARGEST_RECORD, Purpose, Refusal, TAG, with_length};
use super::keys::{Credentials, PublicKey};
use crate::sys::or_log::OrLog;

/// For the whole handshake, however slowly its bytes come.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// A host that acknowledges nothing for so many seconds has gone.
const SILENCE: u32 = 10;
const LARGEST_PAYLOAD: usize = LARGEST_RECORD - TAG;

/// After any error it is of no more use.
pub struct Stream {
    socket: TcpStream,
    cipher: TransportState,
    /// Room for one record with its length, and for the short one that begins a frame.
    records: Vec<u8>,
    bytes_sent: u64,
}

fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}

fn not_rankwatch() -> io::Error {
    invalid("the other end sent something that rankwatch would not")
}

/// A socket during its handshake.
struct Until<'a>(&'a TcpStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let late = || io::Error::new(ErrorKind::TimedOut, "the other end does not answer");
        let left = self.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.0.set_read_timeout(Some(left.ok_or_else(late)?))?;
        let read = self.0.read(buffer);
        read.map_err(|error| if error.kind() == ErrorKind::WouldBlock { late() } else { error })
    }
}

fn read_record<'a>(from: &mut impl Read, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; 2];
    from.read_exact(&mut length)?;
    let record = room.get_mut(..u16::from_le_bytes(length).into()).ok_or_else(not_rankwatch)?;
    from.read_exact(record)?;
    Ok(record)
}

fn await_proof(
    socket: &TcpStream,
    cipher: &mut TransportState,
    deadline: Instant,
) -> io::Result<()> {
    let mut room = [0; TAG];
    let proof = read_record(&mut Until(socket, deadline), &mut room)?;
    cipher.read_message(proof, &mut []).map_err(|_| not_rankwatch())?;
    socket.set_read_timeout(None)
}

impl Stream {
    /// Calls the owner of the key `listener`. [`Refusal::of`] tells why it would not talk.
    pub fn connect(socket: TcpStream, me: &Credentials, listener: &PublicKey) -> io::Result<Self> {
        let deadline = Instant::now() + HANDSHAKE;
        let (calling, call) = Calling::start(me, listener, Purpose::Stream)
            .ok_or_else(|| invalid("that is no public key"))?;
        let preamble = handshake::preamble(listener, Purpose::Stream);
        (&socket).write_all(&[with_length(&preamble), with_length(&call)].concat())?;
        let mut room = [0; handshake::ANSWER];
        let answer = read_record(&mut Until(&socket, deadline), &mut room)?;
        let cipher = calling.finish(answer).ok_or_else(not_rankwatch)??;
        let mut stream = Self::new(socket, cipher)?;
        stream.send_proof()?;
        await_proof(&stream.socket, &mut stream.cipher, deadline)?;
        Ok(stream)
    }

    /// Answers a caller whose key `admits` accepts, and returns that key once it is proven.
    pub fn accept(
        socket: TcpStream,
        me: &Credentials,
        admits: impl FnOnce(&PublicKey) -> bool,
    ) -> io::Result<(Self, PublicKey)> {
        let (cipher, caller) = Self::answer(&socket, me, admits)?;
        Ok((Self::adopt(socket, cipher)?, caller))
    }

    /// The listener's part, up to the caller's proof.
    pub(crate) fn answer(
        socket: &TcpStream,
        me: &Credentials,
        admits: impl FnOnce(&PublicKey) -> bool,
    ) -> io::Result<(TransportState, PublicKey)> {
        let deadline = Instant::now() + HANDSHAKE;
        let write = |record: &[u8]| Write::write_all(&mut &*socket, &with_length(record));
        let refuse = |refusal: Refusal| {
            write(&[refusal.byte()]).or_log("refuse a caller");
            io::Error::from(refusal)
        };
        let (mut from, mut room) = (Until(socket, deadline), [0; handshake::CALL]);
        let preamble = read_record(&mut from, &mut room)?;
        let purpose = handshake::read_preamble(preamble, &me.public_key());
        let purpose = purpose.ok_or_else(not_rankwatch)?;
        // It is read before any refusal, since closing with unread input resets the connection.
        let call = read_record(&mut from, &mut room);
        if purpose.map_err(refuse)? != Purpose::Stream {
            return Err(refuse(Refusal::Absent));
        }
        let call = call?;
        let caller = handshake::caller(call).filter(admits);
        let caller = caller.ok_or_else(|| refuse(Refusal::Unlisted))?;
        let (mut cipher, answer) = handshake::answer(me, Purpose::Stream, call)
            .ok_or_else(|| refuse(Refusal::Obstacle(Obstacle::Token)))?;
        write(&answer)?;
        await_proof(socket, &mut cipher, deadline)?;
        Ok((cipher, caller))
    }

    /// Takes over a call that has been answered, and lets the caller begin.
    pub(crate) fn adopt(socket: TcpStream, cipher: TransportState) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        let mut stream = Self::new(socket, cipher)?;
        stream.send_proof()?;
        Ok(stream)
    }

    fn new(socket: TcpStream, cipher: TransportState) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        // Sandboxes lack some of these, and a dead host is then noticed later.
        setsockopt(&socket, sockopt::KeepAlive, &true)
            .and_then(|()| setsockopt(&socket, sockopt::TcpKeepIdle, &(SILENCE / 2)))
            .and_then(|()| setsockopt(&socket, sockopt::TcpKeepInterval, &1))
            .and_then(|()| setsockopt(&socket, sockopt::TcpUserTimeout, &(SILENCE * 1000)))
            .or_log("have a dead host noticed");
        Ok(Self { socket, cipher, records: vec![0; LARGEST_RECORD + 64], bytes_sent: 0 })
    }

    /// An empty record, which only the end that has made this handshake can encrypt.
    fn send_proof(&mut self) -> io::Result<()> {
        let end = self.encrypt(&[], 0)?;
        self.write(end)
    }

    /// For timeouts, and for ending the stream from another thread.
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// With all that encryption adds.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        let length = u32::try_from(frame.len()).map_err(|_| invalid("a frame is over 4 GiB"))?;
        let mut end = self.encrypt(&length.to_le_bytes(), 0)?;
        for payload in frame.chunks(LARGEST_PAYLOAD) {
            let both = self.encrypt(payload, std::mem::take(&mut end))?;
            self.write(both)?;
        }
        self.write(end)
    }

    /// The next frame, which may have `most` bytes.
    pub fn receive(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let mut frame = vec![0; self.next_length(most)?];
        self.fill(&mut frame)?;
        Ok(frame)
    }

    /// Returns the length of the next frame, which must fit `room`.
    pub fn receive_into(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let length = self.next_length(room.len())?;
        self.fill(&mut room[..length])?;
        Ok(length)
    }

    /// Puts a record at `start`, and returns where it ends.
    fn encrypt(&mut self, payload: &[u8], start: usize) -> io::Result<usize> {
        let (header, room) = self.records[start..].split_at_mut(2);
        let length = self.cipher.write_message(payload, room);
        let length = length.map_err(|error| io::Error::other(error.to_string()))?;
        header.copy_from_slice(&(length as u16).to_le_bytes());
        Ok(start + 2 + length)
    }

    fn write(&mut self, end: usize) -> io::Result<()> {
        self.socket.write_all(&self.records[..end])?;
        self.bytes_sent += end as u64;
        Ok(())
    }

    fn next_length(&mut self, most: usize) -> io::Result<usize> {
        let mut length = [0; 4];
        self.fill(&mut length)?;
        match u32::from_le_bytes(length) as usize {
            length if length <= most => Ok(length),
            length => Err(invalid(format!("a frame has {length} bytes, and {most} are allowed"))),
        }
    }

    fn fill(&mut self, frame: &mut [u8]) -> io::Result<()> {
        for payload in frame.chunks_mut(LARGEST_PAYLOAD) {
            let record = read_record(&mut self.socket, &mut self.records[..payload.len() + TAG])?;
            if self.cipher.read_message(record, payload).ok() != Some(payload.len()) {
                return Err(invalid("a record was damaged on its way"));
            }
        }
        Ok(())
    }
}
