//! How one keeper finds another, and what it says first.
//!
//! A [`Preamble`] and a [`Refusal`] are sent in the clear, and keep their form in every version, so
//! that keepers which cannot link up can still tell the user why.

use std::net::SocketAddr;

use blake2::{Blake2s256, Digest};
use rankwatch_core::detect::links::Obstacle;
use rankwatch_core::protocol::wire::PROTOCOL_VERSION;
use rankwatch_core::types::ranks::Rank;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 9] = b"rankwatch";
const FINGERPRINT: usize = 16;

pub type Secret = [u8; 32];

/// What a keeper puts in the job's store.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub rank: Rank,
    pub address: SocketAddr,
    /// Random, and new for each keeper.
    pub key: [u8; 32],
}

impl Endpoint {
    fn hash(&self, purpose: &str) -> Blake2s256 {
        Blake2s256::new().chain_update(self.key).chain_update(purpose)
    }

    /// What both ends of a connection to this keeper must know.
    pub fn secret(&self, token: &[u8]) -> Secret {
        self.hash("secret").chain_update(token).finalize().into()
    }

    /// Names this keeper among all that use its port, now or later, and gives the key away to none.
    fn fingerprint(&self) -> [u8; FINGERPRINT] {
        let hash = self.hash("door").finalize();
        std::array::from_fn(|index| hash[index])
    }
}

/// The dialler's first record: for whom the call is, and in which protocol version.
pub struct Preamble;

impl Preamble {
    pub const LENGTH: usize = MAGIC.len() + FINGERPRINT + PROTOCOL_VERSION.len();

    pub fn write(to: &Endpoint) -> Vec<u8> {
        [MAGIC, &to.fingerprint()[..], PROTOCOL_VERSION.as_bytes()].concat()
    }

    /// Whether the caller may go on to the handshake. `None` if it is no keeper.
    pub fn read(record: &[u8], own: &Endpoint) -> Option<Result<(), Refusal>> {
        let (fingerprint, protocol_version) =
            record.strip_prefix(MAGIC)?.split_first_chunk::<FINGERPRINT>()?;
        Some(if *fingerprint != own.fingerprint() {
            Err(Refusal::Absent)
        } else if protocol_version != PROTOCOL_VERSION.as_bytes() {
            Err(Refusal::Obstacle(Obstacle::Version))
        } else {
            Ok(())
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The keeper of that endpoint is not at that address any more.
    Absent,
    Obstacle(Obstacle),
}

impl Refusal {
    pub fn byte(self) -> u8 {
        match self {
            Self::Absent => b'A',
            Self::Obstacle(Obstacle::Version) => b'V',
            Self::Obstacle(Obstacle::Token) => b'T',
        }
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let obstacles = [Obstacle::Version, Obstacle::Token].map(Self::Obstacle);
        obstacles.into_iter().chain([Self::Absent]).find(|refusal| refusal.byte() == byte)
    }
}
