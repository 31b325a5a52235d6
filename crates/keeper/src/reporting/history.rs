//! Appends to the history, on a thread that nothing waits for. What cannot be written is kept, and
//! tried again with the next event.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use parking_lot::Mutex;
use rankwatch_history::FILE_NAME;

use crate::reporting::background::Background;

/// How many lines may wait, as all do in a job with no state folder until it has a fault.
const MOST_WAITING: usize = 2000;
const LOCK_TRIES: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Line {
    pub bytes: Arc<[u8]>,
    pub is_routine: bool,
}

/// Makes room by dropping every other routine line, or failing that the oldest.
pub fn enqueue(lines: &mut VecDeque<Line>, line: Line) {
    if lines.len() >= MOST_WAITING {
        let mut routine = 0;
        lines.retain(|line| {
            routine += u32::from(line.is_routine);
            !line.is_routine || routine % 2 == 1
        });
        lines.drain(..lines.len().saturating_sub(MOST_WAITING - 1));
    }
    lines.push_back(line);
}

#[derive(Clone)]
pub struct Destination {
    pub folder: PathBuf,
    /// Otherwise the lines only go to a history that is there already.
    pub may_create: bool,
}

#[derive(Default)]
pub struct History {
    waiting: Arc<Mutex<VecDeque<Line>>>,
    /// Most keepers never write.
    thread: Option<Background>,
    has_warned: Arc<AtomicBool>,
}

impl History {
    pub fn add(&self, line: Line) {
        enqueue(&mut self.waiting.lock(), line);
    }

    pub fn write_to(
        &mut self,
        destination: Destination,
        warn: impl FnOnce(String) + Send + 'static,
    ) -> io::Result<()> {
        let thread = match &self.thread {
            Some(thread) => thread,
            None => self.thread.insert(Background::start("history")?),
        };
        let (waiting, has_warned) = (self.waiting.clone(), self.has_warned.clone());
        thread.submit(move || {
            if let Err(error) = append(&destination, &waiting)
                && destination.may_create
                && !has_warned.swap(true, Relaxed)
            {
                let path = destination.folder.join(FILE_NAME);
                warn(format!(
                    "cannot write the history {}: {error}. The job goes on, and tries again.",
                    path.display()
                ));
            }
        });
        Ok(())
    }

    pub fn wait(&self, limit: Duration) {
        self.thread.iter().for_each(|thread| thread.wait(limit));
    }
}

/// The file is opened anew each time, since NFS shows other hosts what was written at the close.
fn append(destination: &Destination, waiting: &Mutex<VecDeque<Line>>) -> io::Result<()> {
    if waiting.lock().is_empty() {
        return Ok(());
    }
    let Destination { folder, may_create } = destination;
    if *may_create {
        fs::create_dir_all(folder)?;
    }
    let path = folder.join(FILE_NAME);
    let mut file = File::options().read(true).append(true).create(*may_create).open(path)?;
    let _lock = lock(&file);
    if is_torn(&file)? {
        file.write_all(b"\n")?;
    }
    loop {
        let Some(line) = waiting.lock().pop_front() else { return Ok(()) };
        if let Err(error) = file.write_all(&line.bytes) {
            waiting.lock().push_front(line);
            return Err(error);
        }
    }
}

/// Appends from two hosts can overwrite each other. A lock that is not to be had is done without.
fn lock(file: &File) -> Option<Flock<File>> {
    for _ in 0..LOCK_TRIES {
        match Flock::lock(file.try_clone().ok()?, FlockArg::LockExclusiveNonblock) {
            Err((_, Errno::EAGAIN)) => std::thread::sleep(LOCK_PAUSE),
            result => return result.ok(),
        }
    }
    None
}

fn is_torn(file: &File) -> io::Result<bool> {
    let Some(end) = file.metadata()?.len().checked_sub(1) else { return Ok(false) };
    let mut last = [0];
    file.read_exact_at(&mut last, end)?;
    Ok(last != *b"\n")
}

/// When the newest save in a state folder was made, in seconds since 1970.
pub fn time_of_latest_save(state_dir: &Path) -> Option<f64> {
    let manifest = fs::read(state_dir.join("latest/rankwatch.json")).ok()?;
    serde_json::from_slice::<serde_json::Value>(&manifest).ok()?.get("time")?.as_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_thins_out_routine_lines_and_keeps_the_others() {
        let mut lines = VecDeque::new();
        for number in 0..20_000u32 {
            let bytes = number.to_le_bytes().into();
            enqueue(&mut lines, Line { bytes, is_routine: number % 100 != 0 });
        }
        assert!((MOST_WAITING / 2..=MOST_WAITING).contains(&lines.len()));
        assert_eq!(lines.iter().filter(|line| !line.is_routine).count(), 200);
    }
}
