//! One call in the ring. Each change names the call's id, so a late one cannot hit the call
//! that has taken the slot since.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::{Duration, Instant};

use rankwatch_core::types::call::{Call, CallTimes, Progress, Status};

use crate::record::{self, WORDS};

const PROGRESS: u64 = 0b111;
const CALL_ID_SHIFT: u32 = 8;

#[derive(Clone, Copy)]
pub enum Flag {
    Blocked = 1 << 3,
    BadBuffer = 1 << 4,
    Cancelled = 1 << 5,
    OnStream = 1 << 6,
}

#[repr(C)]
pub struct CallSlot {
    /// The call id, the flags and the progress. Zero while the body is being written.
    state: AtomicU64,
    stream: AtomicU64,
    /// The GPU writes the low half of the call id here when it starts the call.
    started: AtomicU32,
    /// And here when it has finished.
    finished: AtomicU32,
    body: [AtomicU64; WORDS],
    /// See [`CallTimes`]. In nanoseconds, and zero until then.
    began_at: AtomicU64,
    awaited_at: AtomicU64,
    ended_at: AtomicU64,
}

fn has(state: u64, flag: Flag) -> bool {
    state & flag as u64 != 0
}

impl CallSlot {
    pub(crate) fn write(&self, call: &Call, progress: Progress) {
        self.state.store(0, Relaxed);
        fence(Release);
        for mark in [&self.started, &self.finished] {
            mark.store(!(call.call_id as u32), Relaxed);
        }
        for time in [&self.began_at, &self.awaited_at, &self.ended_at] {
            time.store(0, Relaxed);
        }
        for (cell, word) in self.body.iter().zip(record::pack(call)) {
            cell.store(word, Relaxed);
        }
        self.state.store(call.call_id << CALL_ID_SHIFT | progress as u64, SeqCst);
    }

    fn progress(&self, state: u64) -> Progress {
        let stated = Progress::ALL.get((state & PROGRESS) as usize).copied();
        let mark = (state >> CALL_ID_SHIFT) as u32;
        match stated.filter(|_| state != 0).unwrap_or(Progress::Void) {
            // A cancelled kernel ends too, but that is not the call finishing.
            stated if has(state, Flag::Cancelled) || !stated.is_open() => stated,
            Progress::Calling => Progress::Calling,
            _ if self.finished.load(Acquire) == mark => Progress::Done,
            _ if self.started.load(Acquire) == mark => Progress::Running,
            stated => stated,
        }
    }

    pub fn call_id(&self) -> u64 {
        self.state.load(Acquire) >> CALL_ID_SHIFT
    }

    /// Whether the call in this slot may still end well.
    pub fn is_open(&self) -> bool {
        let state = self.state.load(SeqCst);
        !has(state, Flag::Cancelled) && self.progress(state).is_open()
    }

    /// `None` if the slot holds another call.
    pub fn read(&self, call_id: u64) -> Option<(Call, Status)> {
        if self.call_id() != call_id {
            return None;
        }
        let words = std::array::from_fn(|index| self.body[index].load(Relaxed));
        let state = self.state.load(Acquire);
        let progress = self.progress(state);
        let is_timed = progress == Progress::Done && !has(state, Flag::OnStream);
        let status = Status {
            progress,
            blocked: has(state, Flag::Blocked),
            cancelled: has(state, Flag::Cancelled),
            bad_buffer: has(state, Flag::BadBuffer),
            stream: has(state, Flag::OnStream).then(|| self.stream.load(Relaxed)),
            times: is_timed.then(|| self.times()).flatten(),
        };
        fence(Acquire);
        let call = record::unpack(call_id, words).filter(|_| self.call_id() == call_id)?;
        Some((call, status))
    }

    fn times(&self) -> Option<CallTimes> {
        let [began, awaited, ended] =
            [&self.began_at, &self.awaited_at, &self.ended_at].map(|time| {
                Some(time.load(Relaxed)).filter(|time| *time > 0).map(Duration::from_nanos)
            });
        Some(CallTimes { began: began?, awaited, ended: ended? })
    }

    /// The first time counts.
    fn note_time(&self, call_id: u64, time: &AtomicU64) {
        static START: OnceLock<Instant> = OnceLock::new();
        let state = self.state.load(Relaxed);
        let is_timed = state >> CALL_ID_SHIFT == call_id && !has(state, Flag::OnStream);
        if is_timed && time.load(Relaxed) == 0 {
            time.store(START.get_or_init(Instant::now).elapsed().as_nanos() as u64 + 1, Relaxed);
        }
    }

    /// Changes the state of a call that is open and not cancelled.
    fn change(&self, call_id: u64, change: impl Fn(u64) -> u64) -> bool {
        let changed = self.state.fetch_update(SeqCst, SeqCst, |state| {
            let open = self.progress(state).is_open() && !has(state, Flag::Cancelled);
            (open && state >> CALL_ID_SHIFT == call_id).then(|| change(state))
        });
        changed.is_ok()
    }

    /// Moves the call on, unless another thread has moved it further.
    pub fn advance(&self, call_id: u64, progress: Progress) {
        match progress {
            Progress::Running => self.note_time(call_id, &self.began_at),
            Progress::Done => self.note_time(call_id, &self.ended_at),
            _ => {}
        }
        self.change(call_id, |state| state & !PROGRESS | (state & PROGRESS).max(progress as u64));
    }

    pub fn set(&self, call_id: u64, flag: Flag, on: bool) {
        if on && matches!(flag, Flag::Blocked) {
            self.note_time(call_id, &self.awaited_at);
        }
        self.change(call_id, |state| if on { state | flag as u64 } else { state & !(flag as u64) });
    }

    pub fn set_stream(&self, call_id: u64, stream: u64) {
        self.stream.store(stream, Relaxed);
        self.set(call_id, Flag::OnStream, true);
    }

    /// Freezes the call as it is now, and says whether it was open.
    pub fn cancel(&self) -> bool {
        self.change(self.call_id(), |state| {
            state & !PROGRESS | self.progress(state) as u64 | Flag::Cancelled as u64
        })
    }

    /// The addresses at which the GPU marks the start and the end.
    pub fn marks(&self) -> [usize; 2] {
        [self.started.as_ptr() as usize, self.finished.as_ptr() as usize]
    }
}
