//! Keeps a second job out of a state folder.
//!
//! `flock` will not do. Many shared file systems lack it or honour it on one host only, and NFS can
//! keep a lost host's lock for good. So rank 0's keeper holds a lease: an empty file in `.lock`,
//! whose name says all, and which it replaces every few seconds. That takes only creating, listing
//! and removing files, which bucket mounts can do too, and no two clocks are compared.
//!
//! The keeper that would save in rank 0's name holds a second lease. So the next job waits for the
//! survivors of rank 0's host.

mod lease;
mod renewal;
#[cfg(test)]
mod tests;
mod turn;

use std::fs;
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::unistd::Pid;
use rankwatch_core::node::Stage;

use lease::Lease;
use renewal::Renewal;

use crate::sys::or_log::OrLog;
pub use turn::{Role, await_turn};

/// How long the keeper's exit waits for a file system that hangs.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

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

impl Timing {
    /// A keeper that lives has renewed its lease within this time.
    fn silence(self) -> Duration {
        2 * self.renew_every
    }
}

enum News {
    /// The job's stage, and the saver that may outlive the keeper.
    Stage(Stage, Option<Pid>),
    LeavingAfterALoss,
}

/// Renews the lease on a thread of its own, until it is dropped.
pub struct Lock {
    /// How the names of its files begin.
    pub lease_id: String,
    told: Option<(Stage, Option<Pid>)>,
    news: Option<Sender<News>>,
    /// Closes when the lease is gone.
    released: Receiver<()>,
    release_timeout: Duration,
    timing: Timing,
}

impl Lock {
    /// A second lease for a job that has made a commit. It says that the job is saving, which makes
    /// all ranks of other jobs wait and refuses none.
    pub fn stand_in(state_dir: &Path, job: &str) -> io::Result<Self> {
        Self::stand_in_with(state_dir, Lease::of_this_process(job), TIMING)
    }

    fn stand_in_with(state_dir: &Path, lease: Lease, timing: Timing) -> io::Result<Self> {
        let lease = Lease { stage: Some(Stage::Saving), ..lease };
        Self::hold(state_dir, Renewal::new(state_dir, lease, None, timing), false)
    }

    /// `is_new` says that the state folder was made for this lease.
    fn hold(state_dir: &Path, mut renewal: Renewal, is_new: bool) -> io::Result<Self> {
        let (news, inbox) = mpsc::channel();
        let (finished, released) = mpsc::channel();
        let (lease_id, timing) = (renewal.lease.id.clone(), renewal.timing);
        let told = renewal.lease.stage.map(|stage| (stage, None));
        let state_dir = state_dir.to_owned();
        std::thread::Builder::new().spawn(move || {
            renew(&mut renewal, &inbox);
            // These fail, as they should, if anything else is in there.
            if fs::remove_dir(&renewal.folder).is_ok() && is_new {
                fs::remove_dir(&state_dir)
                    .or_log("remove the state folder, which goes only if it is empty");
            }
            drop(finished);
        })?;
        let (news, release_timeout) = (Some(news), RELEASE_TIMEOUT);
        Ok(Self { lease_id, told, news, released, release_timeout, timing })
    }

    pub fn tell(&mut self, stage: Stage, saver: Option<Pid>) {
        if self.told.replace((stage, saver)) != self.told {
            self.send(News::Stage(stage, saver));
        }
    }

    /// Also removes the lease of a host that the job has lost, which can take a few seconds.
    pub fn leave_after_a_loss(mut self) {
        self.release_timeout += self.timing.silence();
        self.send(News::LeavingAfterALoss);
    }

    fn send(&self, item: News) {
        if let Some(news) = &self.news {
            news.send(item).or_log("update the lease");
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.news = None;
        if self.released.recv_timeout(self.release_timeout) == Err(RecvTimeoutError::Timeout) {
            tracing::debug!("the lease is not released in time");
        }
    }
}

/// Returns once the lock is dropped and the lease is removed.
fn renew(renewal: &mut Renewal, inbox: &Receiver<News>) {
    loop {
        renewal.renew();
        match inbox.recv_timeout(renewal.timing.renew_every) {
            Ok(News::Stage(stage, saver)) => {
                (renewal.lease.stage, renewal.lease.saver) = (Some(stage), saver);
            }
            Ok(News::LeavingAfterALoss) => {
                renewal.withdraw();
                return renewal.remove_lost_leases();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return renewal.withdraw(),
        }
    }
}
