//! Messages as frames in a byte stream: a 32-bit length, then the message in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Sixteen characters that are equal only for builds that encode every message alike.
pub const PROTOCOL_VERSION: &str = env!("RANKWATCH_PROTOCOL_VERSION");

const HEADER: usize = 4;
/// Goes before a frame on a socket that others can write to. UTF-8 has none of these bytes.
const COMMIT_ID: [u8; 4] = [0xf7, 0xc1, 0xfb, 0xf9];
/// The room that a decoder keeps after a large frame.
const USUAL: usize = 64 << 10;
/// Leaves room for the view of a very large job.
const LARGEST: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("a frame of {0} bytes is too large")]
    TooLarge(usize),
    #[error("a frame is malformed: {0}")]
    Malformed(#[from] postcard::Error),
    #[error("{0} bytes are no frame")]
    Stray(usize),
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

/// For [`Decoder::take_marked`].
pub fn encode_marked(message: &impl Serialize) -> Result<Vec<u8>, WireError> {
    Ok([&COMMIT_ID[..], &encode(message)?].concat())
}

/// Collects bytes until they make a message.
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

    /// After an error the stream is of no further use.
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

    /// An error only says that bytes were passed over: the next call goes on after them.
    pub fn take_marked<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        let (start, unread) = (self.taken, &self.bytes[self.taken..]);
        let may_be_a_commit_id =
            |offset: &usize| unread[*offset..].iter().zip(COMMIT_ID).all(|(a, b)| *a == b);
        let stray = (0..unread.len()).find(may_be_a_commit_id).unwrap_or(unread.len());
        if stray > 0 {
            self.taken += stray;
            return Err(WireError::Stray(stray));
        }
        if unread.len() < COMMIT_ID.len() {
            return Ok(None);
        }
        self.taken += COMMIT_ID.len();
        let outcome = self.take();
        if matches!(outcome, Ok(None)) {
            self.taken = start;
        }
        outcome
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

    #[test]
    fn marked_frames_are_found_after_any_garbage() {
        let frame = |text: &str| encode_marked(&text).unwrap();
        let malformed = encode_marked(&[0xff_u8; 3]).unwrap();
        let oversized = [COMMIT_ID, [0xff; 4]].concat();
        for garbage in
            [&b"a line of a log\n"[..], &[0, 1, 0, 0], &COMMIT_ID[..3], &malformed, &oversized]
        {
            let stream = [&frame("one")[..], garbage, &frame("two")].concat();
            for size in [1, 5, stream.len()] {
                let (mut decoder, mut outcomes) = (Decoder::default(), Vec::new());
                for bytes in stream.chunks(size) {
                    decoder.feed(bytes);
                    outcomes.extend(std::iter::from_fn(|| decoder.take_marked().transpose()));
                }
                assert!(outcomes.iter().any(Result::is_err));
                assert_eq!(outcomes.into_iter().flatten().collect::<Vec<String>>(), ["one", "two"]);
            }
        }
    }
}
