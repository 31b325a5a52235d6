//! The calls in each CUDA graph that is being captured.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::state::groups::Group;

/// A graph's calls in one group.
pub struct Held {
    pub group: &'static Group,
    /// Those in which every member takes part, so not sends and receives.
    pub collectives: u64,
}

/// Each capture that is under way, with the stream on which it began.
static CAPTURES: Mutex<Vec<(usize, Vec<Held>)>> = Mutex::new(Vec::new());

pub fn begin_capture(stream: usize) {
    CAPTURES.lock().push((stream, Vec::new()));
}

pub fn note_captured(group: &'static Group, collectives: u64) {
    for (_, held) in CAPTURES.lock().iter_mut() {
        match held.iter_mut().find(|known| std::ptr::eq(known.group, group)) {
            Some(known) => known.collectives += collectives,
            None => held.push(Held { group, collectives }),
        }
    }
}

pub fn end_capture(stream: usize) -> Option<Arc<[Held]>> {
    let mut captures = CAPTURES.lock();
    let index = captures.iter().rposition(|(began_on, _)| *began_on == stream)?;
    Some(captures.remove(index).1.into())
}
