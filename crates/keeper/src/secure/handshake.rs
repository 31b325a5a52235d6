//! The first records of a connection, with no I/O. The handshake is Noise's `KKpsk0`.
//!
//! A record is a 16-bit length and that many bytes. The caller sends a preamble, and then its
//! public key with the first half of the handshake. The listener answers with the second half, or
//! with a [`Refusal`]. Those records could be a recording, so a caller is proven only by its first
//! encrypted one.
//!
//! A preamble and a refusal are sent in the clear, and keep their form in every version, so that
//! two ends which cannot talk can still tell the user why.

use std::{fmt, io};

use blake2::{Blake2s256, Digest};
use rankwatch_core::detect::links::Obstacle;
use rankwatch_core::protocol::wire::PROTOCOL_VERSION;
use snow::{Builder, HandshakeState, TransportState};

use super::keys::{Credentials, KEY, PublicKey};

const PATTERN: &str = "Noise_KKpsk0_25519_ChaChaPoly_BLAKE2s";
const MAGIC: &[u8; 9] = b"rankwatch";
const FINGERPRINT: usize = 16;
/// What encryption adds to a record.
pub const TAG: usize = 16;
pub const LARGEST_RECORD: usize = u16::MAX as usize;
pub const PREAMBLE: usize = MAGIC.len() + FINGERPRINT + PROTOCOL_VERSION.len();
/// The lengths of the caller's second record, and of the listener's answer.
pub const CALL: usize = KEY + ANSWER;
pub const ANSWER: usize = KEY + TAG;

/// What a call is for. One port serves both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Link,
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The owner of that key is not at that address any more.
    Absent,
    /// The listener does not know the caller's key, or not yet.
    Unlisted,
    Obstacle(Obstacle),
}

impl Refusal {
    pub(crate) fn byte(self) -> u8 {
        match self {
            Self::Absent => b'A',
            Self::Unlisted => b'U',
            Self::Obstacle(Obstacle::Version) => b'V',
            Self::Obstacle(Obstacle::Token) => b'T',
        }
    }

    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        let obstacles = [Obstacle::Version, Obstacle::Token].map(Self::Obstacle);
        let mut all = obstacles.into_iter().chain([Self::Absent, Self::Unlisted]);
        all.find(|refusal| refusal.byte() == byte)
    }

    /// The refusal behind an error of a handshake, if it was one.
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Absent => "another process listens at that address",
            Self::Unlisted => "the caller's key is not one of the job's",
            Self::Obstacle(Obstacle::Version) => "the two ends run different versions of rankwatch",
            Self::Obstacle(Obstacle::Token) => "RANKWATCH_TOKEN is not the same at both ends",
        })
    }
}

impl std::error::Error for Refusal {}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(io::ErrorKind::PermissionDenied, refusal)
    }
}

/// Names a listener among all that use its port, now or later.
fn fingerprint(listener: &PublicKey, purpose: Purpose) -> [u8; FINGERPRINT] {
    let purpose = match purpose {
        Purpose::Link => "door",
        Purpose::Stream => "stream",
    };
    let hash = Blake2s256::new().chain_update(listener.0).chain_update(purpose).finalize();
    std::array::from_fn(|index| hash[index])
}

/// For whom and what the call is, and in which protocol version.
pub fn preamble(listener: &PublicKey, purpose: Purpose) -> Vec<u8> {
    [MAGIC, &fingerprint(listener, purpose)[..], PROTOCOL_VERSION.as_bytes()].concat()
}

/// `None` if the caller is not rankwatch.
pub fn read_preamble(record: &[u8], own: &PublicKey) -> Option<Result<Purpose, Refusal>> {
    let (named, version) = record.strip_prefix(MAGIC)?.split_first_chunk::<FINGERPRINT>()?;
    let mut purposes = [Purpose::Link, Purpose::Stream].into_iter();
    Some(match purposes.find(|purpose| fingerprint(own, *purpose) == *named) {
        None => Err(Refusal::Absent),
        Some(purpose) if version == PROTOCOL_VERSION.as_bytes() => Ok(purpose),
        Some(_) => Err(Refusal::Obstacle(Obstacle::Version)),
    })
}

pub fn with_length(record: &[u8]) -> Vec<u8> {
    [&(record.len() as u16).to_le_bytes(), record].concat()
}

fn builder<'a>(
    me: &'a Credentials,
    other: &'a PublicKey,
    prologue: &'a [u8],
) -> Option<Builder<'a>> {
    let builder = Builder::new(PATTERN.parse().ok()?).prologue(prologue).ok()?;
    let builder = builder.local_private_key(&me.keys.private).ok()?;
    builder.remote_public_key(&other.0).ok()?.psk(0, &me.hashed_token).ok()
}

fn write_half(state: &mut HandshakeState) -> Option<Vec<u8>> {
    let mut half = [0; ANSWER + TAG];
    let length = state.write_message(&[], &mut half).ok()?;
    Some(half[..length].to_vec())
}

/// A caller that waits for its answer.
pub struct Calling(Box<HandshakeState>);

impl Calling {
    /// Also returns the record that follows the preamble.
    pub fn start(me: &Credentials, to: &PublicKey, purpose: Purpose) -> Option<(Self, Vec<u8>)> {
        let mut state = builder(me, to, &preamble(to, purpose))?.build_initiator().ok()?;
        let call = [&me.public_key().0[..], &write_half(&mut state)?].concat();
        Some((Self(Box::new(state)), call))
    }

    /// `None` for an answer that is neither the listener's nor a refusal.
    pub fn finish(mut self, answer: &[u8]) -> Option<Result<TransportState, Refusal>> {
        if let [byte] = answer {
            return Refusal::from_byte(*byte).map(Err);
        }
        self.0.read_message(answer, &mut []).ok()?;
        self.0.into_transport_mode().ok().map(Ok)
    }
}

/// The key that a caller claims to own.
pub fn caller(call: &[u8]) -> Option<PublicKey> {
    call.first_chunk().copied().map(PublicKey)
}

/// Answers a caller whose key is admitted. `None` if it lacks the token, or the private key.
pub fn answer(
    me: &Credentials,
    purpose: Purpose,
    call: &[u8],
) -> Option<(TransportState, Vec<u8>)> {
    let (caller, prologue) = (caller(call)?, preamble(&me.public_key(), purpose));
    let mut state = builder(me, &caller, &prologue)?.build_responder().ok()?;
    state.read_message(&call[KEY..], &mut []).ok()?;
    let answer = write_half(&mut state)?;
    Some((state.into_transport_mode().ok()?, answer))
}
