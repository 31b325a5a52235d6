use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::process::Command;

use super::lease::FOLDER;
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
        ..Lease::of_this_process("")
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

/// A keeper of the job `name`, whose hosts have regrouped from the job `predecessor`.
fn keeper(name: &str, predecessor: &str, port: u32) -> Lease {
    Lease { id: format!("{name}.{predecessor}.{port}"), ..job(port) }
}

#[test]
fn the_next_job_waits_for_the_survivors_and_not_for_the_lost_host() {
    for role in [Role::Holder, Role::Reader] {
        let folder = Scratch::new("survivors");
        let lost = Lease { stage: Some(Stage::Running), ..keeper("old", "", 1) };
        let lost = lost.write(&folder.0.join(FOLDER)).unwrap();
        let survivor = Lock::stand_in_with(&folder.0, keeper("old", "", 2), QUICK).unwrap();
        folder.await_stage(Stage::Saving);
        let (survivor, looks) = (RefCell::new(Some(survivor)), Cell::new(0));
        let leave_after_a_while = || match looks.replace(looks.get() + 1) {
            0 => {}
            1 => survivor.take().unwrap().leave_after_a_loss(),
            _ => panic!("it waits for the lost host"),
        };
        assert!(folder.apply(keeper("new", "", 3), role, leave_after_a_while).is_ok());
        assert!(survivor.borrow().is_none() && !lost.exists());
    }
}

#[test]
fn a_regrouped_job_takes_the_folder_at_once_and_the_cut_off_one_yields() {
    let folder = Scratch::new("regrouped");
    let jobs = || -> Vec<_> {
        Lease::list(&folder.0.join(FOLDER)).iter().map(|lease| lease.job().to_owned()).collect()
    };
    let mut cut_off = Renewal::new(&folder.0, keeper("old", "", 1), None, QUICK);
    cut_off.renew();
    let first_try = Lease { stage: Some(Stage::Saving), ..keeper("first", "old", 2) };
    first_try.write(&folder.0.join(FOLDER)).unwrap();

    let regrouped = folder.hold(keeper("second", "old", 3));
    cut_off.renew();
    assert!(jobs().iter().all(|job| job == "second"));
    assert!(folder.apply(keeper("other", "unrelated", 4), Role::Holder, || {}).is_err());
    drop(regrouped);
    cut_off.renew();
    assert_eq!(jobs(), ["old"]);
}

#[test]
fn a_job_that_regroups_from_disk_waits_only_briefly_for_a_silent_lease() {
    let folder = Scratch::new("from-disk");
    let lost = Lease { stage: Some(Stage::Running), ..keeper("old", "", 1) };
    let lost = lost.write(&folder.0.join(FOLDER)).unwrap();
    let mut applicant = Applicant::new(keeper("new", "", 2), Role::Holder, QUICK);
    applicant.is_regrouped = true;
    let looks = Cell::new(0);
    let lock = applicant.await_turn(&folder.0, || looks.set(looks.get() + 1));
    assert!(lock.unwrap().is_some() && looks.get() == 1 && !lost.exists());
}
