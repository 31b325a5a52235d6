//! What acts on the keeper's orders: the watchdog thread, and the cancel of every backend.

pub(crate) mod cancel;
mod stuck;
pub mod watchdog;
