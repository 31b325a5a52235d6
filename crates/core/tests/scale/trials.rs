//! What is measured on a [`Fleet`], for the tests and the benchmark.

use std::time::Duration;

use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::ranks::RankSet;

use crate::fleet::{Fleet, Plan, Traffic};

const SECOND: Duration = Duration::from_secs(1);
const WARM_UP: Duration = Duration::from_millis(260);
/// The default only adds heartbeats to simulate.
pub const UNREACHABLE: Duration = Duration::from_secs(2);

/// Each figure is that of the keeper for which it is greatest.
#[derive(Debug)]
pub struct Upkeep {
    pub links: u32,
    /// In one second.
    pub traffic: Traffic,
    pub memory: u64,
}

pub fn healthy(plan: Plan) -> Upkeep {
    let mut fleet = Fleet::new(plan);
    fleet.run_for(WARM_UP);
    fleet.take_peak_traffic();
    fleet.run_for(SECOND);
    assert!(fleet.survivors().all(|keeper| keeper.told_at.is_none()));
    let links = fleet.survivors().map(|keeper| keeper.links).max().unwrap();
    Upkeep { links, traffic: fleet.take_peak_traffic(), memory: fleet.into_peak_memory() }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Death,
    /// A worker dies just as one host in a hundred vanishes.
    DeathAndLoss,
    Loss,
}

/// Times count from the mishap, until the last survivor.
#[derive(Debug)]
pub struct Response {
    pub hops: u32,
    pub told: Duration,
    pub named: Duration,
    pub traffic: Traffic,
}

/// Checks that every survivor is told, and that the verdict is right and has everyone's evidence.
pub fn faulty(plan: Plan, mishap: Mishap) -> Response {
    let everyone = RankSet::all(plan.world_size);
    let config = JobConfig { unreachable: Some(UNREACHABLE), ..JobConfig::default() };
    let mut fleet = Fleet::new(Plan { config, ..plan });
    fleet.run_for(WARM_UP);
    fleet.take_peak_traffic();
    let start = fleet.now;
    let lost = if mishap == Mishap::Death { RankSet::default() } else { fleet.lose_hosts() };
    let expected = match mishap {
        Mishap::Loss => ("unreachable", lost.clone()),
        _ => ("died", RankSet::one(fleet.kill_a_worker())),
    };
    let named = fleet.run_to_verdict() - start;

    let Incident { kind, culprits, culprit_hosts, cohorts, .. } = fleet.incident.take().unwrap();
    assert_eq!((kind.as_str(), culprits), expected);
    assert_eq!(culprit_hosts.len() as u64, expected.1.len().div_ceil(8));
    assert!(cohorts.len() <= 4, "{cohorts:?}");
    let seen = cohorts.iter().filter(|cohort| !cohort.stack.is_empty()).map(|cohort| &cohort.ranks);
    assert_eq!(seen.collect::<RankSet>(), everyone - &lost);

    let told = fleet.survivors().map(|keeper| keeper.told_at.expect("a rank was not told"));
    let told = told.max().unwrap() - start;
    let hops = fleet.survivors().filter_map(|keeper| keeper.hops).max().unwrap();
    Response { hops, told, named, traffic: fleet.take_peak_traffic() }
}
