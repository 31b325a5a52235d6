//! Messages as frames in a byte stream: a 32-bit length, then the message in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Sixteen characters that are equal only for builds that encode every message alike.
pub const DIALECT: &str = env!("RANKWATCH_DIALECT");

const HEADER: usize = 4;
/// The room that a decoder keeps after a large frame.
const USUAL: usize = 64 << 10;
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
pub struct Decoder {
    bytes: Vec<u8>,
    taken: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.extend_from_slice(bytes);
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        let Some((header, rest)) = self.bytes[self.taken..].split_first_chunk::<HEADER>() else {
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
        self.taken += HEADER + length;
        if self.taken == self.bytes.len() {
            self.taken = 0;
            self.bytes.clear();
            self.bytes.shrink_to(USUAL);
        }
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
