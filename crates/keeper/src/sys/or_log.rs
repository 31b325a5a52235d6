//! Leaves a line in the log for an error that changes nothing.

use std::fmt::Display;

use rankwatch_core::types::text::secrets::mask;

pub trait OrLog {
    /// Drops the result. `attempt` completes the words "cannot ...".
    fn or_log(self, attempt: &str);
}

impl<T, E: Display> OrLog for Result<T, E> {
    fn or_log(self, attempt: &str) {
        if let Err(error) = self {
            tracing::debug!("cannot {attempt}: {}", mask(&error.to_string()));
        }
    }
}
