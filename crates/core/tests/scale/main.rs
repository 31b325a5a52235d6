//! How cost and speed grow with the number of ranks.
//!
//! The largest job takes minutes: `cargo test --release -p rankwatch-core --test scale -- --ignored`.

mod fleet;
mod trials;

use std::time::Duration;

use fleet::{Fleet, Plan};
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
