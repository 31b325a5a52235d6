//! Prints simulated cost and speed against the number of ranks. `benchmarks/scale.py` runs it.

#[path = "../tests/scale/fleet.rs"]
#[expect(dead_code, reason = "the tests also recover from a loss")]
mod fleet;
#[path = "../tests/scale/trials.rs"]
#[expect(dead_code, reason = "the tests have a further mishap")]
mod trials;

use fleet::Plan;
use trials::{Mishap, Response, Upkeep, faulty, healthy};

fn main() {
    let sizes = std::env::args().filter_map(|word| word.parse().ok());
    let loses_hosts = std::env::args().any(|word| word == "lost-hosts");
    let mishap = if loses_hosts { Mishap::DeathAndLoss } else { Mishap::Death };
    println!(
        "| Ranks | Links | Messages/s | Bytes/s | Core's heap | Hops | All told | Culprit named \
         | Replies | Received in the fault |\n|---|---|---|---|---|---|---|---|---|---|"
    );
    for world_size in sizes {
        let plan = Plan { world_size, host_groups: true, seed: 1, ..Plan::default() };
        let Upkeep { links, traffic: upkeep, memory } = healthy(plan.clone());
        let Response { hops, told, named, traffic } =
            faulty(Plan { charged: true, ..plan }, mishap);
        println!(
            "| {world_size} | {links} | {} | {} | {} KiB | {hops} | {:.1} ms | {} ms | {} | {} KiB |",
            upkeep.messages,
            upkeep.bytes,
            memory >> 10,
            told.as_secs_f64() * 1e3,
            named.as_millis(),
            traffic.replies,
            traffic.bytes >> 10,
        );
    }
}
