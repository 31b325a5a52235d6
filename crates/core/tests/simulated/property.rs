//! Random programs, judged against what becomes of them when nothing watches.
//!
//! `SEED=17 cargo test -p rankwatch-core --test simulated random` runs one of them, and
//! `SEED=0..500000` a range.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rankwatch_core::types::call::Progress;
use rankwatch_core::types::cause::{Cause, Claim, Exit};
use rankwatch_core::types::ranks::{Rank, RankSet};

use crate::cluster::Cluster;
use crate::generate::Generator;
use crate::plant::{Flaw, SEGFAULT};
use crate::program::{Program, ms};
use crate::world::{Truth, World};

const PROGRAMS: u64 = 10_000;
/// How soon a fault is raised once the records prove it.
const PROMPTLY: Duration = ms(2000);
/// How many failures are printed with their programs.
const SHOWN: usize = 3;

struct Trial {
    program: Program,
    planted: Option<(Flaw, Rank)>,
    truth: Truth,
    /// An idle thread, or calls without numbers, may leave a cycle to the timeout.
    unprovable: bool,
}

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(complaint()) }
}

impl Trial {
    fn new(seed: u64) -> Self {
        let mut generator = Generator::new(seed);
        let healthy = World::new(&generator.program).run_unwatched();
        assert!(!healthy.hangs && healthy.diverged_at.is_none(), "seed {seed} is not correct");
        let flaw = generator.rng.choice(Flaw::ALL).filter(|_| !generator.one_in(4));
        let planted = flaw.and_then(|flaw| Some((flaw, generator.plant(flaw)?)));
        let idle_thread = generator.one_in(10);
        let stuck = matches!(planted, Some((Flaw::Stuck | Flaw::EndlessKernel, _)));
        let unprovable = idle_thread || generator.uses_any_source();
        let timed = stuck || unprovable || (planted.is_none() && generator.rng.bool());
        let mut program = generator.program;
        program.scripts.iter_mut().for_each(|script| script.idle_thread = idle_thread);
        let truth = World::new(&program).run_unwatched();
        // No wait for a rank that is only slow lasts this long.
        program.config.timeout = timed.then_some(Some(truth.still_at + ms(300)));
        Self { program, planted, truth, unprovable }
    }

    /// Whether anything goes wrong that a keeper can see.
    fn is_faulty(&self) -> bool {
        let died = matches!(self.planted, Some((Flaw::Death, _)));
        died || self.truth.hangs || self.truth.diverged_at.is_some()
    }

    /// Returns the kind of the incident, or "none".
    fn run(&self, seed: u64) -> Result<String, String> {
        let timeout = self.program.config.timeout.flatten();
        let proven_at =
            self.truth.diverged_at.unwrap_or(self.truth.still_at + timeout.unwrap_or_default());
        let mut cluster = Cluster::new(&self.program, seed);
        let linked_at = seed.is_multiple_of(4).then_some(ms(seed % 250));
        if let Some(at) = linked_at {
            cluster.link_late((seed / 4) as Rank % self.program.world_size(), at);
        }
        cluster.run_until(proven_at + ms(6000));
        let exits = cluster.exits();
        // A call that a member never makes can finish on the others by luck, and is still wrong.
        let left = matches!(cluster.first_claim, Some(Claim { cause: Cause::Left { .. }, .. }));
        let Some((flaw, rank)) = self.planted.filter(|_| self.is_faulty() || left) else {
            require(cluster.first_claim.is_none(), || {
                format!("false alarm: {:?}", cluster.first_claim)
            })?;
            require(cluster.warnings.is_empty(), || format!("warned: {:?}", cluster.warnings))?;
            let succeeded = exits.iter().all(|exit| *exit == Some(Exit::SUCCESS));
            return require(succeeded, || format!("exits: {exits:?}")).map(|()| "none".into());
        };
        let Some((heard_at, _)) = cluster.first_fault() else {
            return self.excuse_silence(&cluster, flaw, rank);
        };
        let due = proven_at + linked_at.unwrap_or_default() + PROMPTLY;
        require(*heard_at <= due, || format!("late: at {heard_at:?}"))?;
        for claim in [&cluster.first_claim, &cluster.last_claim] {
            let right = claim.as_ref().is_some_and(|claim| self.is_right(claim, flaw, rank));
            require(right, || format!("wrong: {claim:?}"))?;
        }
        for (other, keeper) in (0..).zip(&cluster.keepers) {
            let expected =
                if (flaw, rank) == (Flaw::Death, other) { SEGFAULT } else { Exit::Status(1) };
            require(exits[other as usize] == Some(expected), || format!("exits: {exits:?}"))?;
            require(keeper.faults_told.len() == 1, || {
                format!("faults_told: {:?}", keeper.faults_told)
            })?;
        }
        let hosts = exits.len().div_ceil(2);
        // A keeper with no link yet cannot know that another speaks for its host.
        let speakers = hosts..=hosts + usize::from(linked_at.is_some());
        require(speakers.contains(&cluster.announced.len()), || {
            format!("announced: {:?}", cluster.announced)
        })?;
        let incident = &cluster.announced[0];
        let in_cohorts: u64 = incident.cohorts.iter().map(|cohort| cohort.ranks.len()).sum();
        require(in_cohorts == exits.len() as u64, || format!("cohorts: {incident:?}"))?;
        let own = incident.cohorts.iter().find(|cohort| cohort.ranks.contains(rank));
        let doing = own.map_or("", |cohort| &cohort.doing);
        let records = &cluster.world.workers[rank as usize].records;
        let in_a_call = records.iter().any(|record| {
            matches!(
                record.status.progress,
                Progress::Calling | Progress::Running | Progress::Failed
            )
        });
        let told_apart = match flaw {
            Flaw::Stuck => !doing.contains("GPU kernel"),
            // It may have a call running on another stream, or on Gloo, as well.
            Flaw::EndlessKernel => doing.contains("GPU kernel") || in_a_call,
            _ => true,
        };
        require(told_apart, || format!("doing: {doing}")).map(|()| incident.kind.clone())
    }

    /// A stuck rank that nobody waits for is no fault.
    fn excuse_silence(&self, cluster: &Cluster, flaw: Flaw, rank: Rank) -> Result<String, String> {
        let mut workers = (0..).zip(&cluster.world.workers);
        let unneeded = workers.all(|(other, worker)| other == rank || worker.exit.is_some());
        let stuck = matches!(flaw, Flaw::Stuck | Flaw::EndlessKernel);
        require(stuck && unneeded, || "missed:".into()).map(|()| "none".into())
    }

    fn is_right(&self, claim: &Claim, flaw: Flaw, rank: Rank) -> bool {
        let (blamed, only) = (claim.culprits.contains(rank), claim.culprits == RankSet::one(rank));
        let miscounts = matches!(flaw, Flaw::Skip | Flaw::Extra);
        let leaves = matches!(flaw, Flaw::EarlyExit | Flaw::EarlyDestroy);
        match (&claim.cause, flaw) {
            (Cause::Died { .. }, Flaw::Death) => only,
            (Cause::Timeout { .. }, Flaw::Stuck | Flaw::EndlessKernel) => only,
            (Cause::Stall { .. }, Flaw::Stuck) => only,
            (_, Flaw::Death | Flaw::Stuck | Flaw::EndlessKernel) => false,
            (Cause::Mismatch { sides, .. }, _) => {
                let own = sides.iter().find(|(_, ranks)| ranks.contains(rank));
                blamed || own.is_some_and(|(_, ranks)| ranks.len() > 1)
            }
            (Cause::Deadlock(steps), _) => steps
                .iter()
                .any(|(_, waiting, awaited)| waiting.contains(rank) || awaited.contains(rank)),
            // One call too many looks just like the others leaving too early.
            (Cause::Left { waiting, .. }, Flaw::Extra) => blamed || waiting.contains(rank),
            (Cause::Left { .. }, _) => {
                blamed && (miscounts || leaves || self.truth.diverged_at.is_some())
            }
            (Cause::Timeout { late, .. }, _) => self.unprovable && !late.is_empty(),
            _ => false,
        }
    }
}

pub fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SEED").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SEED is a number or a range");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// For each seed, the kind of fault that was found or what was wrong.
fn run_on_all_cores(seeds: Range<u64>) -> BTreeMap<u64, Result<String, String>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let run = |seed| {
        let result = catch_unwind(AssertUnwindSafe(|| Trial::new(seed).run(seed)));
        (seed, result.unwrap_or_else(|_| Err("panic".into())))
    };
    std::thread::scope(|scope| {
        let shares = (0..cores).map(|core| seeds.clone().skip(core).step_by(cores));
        let threads = shares.map(|share| scope.spawn(move || Vec::from_iter(share.map(run))));
        Vec::from_iter(threads).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn random_programs_raise_no_false_alarm_and_name_the_planted_rank() {
    let mut kinds = BTreeMap::<String, u32>::new();
    let mut flaws = BTreeMap::<Flaw, u32>::new();
    let mut failures = 0;
    for (seed, result) in run_on_all_cores(chosen_seeds().unwrap_or(0..PROGRAMS)) {
        let trial = Trial::new(seed);
        match result {
            Ok(kind) => {
                if let Some((flaw, _)) = trial.planted.filter(|_| kind != "none") {
                    *flaws.entry(flaw).or_default() += 1;
                }
                let backend = if trial.program.group(0).on_gpu { "NCCL" } else { "Gloo" };
                let silently =
                    if kind == "mismatch" && !trial.truth.hangs { ", silent" } else { "" };
                *kinds.entry(format!("{kind} on {backend}{silently}")).or_default() += 1;
            }
            Err(complaint) => {
                failures += 1;
                println!("seed {seed}, planted {:?}: {complaint}", trial.planted);
                if failures <= SHOWN {
                    println!("{:?}\n{}", trial.truth, trial.program);
                }
            }
        }
    }
    println!("{kinds:#?}\n{flaws:#?}");
    assert_eq!(failures, 0, "programs failed");
    if chosen_seeds().is_none() {
        assert!(Flaw::ALL.iter().all(|flaw| flaws.get(flaw) >= Some(&100)), "a flaw is rare");
        // A stuck rank is a stall only if nobody is in a call, which these programs seldom reach.
        kinds.retain(|kind, _| !kind.starts_with("stall"));
        // Six kinds and the silent mismatch, on both backends.
        assert!(kinds.len() == 14 && kinds.values().all(|count| *count >= 100), "a kind is rare");
    }
}
