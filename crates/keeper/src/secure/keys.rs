//! What one end of a connection proves.

use std::str::FromStr;
use std::{fmt, io};

use blake2::{Blake2s256, Digest};
use serde::{Deserialize, Serialize};
use snow::params::DHChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};

pub const KEY: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub(crate) [u8; KEY]);

#[derive(Clone)]
pub struct KeyPair {
    pub public: PublicKey,
    pub(super) private: [u8; KEY],
}

#[derive(Clone)]
pub struct Credentials {
    pub(super) keys: KeyPair,
    pub(super) hashed_token: [u8; KEY],
}

fn to_hex(key: &[u8; KEY]) -> String {
    key.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(text: &str) -> io::Result<[u8; KEY]> {
    let digits: Option<Vec<_>> = text.chars().map(|digit| digit.to_digit(16)).collect();
    let digits = digits.filter(|digits| digits.len() == 2 * KEY).ok_or_else(|| {
        io::Error::new(io::ErrorKind::InvalidInput, "a key is 64 hexadecimal digits")
    })?;
    Ok(std::array::from_fn(|index| (digits[2 * index] << 4 | digits[2 * index + 1]) as u8))
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&to_hex(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        from_hex(text).map(Self)
    }
}

impl KeyPair {
    pub fn generate() -> io::Result<Self> {
        let mut private = [0; KEY];
        getrandom::fill(&mut private).map_err(|error| io::Error::other(error.to_string()))?;
        Self::from_private(private)
    }

    /// The private key. It must stay out of stores, logs and command lines.
    pub fn to_text(&self) -> String {
        to_hex(&self.private)
    }

    pub fn from_text(text: &str) -> io::Result<Self> {
        Self::from_private(from_hex(text)?)
    }

    fn from_private(private: [u8; KEY]) -> io::Result<Self> {
        let curve = DefaultResolver.resolve_dh(&DHChoice::Curve25519);
        let mut curve = curve.ok_or(io::ErrorKind::Unsupported)?;
        curve.set(&private);
        let public = PublicKey(curve.pubkey().try_into().map_err(io::Error::other)?);
        Ok(Self { public, private })
    }
}

impl Credentials {
    /// `token` is empty where `RANKWATCH_TOKEN` is not set.
    pub fn new(keys: KeyPair, token: &[u8]) -> Self {
        let hash = Blake2s256::new().chain_update("rankwatch token").chain_update(token);
        Self { keys, hashed_token: hash.finalize().into() }
    }

    pub fn public_key(&self) -> PublicKey {
        self.keys.public
    }
}
