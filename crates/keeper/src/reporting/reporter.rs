//! Writes incident files and the history, prints verdicts and pages.
//!
//! A hung file system is a common cause of faults, and may hold the script, the report folder or
//! the job's log. So each of those has a thread of its own, and none is awaited for long.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use parking_lot::Mutex;
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::text::printable;
use rankwatch_core::types::text::secrets::mask;
use rankwatch_history::Record;

use crate::reporting::background::Background;
use crate::reporting::files;
use crate::reporting::files::Folder;
pub use crate::reporting::files::check_folder;
use crate::reporting::history::{Destination, History, Line};
use crate::reporting::pager::Pager;
use crate::sys::or_log::OrLog;

/// Names the socket through which `rankwatch run` prints for its ranks.
const RELAY: &str = "_RANKWATCH_RELAY";
/// How long the verdict waits for each step that needs a file system.
const FILE_WAIT: Duration = Duration::from_secs(2);
/// How long the keeper's exit waits for one.
const LAST_WRITES: Duration = Duration::from_secs(10);
/// And for the history, which is not worth as long.
const LAST_EVENTS: Duration = Duration::from_secs(2);

pub enum Task {
    Warn(String),
    Say(String),
    /// `alone` says that other ranks of this host may be writing the same file, unknown to this
    /// one.
    Report {
        name: String,
        incident: Box<Incident>,
        announce: bool,
        page: bool,
        alone: bool,
    },
    /// With no destination, the line waits for a later one that has.
    Record(Box<Record>, Option<Destination>),
    /// Tells torchrun why this rank failed.
    ErrorFile {
        name: String,
        incident: Box<Incident>,
        rank: Rank,
    },
}

pub struct Reporter {
    /// Takes the tasks in order, and waits for the other threads in the keeper's place.
    dispatcher: Background,
    desk: Arc<Mutex<Desk>>,
    threads: Threads,
}

#[derive(Clone)]
struct Threads {
    sources: Background,
    reports: Background,
    /// For files that are usually on the host's own disk.
    local: Background,
    printer: Background,
}

impl Reporter {
    pub fn start(folder: PathBuf, pager: Arc<Mutex<Pager>>) -> io::Result<Self> {
        let threads = Threads {
            sources: Background::start("sources")?,
            reports: Background::start("reports")?,
            local: Background::start("local-files")?,
            printer: Background::start("printer")?,
        };
        let desk = Desk {
            folder: Arc::new(Mutex::new(Folder::new(folder.clone()))),
            path: folder,
            pager,
            threads: threads.clone(),
            reports: 0,
            announced_by_another: None,
            history: History::default(),
        };
        Ok(Self {
            dispatcher: Background::start("reporter")?,
            desk: Arc::new(desk.into()),
            threads,
        })
    }

    pub fn submit(&self, task: Task) {
        let desk = self.desk.clone();
        self.dispatcher.submit(move || desk.lock().work_on(task));
    }

    pub fn flush(&self) {
        let Threads { sources, reports, local, printer } = &self.threads;
        self.dispatcher.wait(LAST_WRITES);
        if let Some(desk) = self.desk.try_lock() {
            desk.history.wait(LAST_EVENTS);
        }
        for thread in [sources, reports, local, printer] {
            thread.wait(LAST_WRITES);
        }
    }
}

struct Desk {
    path: PathBuf,
    folder: Arc<Mutex<Folder>>,
    pager: Arc<Mutex<Pager>>,
    threads: Threads,
    /// Counts the reports.
    reports: u64,
    /// The incident that another rank of this host has found first, before they met.
    announced_by_another: Option<String>,
    history: History,
}

impl Desk {
    fn work_on(&mut self, task: Task) {
        match task {
            Task::Warn(text) => self.print(marked(&[format!("warning: {}", printable(&text))])),
            Task::Say(text) => self.print(marked(&[printable(&text)])),
            Task::Report { name, incident, announce, page, alone } => {
                let (incident, written) = self.write(&name, Arc::from(incident), alone);
                if announce {
                    self.announce(name, incident, &written, page);
                }
            }
            Task::Record(record, destination) => {
                self.record(&record, destination).or_log("record an event");
            }
            Task::ErrorFile { name, incident, rank } => {
                let report = self.path.join(name);
                self.threads
                    .local
                    .submit(move || files::write_torchrun_error(&incident, &report, rank));
            }
        }
    }

    fn record(&mut self, record: &Record, destination: Option<Destination>) -> io::Result<()> {
        let line = Line { bytes: record.line()?.into(), is_routine: record.is_routine() };
        let is_anothers = record.report_name().is_some()
            && record.report_name() == self.announced_by_another.as_deref();
        if !is_anothers {
            self.pager.lock().tell(&line);
            self.history.add(line);
        }
        let Some(destination) = destination else { return Ok(()) };
        let printer = self.threads.printer.clone();
        self.history.write_to(destination, move |warning| {
            let text = marked(&[format!("warning: {}", printable(&warning))]);
            printer.submit(move || print(&text));
        })
    }

    fn print(&self, text: String) {
        self.threads.printer.submit(move || print(&text));
    }

    /// If the source lines are slow to come, the file is written without them, and again later.
    fn write(
        &mut self,
        name: &str,
        incident: Arc<Incident>,
        alone: bool,
    ) -> (Arc<Incident>, Receiver<io::Result<bool>>) {
        self.reports += 1;
        let (number, name) = (self.reports, name.to_owned());
        let (folder, reports) = (self.folder.clone(), self.threads.reports.clone());
        let write = move |incident: Arc<Incident>, has_sources: bool| {
            let (version, saved) = ((number, has_sources), incident.clone());
            (incident, reports.submit(move || folder.lock().write(&name, version, &saved, alone)))
        };
        let (mut sourced, write_sourced) = (Incident::clone(&incident), write.clone());
        let outcome = self.threads.sources.submit(move || {
            files::add_sources(&mut sourced);
            write_sourced(sourced.into(), true)
        });
        self.threads.sources.wait(FILE_WAIT);
        outcome.try_recv().unwrap_or_else(|_| write(incident, false))
    }

    fn announce(
        &mut self,
        name: String,
        incident: Arc<Incident>,
        written: &Receiver<io::Result<bool>>,
        page: bool,
    ) {
        let (mut lines, mut path) = (incident.announcement(), self.path.join(&name));
        let (whereabouts, needs_a_copy) = match written.recv_timeout(FILE_WAIT) {
            Ok(Ok(false)) => return self.announced_by_another = Some(name),
            Ok(Ok(true)) => (format!("report: {}", path.display()), false),
            Ok(Err(error)) => {
                let is_read = page && self.pager.lock().has_a_command();
                (format!("cannot write the report {}: {error}", path.display()), is_read)
            }
            Err(_) => {
                let why = "its file system does not answer";
                (format!("the report {} is not written yet: {why}", path.display()), true)
            }
        };
        lines.push(format!("  {whereabouts}"));
        if needs_a_copy {
            let copy = self.threads.local.submit(move || files::write_spare(&name, &incident));
            if let Ok(Ok(copy)) = copy.recv_timeout(FILE_WAIT) {
                lines.push(format!("  a copy on this host: {}", copy.display()));
                path = copy;
            }
        }
        if page && let Err(error) = self.pager.lock().page(&path) {
            lines.push(mask(&format!("warning: the --on-incident command failed: {error}")));
        }
        // A progress bar may have left its line open.
        self.print(format!("\n{}", marked(&lines)));
    }
}

pub fn say(lines: &[String]) {
    print(&mask(&marked(lines)));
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
        // The log would go to the same place.
        let _ = io::stderr().write_all(text.as_bytes());
    }
}
