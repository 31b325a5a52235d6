//! Keeps a second job out of a state folder.
//!
//! `flock` will not do. Many shared file systems lack it or honour it on one host only, and NFS can
//! keep a lost host's lock for good. So rank 0's keeper holds a lease: an empty file in `.lock`,
//! whose name says all, and which it replaces every few seconds. That takes only creating, listing
//! and removing files, which bucket mounts can do too, and no two clocks are compared.

mod lease;
#[cfg(test)]
mod tests;
mod turn;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::node::Stage;

use lease::Lease;

use crate::sys::or_log::OrLog;
pub use turn::{Role, await_turn};

const FOLDER: &str = ".lock";
/// How long the keeper's exit waits for a file system that hangs.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const MOST_LEFT_OVER: usize = 8;

#[derive(Clone, Copy)]
pub struct Timing {
    renew_every: Duration,
    /// A lease that is not renewed for so long is a dead job's.
    expiry: Duration,
    /// How long a launcher's earlier attempt may take to notice that it is over.
    handover: Duration,
}

pub const TIMING: Timing = Timing {
    renew_every: Duration::from_secs(2),
    expiry: Duration::from_secs(15),
    handover: Duration::from_secs(60),
};

/// The job's stage, and the saver that may outlive the keeper.
type News = (Stage, Option<Pid>);

/// Renews the lease on a thread of its own, until it is dropped.
pub struct Lock {
    /// How the names of its files begin.
    pub lease_id: String,
    told: News,
    news: Option<Sender<News>>,
    /// Closes when the lease is gone.
    released: Receiver<()>,
}

impl Lock {
    /// Takes over a lease that has been written. `is_new` says that the state folder was made for
    /// it.
    fn hold(state_dir: &Path, lease: Lease, is_new: bool, timing: Timing) -> io::Result<Self> {
        let (news, inbox) = mpsc::channel();
        let (finished, released) = mpsc::channel();
        let (state_dir, lease_id) = (state_dir.to_owned(), lease.id.clone());
        std::thread::Builder::new().spawn(move || {
            let folder = state_dir.join(FOLDER);
            renew(&folder, lease, &inbox, timing);
            // These fail, as they should, if anything else is in there.
            if fs::remove_dir(&folder).is_ok() && is_new {
                fs::remove_dir(&state_dir)
                    .or_log("remove the state folder, which goes only if it is empty");
            }
            drop(finished);
        })?;
        Ok(Self { lease_id, told: (Stage::Running, None), news: Some(news), released })
    }

    pub fn tell(&mut self, stage: Stage, saver: Option<Pid>) {
        if std::mem::replace(&mut self.told, (stage, saver)) != self.told
            && let Some(news) = &self.news
        {
            news.send(self.told).or_log("update the lease");
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.news = None;
        if self.released.recv_timeout(RELEASE_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            tracing::debug!("the lease is not released in time");
        }
    }
}

/// Returns once the inbox has closed and the lease is removed.
fn renew(folder: &Path, mut lease: Lease, inbox: &Receiver<News>, timing: Timing) {
    let mut written: Vec<PathBuf> = vec![lease.path(folder)];
    lease.stage = Some(Stage::Running);
    loop {
        lease.renewals += 1;
        // A disk that is full for a while ends no job, and one that removes nothing is not filled.
        let current = if written.len() < MOST_LEFT_OVER { lease.write(folder).ok() } else { None };
        if current.is_some() || written.len() >= MOST_LEFT_OVER {
            written.retain(|path| !remove(path));
        }
        written.extend(current);
        match inbox.recv_timeout(timing.renew_every) {
            Ok((stage, saver)) => (lease.stage, lease.saver) = (Some(stage), saver),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    written.retain(|path| !remove(path));
}

/// Says whether the file is gone.
fn remove(path: &Path) -> bool {
    fs::remove_file(path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
}
