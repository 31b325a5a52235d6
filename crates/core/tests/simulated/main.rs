//! Whole jobs in simulated time, with a real `Node` for each rank.
//!
//! A [`program`] says what each rank does. The [`world`] runs it on [`worker`]s and a model of
//! the [`backend`]s, and the [`cluster`] adds the keepers and their links.

mod auto_timeout;
mod backend;
mod cluster;
mod directed;
mod fuzz;
mod generate;
mod gpu_slots;
mod lag;
mod lost_hosts;
mod network;
mod plant;
mod program;
mod property;
mod restart_limits;
mod restart_replays;
mod restart_requests;
mod restarts;
mod snapshots;
mod storage;
mod stragglers;
mod swaps;
mod worker;
mod world;
