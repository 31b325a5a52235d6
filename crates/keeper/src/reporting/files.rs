//! What the reporter reads and writes. Any of it may hang.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::types::stack::Frame;
use rankwatch_core::types::text::secrets::mask_fields;
use rankwatch_core::types::text::{clip, printable};

use crate::job;
use crate::sys::or_log::OrLog;

const LARGEST_SOURCE: u64 = 4 << 20;

/// Orders the texts of one incident file: by the report's number, and then by whether it has its
/// source lines, which may come after a later report.
pub type Version = (u64, bool);

pub struct Folder {
    path: PathBuf,
    written: BTreeMap<String, Version>,
    /// Whether this keeper was the first to write the file that it shares with unknown others.
    started: Option<bool>,
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: BTreeMap::new(), started: None }
    }

    /// Says whether it falls to this keeper to announce the incident.
    pub fn write(
        &mut self,
        name: &str,
        version: Version,
        incident: &Incident,
        alone: bool,
    ) -> io::Result<bool> {
        if self.written.get(name) < Some(&version) {
            let (path, incident) = (self.path.join(name), mask_fields(incident)?);
            fs::create_dir_all(&self.path)?;
            if alone {
                self.write_shared(&path, &incident)?;
            } else {
                write_json(&path, &incident)?;
            }
            self.written.insert(name.to_owned(), version);
        }
        Ok(!alone || self.started != Some(false))
    }

    fn write_shared(&mut self, path: &Path, incident: &Incident) -> io::Result<()> {
        let _lock = Flock::lock(File::open(&self.path)?, FlockArg::LockExclusive);
        let earlier = fs::read(path).ok().and_then(|bytes| Incident::from_json(&bytes).ok());
        self.started.get_or_insert(earlier.is_none());
        let Some(mut merged) = earlier else { return write_json(path, incident) };
        merged.absorb(incident);
        write_json(path, &merged)
    }
}

/// Puts a copy among the host's temporary files, where only this user can read it.
pub fn write_spare(name: &str, incident: &Incident) -> io::Result<PathBuf> {
    let number = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
    let folder = std::env::temp_dir().join(format!("rankwatch-{number:08x}"));
    DirBuilder::new().mode(0o700).create(&folder)?;
    let path = folder.join(name);
    write_json(&path, &mask_fields(incident)?)?;
    Ok(path)
}

/// torchrun shows the failure with the earliest time as the root cause.
pub fn write_torchrun_error(incident: &Incident, report: &Path, rank: Rank) -> io::Result<()> {
    let Some(path) = job::error_file().filter(|path| path != Path::new("/dev/null")) else {
        return Ok(());
    };
    let verdict = printable(&format!("rankwatch: {}: {}", incident.kind, incident.summary));
    let text = format!("{verdict}\nreport: {}", report.display());
    let time = incident.time as u64 + u64::from(!incident.culprits.contains(rank));
    let details = serde_json::json!({"py_callstack": text, "timestamp": time.to_string()});
    write_json(&path, &serde_json::json!({"message": {"message": verdict, "extraInfo": details}}))
}

/// Replaces the file in one step, so that a reader never sees a part of it.
fn write_json(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let draft = path.with_file_name(format!(".{}-{}.draft", job::host(), std::process::id()));
    let mut json = serde_json::to_vec(value)?;
    json.push(b'\n');
    let written = fs::write(&draft, json).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| fs::remove_file(&draft).or_log("remove a draft"))
}

pub fn add_sources(incident: &mut Incident) {
    let cohorts = incident.cohorts.iter_mut();
    let stacks = cohorts.flat_map(|cohort| cohort.loaders.iter_mut().chain([&mut cohort.stack]));
    let mut frames: Vec<&mut Frame> = stacks.flatten().collect();
    frames.sort_by(|a, b| a.file.cmp(&b.file));
    for same_file in frames.chunk_by_mut(|a, b| a.file == b.file) {
        let file = &same_file[0].file;
        let is_source =
            fs::metadata(file).is_ok_and(|found| found.is_file() && found.len() < LARGEST_SOURCE);
        let Some(Ok(bytes)) = is_source.then(|| fs::read(file)) else { continue };
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        for frame in same_file {
            let line = (frame.line as usize).checked_sub(1).and_then(|index| lines.get(index));
            frame.source = line.map(|line| clip(line.trim(), 200));
        }
    }
}

/// Finds out whether a file could be written there, and leaves nothing behind.
pub fn check_folder(folder: &Path) -> io::Result<()> {
    let nearest = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(folder);
    let probe = nearest.join(format!(".rankwatch-{}-{}.probe", job::host(), std::process::id()));
    File::create(&probe)?;
    fs::remove_file(probe)
}
