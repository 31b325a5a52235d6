//! Reads what Python's `faulthandler` writes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::protocol::worker_message::DUMP_SIGNAL;
use rankwatch_core::types::stack::{Frame, Stack};

use crate::sys::signals;

const POLL: Duration = Duration::from_millis(20);
const POLLS: usize = 20;
const LONGEST: u64 = 1 << 20;

fn length(dump: &File) -> u64 {
    dump.metadata().map_or(0, |file| file.len())
}

fn read_from(dump: &File, start: u64) -> String {
    let end = length(dump);
    let start = start.max(end.saturating_sub(LONGEST));
    let mut bytes = vec![0; end.saturating_sub(start) as usize];
    let read = dump.read_at(&mut bytes, start).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..read]).into_owned()
}

pub fn request(pid: Pid, thread: u64, dump: &File) -> Option<Stack> {
    let start = length(dump);
    signals::send(pid, DUMP_SIGNAL);
    let mut seen = start;
    for _ in 0..POLLS {
        std::thread::sleep(POLL);
        let before = std::mem::replace(&mut seen, length(dump));
        if seen > start && seen == before {
            break;
        }
    }
    pick(parse(&read_from(dump, start)), |found| found.id == thread)
}

pub fn of_crash(thread: u64, dump: &File) -> Option<Stack> {
    let text = read_from(dump, 0);
    let threads = parse(text.rsplit_once("Fatal Python error")?.1);
    let crashed = threads.iter().any(|found| found.current && !found.stack.is_empty());
    pick(threads, |found| if crashed { found.current } else { found.id == thread })
}

struct Thread {
    id: u64,
    current: bool,
    stack: Stack,
}

/// The main thread is the last.
fn pick(mut threads: Vec<Thread>, wanted: impl Fn(&Thread) -> bool) -> Option<Stack> {
    let index = threads.iter().position(wanted).or(threads.len().checked_sub(1))?;
    Some(threads.swap_remove(index).stack)
}

fn parse(text: &str) -> Vec<Thread> {
    let mut threads: Vec<Thread> = Vec::new();
    for line in text.lines() {
        let current = line.strip_prefix("Current thread 0x");
        if let Some(rest) = current.or(line.strip_prefix("Thread 0x")) {
            let id = rest.split(' ').next().and_then(|id| u64::from_str_radix(id, 16).ok());
            threads.push(Thread { id: id.unwrap_or(0), current: current.is_some(), stack: vec![] });
        } else if let (Some(thread), Some(frame)) = (threads.last_mut(), parse_frame(line)) {
            thread.stack.insert(0, frame);
        }
    }
    threads
}

fn parse_frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    Some(Frame::new(file, number.parse().ok()?, function))
}
