//! Finds what has gone wrong, and who is to blame.

pub(crate) mod auto_timeout;
pub(crate) mod case;
pub(crate) mod diagnose;
pub(crate) mod doubts;
pub mod journal;
pub(crate) mod judge;
pub mod links;
pub(crate) mod profile;
pub(crate) mod query;
pub(crate) mod slow_work;
pub(crate) mod steps;
pub mod stragglers;
pub(crate) mod tally;
pub(crate) mod verdict;
