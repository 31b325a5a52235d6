use std::cell::{Cell, RefCell};
use std::process::Command;

use super::turn::Applicant;
use super::*;

const QUICK: Timing = Timing {
    renew_every: Duration::from_millis(20),
    expiry: Duration::from_secs(600),
    handover: Duration::from_secs(600),
};

struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("rankwatch-lock-{name}-{}", std::process::id())))
    }

    fn apply(
        &self,
        lease: Lease,
        role: Role,
        meanwhile: impl Fn(),
    ) -> Result<Option<Lock>, String> {
        Applicant::new(lease, role, QUICK).await_turn(&self.0, meanwhile)
    }

    fn hold(&self, lease: Lease) -> Lock {
        self.apply(lease, Role::Holder, || panic!("it has to wait")).unwrap().unwrap()
    }

    fn await_stage(&self, stage: Stage) {
        while Lease::list(&self.0.join(FOLDER)).last().and_then(|lease| lease.stage) != Some(stage)
        {
            std::thread::yield_now();
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A job on a host of its own.
fn job(port: u32) -> Lease {
    let name = format!("node{port}");
    Lease {
        id: name.clone(),
        host: name.clone(),
        machine: name,
        port: Some(port),
        run: String::new(),
        ..Lease::of_this_process()
    }
}

#[test]
fn a_running_job_keeps_others_out_but_not_its_own_ranks() {
    let folder = Scratch::new("running");
    let lock = folder.hold(job(1));
    for role in [Role::Holder, Role::EarlyReader] {
        let refusal = folder.apply(job(2), role, || {}).err().unwrap();
        assert!(refusal.contains("in use") && refusal.contains("node1"), "{refusal}");
    }
    let own_rank = Lease { port: Some(1), ..job(3) };
    assert!(folder.apply(own_rank, Role::EarlyReader, || panic!("it has to wait")).is_ok());
    drop(lock);
    assert!(!folder.0.exists());
}

#[test]
fn a_job_that_is_saving_and_an_earlier_attempt_are_waited_for() {
    let cases = [
        (Stage::Saving, Role::Holder, ""),
        (Stage::Saving, Role::Reader, ""),
        (Stage::Running, Role::Holder, "run"),
    ];
    for (stage, role, run) in cases {
        let folder = Scratch::new("ending");
        let mut lock = folder.hold(Lease { run: run.to_owned(), ..job(1) });
        lock.tell(stage, None);
        folder.await_stage(stage);
        let (lock, looks) = (RefCell::new(Some(lock)), Cell::new(0));
        let leave_after_a_while = || {
            if looks.replace(looks.get() + 1) == 2 {
                lock.take();
            }
        };
        let next = Lease { run: run.to_owned(), ..job(2) };
        assert!(folder.apply(next, role, leave_after_a_while).is_ok());
        assert!(lock.borrow().is_none());
    }
}

#[test]
fn a_dead_jobs_lease_is_taken_over() {
    let folder = Scratch::new("dead");
    let leases = folder.0.join(FOLDER);
    let mut child = Command::new("true").spawn().unwrap();
    child.wait().unwrap();
    let keeper = Pid::from_raw(child.id() as i32);
    let dead = Lease { id: "dead".to_owned(), keeper, stage: Some(Stage::Running), ..job(1) };

    let path = dead.write(&leases).unwrap();
    drop(folder.hold(job(1)));
    assert!(!path.exists(), "its own host sees at once that it is dead");

    dead.write(&leases).unwrap();
    let timing = Timing { expiry: Duration::from_millis(300), ..QUICK };
    let waited = Cell::new(false);
    let lock =
        Applicant::new(job(2), Role::Holder, timing).await_turn(&folder.0, || waited.set(true));
    assert!(lock.unwrap().is_some() && waited.get() && !path.exists());
}

#[test]
fn of_jobs_that_start_together_one_gets_the_folder() {
    let folder = Scratch::new("together");
    let start = std::sync::Barrier::new(8);
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let apply = |port| {
            let (folder, start) = (&folder, &start);
            scope.spawn(move || {
                start.wait();
                folder.apply(job(port), Role::Holder, || {})
            })
        };
        let threads: Vec<_> = (0..8).map(apply).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1);
}
