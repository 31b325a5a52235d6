//! Who is to blame, as pure functions of a view. A claim is proven, or it is not made.

mod arrival;
pub mod chain;
pub mod deadlock;
pub mod in_flight;
pub mod left;
pub mod liveness;
pub mod mismatch;
pub mod origin;
pub mod stall;
pub mod taint;
