//! The checks of a GPU. They run in processes of their own, since the driver may hang them.

mod known_answer;
mod throttling;
mod watch;

use rankwatch_core::types::health::{Finding, Grade};

use super::driver;

pub use known_answer::compute;
pub use throttling::throttling;
pub use watch::Watch;

/// If this passes, its text is the UUIDs of the visible GPUs, with spaces between them.
pub fn list() -> Finding {
    if let Err(code) = driver::start() {
        return Finding::new(Grade::Skipped, format!("no GPU is checked: {}", driver::why(code)));
    }
    let uuids: Vec<_> = driver::devices().filter_map(driver::uuid).collect();
    Finding::new(Grade::Passed, uuids.join(" "))
}
