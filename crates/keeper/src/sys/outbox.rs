//! Reads and writes on sockets that must never block the keeper.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};

/// A peer that leaves this much unread is not coming back for it.
const MOST: usize = 128 << 20;
/// The room that is kept after a burst.
const USUAL: usize = 64 << 10;

#[derive(Default)]
pub struct Outbox(VecDeque<u8>);

impl Outbox {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_overfull(&self) -> bool {
        self.0.len() > MOST
    }

    /// Writes what fits. A broken socket is left for its reader to find, after the last bytes
    /// that the peer sent.
    pub fn flush(&mut self, socket: &mut impl Write) {
        while !self.0.is_empty() {
            match socket.write(self.0.as_slices().0) {
                Ok(written) if written > 0 => drop(self.0.drain(..written)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return,
            }
        }
        self.0.shrink_to(USUAL);
    }
}

/// Hands over all that can be read now. False if the socket has ended, or `take` refuses.
pub fn drain(socket: &mut impl Read, mut take: impl FnMut(&[u8]) -> bool) -> bool {
    let mut buffer = [0; 16 << 10];
    loop {
        match socket.read(&mut buffer) {
            Ok(read) if read > 0 && take(&buffer[..read]) => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
            Ok(_) => return false,
        }
    }
}
