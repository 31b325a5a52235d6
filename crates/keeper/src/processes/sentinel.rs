//! A tiny process beside the worker, which sees what the keeper cannot.
//!
//! A signal does not say whether it was sent to one process or to a whole group or cgroup. If the
//! sentinel got it too, then so did the worker, and the keeper must not pass it on. And if the
//! keeper is killed, the sentinel ends the worker and its descendants.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};

use crate::sys::or_log::OrLog;
use crate::sys::{procfs, signals};

const GUARD: u8 = 0;
/// Questions count up from here, so that a late answer is not taken for the next one's.
const FIRST_QUESTION: u8 = 1;
const ANSWER_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Sentinel {
    pub pid: Pid,
    socket: UnixStream,
    question: u8,
}

impl Sentinel {
    /// Signals must be blocked, and the process must have one thread.
    pub fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // SAFETY: with one thread, no lock is held across the fork.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => {
                socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
                Ok(Self { pid: child, socket, question: FIRST_QUESTION })
            }
            ForkResult::Child => {
                drop(socket);
                serve(theirs);
                // SAFETY: ends this copy without running the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }
        }
    }

    fn send(&mut self, tag: u8, value: i32) -> io::Result<()> {
        let [a, b, c, d] = value.to_le_bytes();
        self.socket.write_all(&[tag, a, b, c, d])
    }

    /// Names the process to end if the keeper dies.
    pub fn guard(&mut self, worker: Option<Pid>) {
        self.send(GUARD, worker.map_or(0, Pid::as_raw)).or_log("name the worker to the sentinel");
    }

    /// Whether the sentinel has received this signal since it was last asked.
    pub fn also_got(&mut self, signal: i32) -> bool {
        self.question = self.question.checked_add(1).unwrap_or(FIRST_QUESTION);
        let mut answer = [GUARD, 0];
        if self.send(self.question, signal).is_ok() {
            while answer[0] != self.question && self.socket.read_exact(&mut answer).is_ok() {}
        }
        answer == [self.question, 1]
    }
}

/// Errors go unlogged here, since this process closes its stderr.
fn serve(mut socket: UnixStream) {
    let _ = nix::sys::prctl::set_name(c"rankwatch-sentinel");
    // Whoever reads the job's output waits until every copy of the pipes is closed.
    for descriptor in (0..3).filter(|descriptor| *descriptor != socket.as_raw_fd()) {
        let _ = nix::unistd::close(descriptor);
    }
    let mut worker = 0;
    let mut request = [0; 5];
    while socket.read_exact(&mut request).is_ok() {
        let [tag, value @ ..] = request;
        let value = i32::from_le_bytes(value);
        if tag == GUARD {
            worker = value;
        } else {
            let _ = socket.write_all(&[tag, signals::take_pending(value).into()]);
        }
    }
    if worker > 0 {
        let worker = Pid::from_raw(worker);
        // Stopped, it starts no more children, and its children keep it as their parent.
        let _ = kill(worker, Signal::SIGSTOP);
        procfs::kill_descendants(worker, |_| false);
        let _ = kill(worker, Signal::SIGKILL);
    }
}
