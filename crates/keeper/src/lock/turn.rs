//! Waits until no other job can write to the state folder, or finds that one is running.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rankwatch_core::node::Stage;

use super::lease::{FOLDER, REGROUPED_FROM};
use super::renewal::{Renewal, remove};
use super::{Lease, Lock, Timing};
use crate::reporting::reporter::say;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// A longer wait is explained.
const BRIEF: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Rank 0, which takes the lock.
    Holder,
    /// Another rank, which must not read the folder before an earlier job's last save is there.
    Reader,
    /// The same, before its script has started. If it went on where rank 0 is refused, it would
    /// wait for that rank's store.
    EarlyReader,
}

/// Another job's lease, as it has been seen so far.
struct Rival {
    lease: Lease,
    changed_at: Instant,
    was_renewed: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Ignore,
    Wait,
    Refuse,
}

pub(super) struct Applicant {
    lease: Lease,
    role: Role,
    timing: Timing,
    /// The rendezvous has found that the job's earlier grouping has lost a host or has ended.
    pub is_regrouped: bool,
    since: Instant,
    rivals: BTreeMap<String, Rival>,
}

/// An error says who has the folder. `meanwhile` is called again and again during a wait.
pub fn await_turn(
    state_dir: &Path,
    job: &str,
    role: Role,
    meanwhile: impl Fn(),
) -> Result<Option<Lock>, String> {
    Applicant::new(Lease::of_this_process(job), role, super::TIMING)
        .await_turn(state_dir, meanwhile)
}

impl Applicant {
    pub fn new(lease: Lease, role: Role, timing: Timing) -> Self {
        let is_regrouped = std::env::var_os(REGROUPED_FROM).is_some();
        Self { lease, role, timing, is_regrouped, since: Instant::now(), rivals: BTreeMap::new() }
    }

    pub fn await_turn(
        mut self,
        state_dir: &Path,
        meanwhile: impl Fn(),
    ) -> Result<Option<Lock>, String> {
        let shown = state_dir.display();
        let mut explains = self.role == Role::Holder;
        loop {
            match self.obstacle(&state_dir.join(FOLDER)) {
                Some((Verdict::Refuse, job)) => {
                    return Err(format!(
                        "the state folder {shown} is in use by {job}. Wait for that job or end \
                         it, or give this one its own --state-dir."
                    ));
                }
                Some((_, job)) if explains && self.since.elapsed() >= BRIEF => {
                    explains = false;
                    say(&[format!("waiting until {job} has left the state folder {shown}")]);
                }
                Some(_) => {}
                None if self.role != Role::Holder => return Ok(None),
                None => match self.claim(state_dir) {
                    Ok(None) => {}
                    Ok(lock) => return Ok(lock),
                    Err(error) => {
                        say(&[format!(
                            "warning: cannot lock the state folder {shown} ({error}), so a second \
                             job on it would not be refused"
                        )]);
                        return Ok(None);
                    }
                },
            }
            meanwhile();
            // Two jobs that have come at the same moment must not do so again.
            let share = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX);
            std::thread::sleep(LOOK_EVERY.mul_f64(0.25 + share));
        }
    }

    /// Of two jobs that each write and then look, at least one sees the other, and steps back.
    fn claim(&mut self, state_dir: &Path) -> io::Result<Option<Lock>> {
        let (folder, is_new) = (state_dir.join(FOLDER), !state_dir.exists());
        self.lease.renewals += 1;
        // A job that is just leaving removes the folder.
        let path = self.lease.write(&folder).or_else(|_| self.lease.write(&folder))?;
        if self.obstacle(&folder).is_some() {
            remove(&path);
            return Ok(None);
        }
        // A job that is cut off from the rendezvous may be renewing its lease at this moment.
        for _ in 0..2 {
            for lease in Lease::list(&folder).iter().filter(|lease| lease.id != self.lease.id) {
                remove(&lease.path(&folder));
            }
        }
        let lease = Lease { stage: Some(Stage::Running), ..self.lease.clone() };
        Lock::hold(state_dir, Renewal::new(state_dir, lease, Some(path), self.timing), is_new)
            .map(Some)
    }

    /// The job that is most in the way, in words.
    fn obstacle(&mut self, folder: &Path) -> Option<(Verdict, String)> {
        let others = Lease::list(folder).into_iter().filter(|lease| lease.id != self.lease.id);
        let newest: BTreeMap<_, _> = others.map(|lease| (lease.id.clone(), lease)).collect();
        let mut before = std::mem::take(&mut self.rivals);
        for (id, lease) in newest {
            let rival = match before.remove(&id) {
                Some(rival) if rival.lease == lease => rival,
                known => Rival { lease, changed_at: Instant::now(), was_renewed: known.is_some() },
            };
            self.rivals.insert(id, rival);
        }
        let verdicts = self.rivals.values().map(|rival| {
            let Lease { host, keeper, .. } = &rival.lease;
            (self.judge(rival), format!("another job (process {keeper} on {host})"))
        });
        verdicts.max().filter(|(verdict, _)| *verdict != Verdict::Ignore)
    }

    fn judge(&self, rival: &Rival) -> Verdict {
        let (ours, theirs) = (&self.lease, &rival.lease);
        let has_other_port = ours.port.zip(theirs.port).is_some_and(|(own, other)| own != other);
        // A reader cannot always tell its own rank 0 from another job's. But a job that is saving
        // has made a commit, which its own cannot have done without it.
        let is_other_job = self.role == Role::Holder
            || (self.role == Role::EarlyReader && has_other_port)
            || theirs.stage == Some(Stage::Saving);
        let is_earlier_grouping = self.is_regrouped && ours.run == theirs.run;
        let expiry = if is_earlier_grouping { self.timing.silence() } else { self.timing.expiry };
        let is_earlier_attempt = (is_earlier_grouping || !ours.run.is_empty())
            && ours.run == theirs.run
            && self.since.elapsed() < self.timing.handover;
        let is_running = rival.was_renewed && theirs.stage == Some(Stage::Running);
        if !is_other_job || ours.succeeds(theirs) || theirs.is_seen_dead_by(ours) {
            Verdict::Ignore
        } else if rival.changed_at.elapsed() > self.timing.renew_every
            && theirs.is_seen_stopped_by(ours)
        {
            Verdict::Refuse
        } else if rival.changed_at.elapsed() >= expiry {
            Verdict::Ignore
        } else if is_running && !is_earlier_attempt {
            Verdict::Refuse
        } else {
            Verdict::Wait
        }
    }
}
