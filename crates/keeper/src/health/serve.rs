//! What runs inside a checker. Its stdin is a socket, on which each byte asks for a finding.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rankwatch_core::types::cause::Exit;
use rankwatch_core::types::health::{Finding, Grade};

use crate::sys::or_log::OrLog;
use crate::sys::procfs;

/// How much of a command's output is kept. It is far more than is shown, so that a secret is whole
/// when it is masked.
const KEPT: usize = 16 << 10;
/// How long a command's last output may take. What it has left running can hold the pipe open.
const LAST_OUTPUT: Duration = Duration::from_millis(50);

pub struct CheckRequests {
    socket: UnixStream,
    asked: Receiver<()>,
}

impl CheckRequests {
    /// From now on this process and its group end with the keeper, whatever hangs in them.
    pub fn listen() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (mut requests, (ask, asked)) = (socket.try_clone()?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            while requests.read_exact(&mut [0]).is_ok() && ask.send(()).is_ok() {}
            killpg(Pid::this(), Signal::SIGKILL).or_log("end the checker");
        })?;
        Ok(Self { socket, asked })
    }

    pub fn answer_with(mut self, mut check: impl FnMut() -> Finding) -> io::Result<()> {
        for () in &self.asked {
            writeln!(self.socket, "{}", serde_json::to_string(&check())?)?;
        }
        Ok(())
    }
}

/// Only a status of the command's own fails the host.
pub fn run_host_check(words: &[OsString]) -> Finding {
    let (grade, text) = match run(words) {
        Ok((Exit::SUCCESS, _)) => (Grade::Passed, "passed".to_owned()),
        Ok((exit @ Exit::Status(_), None)) => (Grade::Failed, exit.to_string()),
        Ok((exit @ Exit::Status(_), Some(said))) => (Grade::Failed, format!("{exit}: {said}")),
        Ok((exit, _)) => (Grade::Warning, format!("was {exit}, which proves nothing of the host")),
        Err(error) => (Grade::Warning, format!("cannot be run: {error}")),
    };
    Finding::new(grade, format!("the --host-check command {text}"))
}

/// How it ended, and the last line that it printed.
fn run(words: &[OsString]) -> io::Result<(Exit, Option<String>)> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (mut pipe, theirs) = io::pipe()?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(theirs.try_clone()?)
        .stderr(theirs)
        .spawn()
        .map_err(|error| io::Error::other(format!("{}: {error}", program.display())))?;
    let output = Arc::new(Mutex::new(VecDeque::new()));
    let (kept, (reading, has_read)) = (output.clone(), mpsc::channel::<()>());
    std::thread::Builder::new().spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            let mut kept = kept.lock();
            kept.extend(&buffer[..length]);
            let excess = kept.len().saturating_sub(KEPT);
            kept.drain(..excess);
        }
        drop(reading);
    })?;
    let exit = procfs::decode_exit(child.wait()?.into_raw());
    if exit != Exit::SUCCESS {
        // The channel closes at the output's end, and carries nothing.
        _ = has_read.recv_timeout(LAST_OUTPUT);
    }
    let text = String::from_utf8_lossy(output.lock().make_contiguous()).into_owned();
    Ok((exit, text.trim().lines().last().map(|line| line.trim().to_owned())))
}
