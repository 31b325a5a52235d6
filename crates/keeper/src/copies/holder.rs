//! Takes the commits of one other rank, into two buffers that are used in turn.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rankwatch_core::types::commit::CommitId;
use rankwatch_memory::room::{self, Need};

use super::frames::{Answer, Frames, LARGEST_LIST, LARGEST_OFFER, Offer, decode};
use super::held::{Held, Source};
use super::pieces::{Content, Digest, Index, LARGEST_PIECE, MOST_PIECES, Piece};
use super::pieces::{digest, encode, invalid};
use super::pin::Pin;
use crate::sys::memory;

/// Buffers grow in such steps.
const GROWTH: u64 = 2 << 20;

/// What a holder needs of its keeper.
pub trait Keeper {
    /// Waits a while for the keeper's own slot of that commit.
    fn pin(&self, commit_id: CommitId) -> Option<Arc<Pin>>;
    /// Says whether the keeper has taken the copy.
    fn hold(&self, held: Arc<Held>) -> bool;
    fn lacks_memory(&self, error: &io::Error);
}

/// The pieces of one commit that the holder's own slot lacks, each once.
struct Buffer {
    file: Arc<File>,
    /// The commit that it is used for. What has arrived outlasts a broken connection.
    pin: Option<Arc<Pin>>,
    offsets: HashMap<Content, u64>,
    used: u64,
    whole: Option<Arc<Held>>,
}

impl Buffer {
    fn new() -> io::Result<Self> {
        let file = Arc::new(memory::file("rankwatch-copy")?);
        Ok(Self { file, pin: None, offsets: HashMap::new(), used: 0, whole: None })
    }

    fn is_for(&self, pin: &Arc<Pin>) -> bool {
        self.pin.as_ref().is_some_and(|own| Arc::ptr_eq(own, pin))
    }

    fn is_free(&self) -> bool {
        self.pin.as_ref().is_none_or(|pin| pin.is_released())
    }

    fn reuse_for(&mut self, pin: &Arc<Pin>) {
        (self.pin, self.used, self.whole) = (Some(pin.clone()), 0, None);
        self.offsets.clear();
    }

    fn add(&mut self, content: Content, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(content.check(bytes)?, self.used)?;
        self.offsets.insert(content, self.used);
        self.used += bytes.len() as u64;
        Ok(())
    }
}

pub struct Holder {
    /// The first is the one that was written last.
    buffers: [Buffer; 2],
    /// Where `/proc` is.
    proc: PathBuf,
    room: Vec<u8>,
}

impl Holder {
    pub fn new(proc: PathBuf) -> io::Result<Self> {
        Ok(Self { buffers: [Buffer::new()?, Buffer::new()?], proc, room: vec![0; LARGEST_PIECE] })
    }

    /// Waits for an offer and sees it through. After an error the connection is of no more use.
    pub fn take_offer(&mut self, sender: &mut impl Frames, keeper: &impl Keeper) -> io::Result<()> {
        let offer: Offer = decode(&sender.receive(LARGEST_OFFER)?)?;
        let answer = match keeper.pin(offer.commit_id) {
            Some(pin) if self.choose_buffer(&pin) => self.take(sender, keeper, &offer, pin)?,
            _ => Answer::NotYet,
        };
        sender.send(&encode(&answer)?)
    }

    /// Puts the buffer for this commit first, if there is one.
    fn choose_buffer(&mut self, pin: &Arc<Pin>) -> bool {
        let is_begun = self.buffers.iter().position(|buffer| buffer.is_for(pin));
        let chosen = is_begun.or_else(|| self.buffers.iter().rposition(Buffer::is_free));
        let Some(chosen) = chosen else { return false };
        self.buffers.swap(0, chosen);
        if is_begun.is_none() {
            self.buffers[0].reuse_for(pin);
        }
        true
    }

    fn take(
        &mut self,
        sender: &mut impl Frames,
        keeper: &impl Keeper,
        offer: &Offer,
        pin: Arc<Pin>,
    ) -> io::Result<Answer> {
        let [buffer, earlier] = &mut self.buffers;
        let own = pin.index()?;
        let earlier_groups = earlier.whole.iter().flat_map(|held| held.index.by_group());
        let known = own.by_group().chain(earlier_groups).collect();
        let index = Index::new(ask_for_pieces(sender, &offer.groups, &known)?)?;

        let (own, mut seen) = (own.by_content(), HashSet::new());
        let lacking = (0..).zip(index.pieces.iter().map(|piece| piece.content));
        let lacking = lacking.filter(|(_, content)| {
            !own.contains_key(content) && !buffer.offsets.contains_key(content)
        });
        let lacking: Vec<(u32, _)> = lacking.filter(|(_, content)| seen.insert(*content)).collect();
        let lengths = lacking.iter().map(|(_, content)| u64::from(content.length));
        let size = buffer.used + lengths.sum::<u64>();
        if size > index.size {
            return Err(invalid("the same commit was offered with other pieces"));
        }
        let (files, capacity) = ([buffer.file.as_fd()], size.next_multiple_of(GROWTH));
        if let Err(error) = room::grow(&self.proc, &files, capacity, Need::Optional { spare: 0 }) {
            keeper.lacks_memory(&error);
            return Ok(Answer::NoMemory);
        }

        // What has not changed since the last copy, such as frozen weights, is here already.
        let mut wanted = Vec::new();
        for (number, content) in lacking {
            pin.check()?;
            match earlier.offsets.get(&content) {
                Some(offset) => {
                    buffer.add(content, content.read(&*earlier.file, *offset, &mut self.room)?)?;
                }
                None => wanted.push(number),
            }
        }
        sender.send(&encode(&Answer::Wants(wanted.clone()))?)?;
        for number in wanted {
            let length = sender.receive_into(&mut self.room)?;
            pin.check()?;
            buffer.add(index.pieces[number as usize].content, &self.room[..length])?;
        }

        let source = |piece: &Piece| match own.get(&piece.content) {
            Some(offset) => Source::OwnSlot(*offset),
            None => Source::Buffer(buffer.offsets[&piece.content]),
        };
        let sources = index.pieces.iter().map(source).collect();
        let held = Arc::new(Held { own: pin.clone(), buffer: buffer.file.clone(), index, sources });
        held.check_header()?;
        buffer.whole = Some(held.clone());
        Ok(if keeper.hold(held) { Answer::Held } else { Answer::NotYet })
    }
}

/// Turns the digests of groups into their pieces.
fn ask_for_pieces(
    sender: &mut impl Frames,
    groups: &[Digest],
    known: &HashMap<Digest, &[Piece]>,
) -> io::Result<Vec<Piece>> {
    let unknown = (0..).zip(groups).filter(|(_, group)| !known.contains_key(*group));
    sender.send(&encode(&Answer::Wants(unknown.map(|(number, _)| number).collect()))?)?;
    let is_sound = |piece: &Piece| (1..=LARGEST_PIECE).contains(&(piece.content.length as usize));
    let mut pieces = Vec::new();
    for group in groups {
        if let Some(known) = known.get(group) {
            pieces.extend_from_slice(known);
        } else {
            let frame = sender.receive(LARGEST_LIST)?;
            let list: Vec<Piece> = decode(&frame)?;
            if digest(&frame) != *group || !list.iter().all(is_sound) {
                return Err(invalid("a list of pieces is not the one that was offered"));
            }
            pieces.extend(list);
        }
        if pieces.len() > MOST_PIECES {
            return Err(invalid("a commit has too many pieces"));
        }
    }
    Ok(pieces)
}
