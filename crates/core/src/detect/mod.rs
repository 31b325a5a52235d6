//! Finds what has gone wrong, and who is to blame.

pub mod diagnose;
pub mod doubts;
pub mod journal;
pub mod judge;
pub mod links;
pub mod query;
pub mod tally;
pub mod verdict;
