//! Writes incident files and prints verdicts, on a thread of its own: a hung file system or a
//! full pipe must not keep the keeper from its work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use nix::fcntl::{Flock, FlockArg};
use parking_lot::Mutex;
use rankwatch_core::incident::Incident;
use rankwatch_core::ranks::Rank;
use rankwatch_core::stack::Frame;
use rankwatch_core::text::{clip, printable};

use crate::job;
use crate::pager::Pager;

/// Names the socket through which `rankwatch run` prints for its ranks.
const RELAY: &str = "_RANKWATCH_RELAY";
const LAST_WRITES: Duration = Duration::from_secs(10);
const LARGEST_SOURCE: u64 = 4 << 20;

pub enum Task {
    Warn(String),
    Say(String),
    /// Is dropped once all that came before it is done.
    Flush(Sender<()>),
    /// `alone` says that other ranks of this host may be writing the same file, unknown to this one.
    Report {
        name: String,
        incident: Box<Incident>,
        announce: bool,
        page: bool,
        alone: bool,
    },
    /// Tells torchrun why this rank failed.
    ErrorFile {
        name: String,
        incident: Box<Incident>,
        rank: Rank,
    },
}

pub struct Reporter {
    tasks: Sender<Task>,
}

impl Reporter {
    pub fn start(folder: PathBuf, pager: Arc<Mutex<Pager>>) -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel();
        let mut desk = Desk { folder, pager, started: None };
        let work = move || queue.into_iter().for_each(|task| desk.work_on(task));
        std::thread::Builder::new().name("reporter".into()).spawn(work)?;
        Ok(Self { tasks })
    }

    pub fn submit(&self, task: Task) {
        let _ = self.tasks.send(task);
    }

    pub fn flush(&self) {
        let (flushed, done) = mpsc::channel();
        self.submit(Task::Flush(flushed));
        let _ = done.recv_timeout(LAST_WRITES);
    }
}

struct Desk {
    folder: PathBuf,
    pager: Arc<Mutex<Pager>>,
    /// Whether this keeper was the first to write the file that it shares with unknown others.
    started: Option<bool>,
}

impl Desk {
    fn work_on(&mut self, task: Task) {
        match task {
            Task::Warn(text) => say(&[format!("warning: {}", printable(&text))]),
            Task::Say(text) => say(&[printable(&text)]),
            Task::Flush(flushed) => drop(flushed),
            Task::Report { name, mut incident, announce, page, alone } => {
                add_sources(&mut incident);
                let path = self.folder.join(name);
                let written = fs::create_dir_all(&self.folder).and_then(|()| match alone {
                    true => self.write_shared(&path, &incident),
                    false => write_json(&path, &incident),
                });
                if announce && (!alone || self.started != Some(false)) {
                    let mut lines = incident.announcement();
                    lines.push(match written {
                        Ok(()) => format!("  report: {}", path.display()),
                        Err(error) => {
                            format!("  cannot write the report {}: {error}", path.display())
                        }
                    });
                    if page && let Err(error) = self.pager.lock().page(&path) {
                        lines.push(format!("warning: the --on-incident command failed: {error}"));
                    }
                    // A progress bar may have left its line open.
                    print(&format!("\n{}", marked(&lines)));
                }
            }
            Task::ErrorFile { name, incident, rank } => {
                if let Some(path) = job::error_file().filter(|path| path != Path::new("/dev/null"))
                {
                    let _ = write_json(
                        &path,
                        &torchrun_error(&incident, &self.folder.join(name), rank),
                    );
                }
            }
        }
    }

    fn write_shared(&mut self, path: &Path, incident: &Incident) -> io::Result<()> {
        let _lock = Flock::lock(File::open(&self.folder)?, FlockArg::LockExclusive);
        let earlier = fs::read(path).ok().and_then(|bytes| Incident::from_json(&bytes).ok());
        self.started.get_or_insert(earlier.is_none());
        let Some(mut merged) = earlier else { return write_json(path, incident) };
        merged.absorb(incident);
        write_json(path, &merged)
    }
}

/// torchrun shows the failure with the earliest time as the root cause.
fn torchrun_error(incident: &Incident, report: &Path, rank: Rank) -> serde_json::Value {
    let verdict = printable(&format!("rankwatch: {}: {}", incident.kind, incident.summary));
    let text = format!("{verdict}\nreport: {}", report.display());
    let time = incident.time as u64 + u64::from(!incident.culprits.contains(rank));
    let details = serde_json::json!({"py_callstack": text, "timestamp": time.to_string()});
    serde_json::json!({"message": {"message": verdict, "extraInfo": details}})
}

/// Replaces the file in one step, so that a reader never sees a part of it.
fn write_json(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let draft = path.with_file_name(format!(".{}-{}.draft", job::host(), std::process::id()));
    let mut json = serde_json::to_vec(value)?;
    json.push(b'\n');
    let written = fs::write(&draft, json).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn add_sources(incident: &mut Incident) {
    let cohorts = incident.cohorts.iter_mut();
    let stacks = cohorts.flat_map(|it| it.loaders.iter_mut().chain([&mut it.stack]));
    let mut frames: Vec<&mut Frame> = stacks.flatten().collect();
    frames.sort_by(|a, b| a.file.cmp(&b.file));
    for same_file in frames.chunk_by_mut(|a, b| a.file == b.file) {
        let file = &same_file[0].file;
        let is_source =
            fs::metadata(file).is_ok_and(|it| it.is_file() && it.len() < LARGEST_SOURCE);
        let Some(Ok(bytes)) = is_source.then(|| fs::read(file)) else { continue };
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        for frame in same_file {
            let line = (frame.line as usize).checked_sub(1).and_then(|index| lines.get(index));
            frame.source = line.map(|line| clip(line.trim(), 200));
        }
    }
}

pub fn say(lines: &[String]) {
    print(&marked(lines));
}

fn marked(lines: &[String]) -> String {
    lines.iter().map(|line| format!("rankwatch: {line}\n")).collect()
}

/// Prints on the launcher's stderr if it takes the text, else on this process's.
fn print(text: &str) {
    let relay = || -> io::Result<()> {
        let name = std::env::var(RELAY).map_err(io::Error::other)?;
        let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.write_all(text.as_bytes())
    };
    if relay().is_err() {
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

/// Finds out whether a file could be written there, and leaves nothing behind.
pub fn check_folder(folder: &Path) -> io::Result<()> {
    let nearest = folder.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(folder);
    let probe = nearest.join(format!(".rankwatch-{}-{}.probe", job::host(), std::process::id()));
    File::create(&probe)?;
    fs::remove_file(probe)
}
