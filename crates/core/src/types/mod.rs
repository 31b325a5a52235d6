//! The plain values that everything else speaks of.

pub mod call;
pub mod cause;
pub mod commit;
pub mod config;
pub mod duration;
pub mod formations;
pub mod health;
pub(crate) mod idle;
pub mod incident;
pub mod ranks;
pub mod replicas;
pub mod stack;
pub mod text;
pub(crate) mod timers;
