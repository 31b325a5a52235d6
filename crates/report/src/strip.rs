//! Draws where in the job a set of ranks lies, in the same few bytes at any size.

use rankwatch_core::types::ranks::RankSet;
use serde::Serialize;

/// Few enough that a single rank stays visible.
const MOST_SLOTS: u64 = 80;

#[derive(Serialize)]
pub struct Strip {
    slots: u64,
    /// An SVG path of height 1 over the slots that hold any of the ranks.
    path: String,
}

pub fn strip(ranks: &RankSet, world_size: u32) -> Strip {
    let world = u64::from(world_size).max(1);
    let slots = world.min(MOST_SLOTS);
    let mut filled: Vec<_> = ranks.iter().map(|rank| u64::from(rank) * slots / world).collect();
    filled.dedup();
    filled.retain(|slot| *slot < slots);
    let runs = filled.chunk_by(|a, b| a + 1 == *b);
    let path = runs.map(|run| format!("M{} 0h{1}v1h-{1}z", run[0], run.len())).collect();
    Strip { slots, path }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_rank_in_ten_thousand_fills_a_slot() {
        assert_eq!(strip(&RankSet::one(9999), 10_000).path, "M79 0h1v1h-1z");
        assert_eq!(strip(&RankSet::all(10_000), 10_000).path, "M0 0h80v1h-80z");
        assert_eq!(strip(&RankSet::one(5), 0).path, "");
    }
}
