//! How cost and speed grow with the number of ranks.
//!
//! The largest job takes minutes: `cargo test --release -p rankwatch-core --test scale -- --ignored`.

mod fleet;
mod trials;

use std::time::Duration;

use fleet::{Fleet, Plan};
use rankwatch_core::protocol::peer_message::{Regroup, RegroupReason};
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::ranks::RankSet;
use trials::{Mishap, UNREACHABLE, faulty, healthy};

const SECOND: Duration = Duration::from_secs(1);

fn plan(world_size: u32) -> Plan {
    Plan { world_size, host_groups: true, seed: 1, ..Plan::default() }
}

#[test]
fn squaring_the_size_of_a_healthy_job_little_more_than_doubles_a_keepers_costs() {
    let (small, large) = (healthy(plan(48)), healthy(plan(48 * 48)));
    let costs = |upkeep: &trials::Upkeep| {
        [upkeep.links.into(), upkeep.traffic.messages, upkeep.traffic.bytes, upkeep.memory]
            .map(|cost| cost as f64)
    };
    for (before, after) in costs(&small).into_iter().zip(costs(&large)) {
        assert!(0.0 < before && after <= 2.25 * before, "{small:?} {large:?}");
    }
}

#[test]
fn hosts_that_join_in_any_order_do_not_all_run_queries() {
    let mut fleet = Fleet::new(Plan { joining: 10 * SECOND, ..plan(4096) });
    fleet.run_for(SECOND);
    let links = fleet.survivors().map(|keeper| keeper.links).max().unwrap();
    let load = fleet.take_peak_traffic().messages / u64::from(links);
    // Four heartbeats, and a request and a query for each query: five, and twenty saved up.
    assert!(load <= 4 + 2 * (5 + 20), "{load} messages a link in one second");
}

fn check(plan: Plan, mishap: Mishap) {
    let bits = plan.world_size.ilog2() + 1;
    let response = faulty(plan, mishap);
    println!("{mishap:?}: {response:?}");
    let limit = if mishap == Mishap::Loss { UNREACHABLE + SECOND } else { 2 * SECOND };
    assert!(response.hops <= bits && response.told < response.named && response.named <= limit);
    // At most one merged reply from each neighbour, in each of a few queries.
    assert!(response.traffic.replies <= u64::from(2 * bits * 8));
}

#[test]
fn all_are_told_in_few_hops_and_the_culprit_is_named() {
    for mishap in [Mishap::Death, Mishap::DeathAndLoss, Mishap::Loss] {
        check(plan(1000), mishap);
    }
}

#[test]
#[ignore = "takes minutes and gigabytes"]
fn a_death_among_100_000_ranks_is_named_in_time_though_hosts_vanish() {
    check(plan(100_000), Mishap::DeathAndLoss);
}

/// With `both_holders`, rank 0's holder is lost as well.
fn check_recovery(world_size: u32, both_holders: bool) {
    let unreachable = Some(UNREACHABLE);
    let config = JobConfig { unreachable, elastic: true, restarts: 1, ..JobConfig::default() };
    let mut fleet = Fleet::new(Plan { config, ..plan(world_size) });
    fleet.run_for(SECOND / 20);
    let commit_id = fleet.commit();
    fleet.run_for(SECOND / 20);
    let mut leaving = fleet.lose_hosts_but_not_their_holders();
    if both_holders {
        leaving |= &fleet.holders_of(&RankSet::one(0));
        fleet.lose(&leaving);
    }
    fleet.run_to_verdict();
    fleet.end_workers();
    fleet.run_for(SECOND / 10);
    let (reason, commit_id) = (RegroupReason::Lost, (!both_holders).then_some(commit_id));
    let expected =
        Regroup { reason, leaving, suspects: RankSet::default(), commit_id, restarts_used: 1 };
    fleet.survivors().for_each(|keeper| assert_eq!(keeper.regroup.as_deref(), Some(&expected)));
}

#[test]
fn the_survivors_hold_a_whole_commit_unless_both_holders_of_a_rank_are_lost() {
    check_recovery(400, false);
    check_recovery(400, true);
}

#[test]
#[ignore = "takes minutes and gigabytes"]
fn the_survivors_among_100_000_ranks_hold_a_whole_commit() {
    check_recovery(100_000, false);
}
