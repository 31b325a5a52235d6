//! What one part of a host's check has found.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Grade {
    Passed,
    /// It cannot be done here, which is common and says nothing of the hardware.
    Skipped,
    /// The user should hear of it, but it proves nothing.
    Warning,
    /// There is evidence of bad hardware, so the host is unhealthy.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub grade: Grade,
    /// A clause that names the GPU or the command, and not the host.
    pub text: String,
}

impl Finding {
    pub fn new(grade: Grade, text: impl Into<String>) -> Self {
        Self { grade, text: text.into() }
    }
}
