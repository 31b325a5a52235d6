//! Keeps a lease fresh, unless another job has taken the folder over.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Timing;
use super::lease::{FOLDER, Lease};

const MOST_LEFT_OVER: usize = 8;
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub struct Renewal {
    pub lease: Lease,
    pub folder: PathBuf,
    pub timing: Timing,
    written: Vec<PathBuf>,
    /// The folder's files at the last look, and since when each has been there.
    seen: BTreeMap<PathBuf, (Lease, Instant)>,
}

impl Renewal {
    pub fn new(state_dir: &Path, lease: Lease, written: Option<PathBuf>, timing: Timing) -> Self {
        let (folder, written) = (state_dir.join(FOLDER), written.into_iter().collect());
        Self { lease, folder, timing, written, seen: BTreeMap::new() }
    }

    fn look(&mut self) {
        let before = std::mem::take(&mut self.seen);
        for lease in Lease::list(&self.folder) {
            let path = lease.path(&self.folder);
            let since = before.get(&path).map_or_else(Instant::now, |(_, since)| *since);
            self.seen.insert(path, (lease, since));
        }
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease.job() == self.lease.job()
    }

    fn has_rival(&self) -> bool {
        let is_fresh = |since: &Instant| since.elapsed() < self.timing.expiry;
        self.seen.values().any(|(lease, since)| !self.is_ours(lease) && is_fresh(since))
    }

    /// A job that takes the folder over removes this job's leases. That they stay away tells this
    /// job's savers to publish nothing.
    pub fn renew(&mut self) {
        self.look();
        if self.has_rival() && !self.seen.values().any(|(lease, _)| self.is_ours(lease)) {
            return self.written.clear();
        }
        self.lease.renewals += 1;
        // A disk that is full for a while ends no job, and one that removes nothing is not filled.
        let has_room = self.written.len() < MOST_LEFT_OVER;
        let current = if has_room { self.lease.write(&self.folder).ok() } else { None };
        let was_removed = self.written.last().is_some_and(|path| !path.exists());
        if current.is_some() || !has_room {
            self.withdraw();
        }
        self.written.extend(current);
        // It may have been taken over since the look.
        if was_removed {
            self.look();
            if self.has_rival() {
                self.withdraw();
            }
        }
    }

    pub fn withdraw(&mut self) {
        self.written.retain(|path| !remove(path));
    }

    /// Removes the lease that a lost host of this job has left, so that the next job need not wait
    /// for it to expire. A host that is only cut off renews its lease, and may be saving.
    pub fn remove_lost_leases(&mut self) {
        self.look();
        let of_this_job = self.seen.iter().filter(|(_, (lease, _))| self.is_ours(lease));
        let files: Vec<_> = of_this_job.map(|(path, (_, since))| (path.clone(), *since)).collect();
        for (path, since) in files {
            while self.seen.contains_key(&path) {
                if since.elapsed() >= self.timing.silence() {
                    remove(&path);
                    break;
                }
                std::thread::sleep(LOOK_EVERY);
                self.look();
            }
        }
    }
}

/// Says whether the file is gone.
pub fn remove(path: &Path) -> bool {
    fs::remove_file(path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
}
