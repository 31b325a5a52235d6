//! Connections on which both ends have proven a key pair and the job's token.
//!
//! Only public keys are ever published, so reading them, or the wire, gains nothing.

pub(crate) mod handshake;
mod keys;
mod stream;
#[cfg(test)]
mod tests;

pub use handshake::Refusal;
pub use keys::{Credentials, KeyPair, PublicKey};
pub use stream::Stream;
