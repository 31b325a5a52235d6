//! How the tasks of an `mpirun` learn where rank 0 is: it leaves a note in the home folder.
//!
//! The launcher tells that only over PMI or PMIx, which a task can open once. The script may
//! need that for MPI.

use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use super::Variables;

pub const TIMEOUT: Duration = Duration::from_secs(15);
/// An older note is from an earlier job.
const LIFE: Duration = Duration::from_secs(3600);

pub struct Note {
    folder: PathBuf,
    name: String,
}

fn is_old(file: &fs::DirEntry) -> bool {
    let written = file.metadata().and_then(|metadata| metadata.modified());
    written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LIFE))
}

/// The first of a host's names and addresses that means something here.
pub fn usable(names: &str) -> Option<String> {
    names.split_whitespace().find(|name| (*name, 0).to_socket_addrs().is_ok()).map(str::to_owned)
}

impl Note {
    pub fn of_job(number: u64, variables: &Variables) -> Option<Self> {
        let cache = variables.text("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(Self { folder: cache.join("rankwatch/masters"), name: format!("{number:016x}") })
    }

    pub fn write(&self, names: &str) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        for file in fs::read_dir(&self.folder)?.flatten().filter(is_old) {
            if let Err(error) = fs::remove_file(file.path()) {
                tracing::debug!(%error, "cannot remove an old note of rank 0's host");
            }
        }
        let draft = self.folder.join(format!("{}.draft", self.name));
        fs::write(&draft, names)?;
        fs::rename(draft, self.folder.join(&self.name))
    }

    pub fn wait(&self) -> Option<String> {
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            // NFS remembers that a file was missing, until the folder is read again.
            let mut files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
            if let Some(file) = files.find(|file| file.file_name() == *self.name && !is_old(file)) {
                return usable(&fs::read_to_string(file.path()).ok()?);
            }
            thread::sleep(Duration::from_millis(20) + start.elapsed() / 4);
        }
        None
    }
}
