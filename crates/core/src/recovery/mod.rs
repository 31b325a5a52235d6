//! What lets a job go on after a fault: commits, copies, saves and restarts.
//!
//! Each type owns its state and sends nothing. The node acts on what they return.

mod commits;
mod copies;
mod lag;
mod last_save;
mod preemption;
mod replays;
mod replicas;
mod request;
mod restarts;
mod saves;
mod standby;

pub use commits::{Commits, Snapshot};
pub use copies::{Copies, Pinned, candidates};
pub use lag::Offload;
pub use last_save::{LastSave, LastSaveStep};
pub use preemption::Preemption;
pub use replays::{Replays, Report};
pub use replicas::Replicas;
pub use request::Request;
pub use restarts::{MOST_OCCURRENCES, Restarts};
pub use saves::Saves;
pub use standby::Standby;
