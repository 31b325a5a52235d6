//! Messages as frames in a byte stream: a 32-bit length, then the message in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = 4;
/// Leaves room for the picture of a very large job.
const LARGEST: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("a frame of {0} bytes is too large")]
    TooLarge(usize),
    #[error("a frame is malformed: {0}")]
    Malformed(#[from] postcard::Error),
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, WireError> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER])?;
    let length = frame.len() - HEADER;
    if length > LARGEST {
        return Err(WireError::TooLarge(length));
    }
    frame[..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(frame)
}

/// Collects bytes until they make a message. After an error the stream is of no further use.
#[derive(Default)]
pub struct Decoder(Vec<u8>);

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        let Some((header, rest)) = self.0.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*header) as usize;
        if length > LARGEST {
            return Err(WireError::TooLarge(length));
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        let message = postcard::from_bytes(body)?;
        self.0.drain(..HEADER + length);
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mesh_message::Message;

    #[test]
    fn a_message_may_arrive_a_byte_at_a_time() {
        let mut decoder = Decoder::default();
        let mut found = Vec::new();
        for byte in [encode(&"one").unwrap(), encode(&"two").unwrap()].concat() {
            decoder.feed(&[byte]);
            found.extend(decoder.take::<String>().unwrap());
        }
        assert_eq!(found, ["one", "two"]);
    }

    #[test]
    fn random_frames_are_refused_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let refused = (0..20_000).filter(|_| {
            let body: Vec<u8> = (0..random.usize(..80)).map(|_| random.u8(..12)).collect();
            let mut decoder = Decoder::default();
            decoder.feed(&(body.len() as u32).to_le_bytes());
            decoder.feed(&body);
            decoder.take::<Message>().is_err()
        });
        assert!(refused.count() > 5_000);
    }
}
