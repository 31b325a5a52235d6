//! Python stacks, and what a look at a worker finds.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// The text of the line, where the file could be read.
    #[serde(default)]
    pub source: Option<String>,
}

/// Innermost frame last.
pub type Stack = Vec<Frame>;

/// Whether a file belongs to Python, an installed package or rankwatch, and not to the user.
pub fn is_library(file: &str) -> bool {
    const PLACES: [&str; 5] =
        ["/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3", "/rankwatch/_"];
    file.starts_with("<frozen") || PLACES.iter().any(|place| file.contains(place))
}

/// The innermost frame of the user's own code, or else the innermost of all.
pub fn leading(stack: &[Frame]) -> Option<&Frame> {
    stack.iter().rfind(|frame| !is_library(&frame.file)).or(stack.last())
}

/// Reads " at train.py:88 in main", or nothing for an unknown stack.
pub fn at(stack: &[Frame]) -> String {
    leading(stack).map(|frame| format!(" at {frame}")).unwrap_or_default()
}

impl Frame {
    pub fn new(file: impl Into<String>, line: u32, function: impl Into<String>) -> Self {
        Self { file: file.into(), line, function: function.into(), source: None }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.file.rsplit('/').next().unwrap_or(&self.file);
        write!(f, "{name}:{}", self.line)?;
        if self.function == "<module>" { Ok(()) } else { write!(f, " in {}", self.function) }
    }
}

/// Where a worker is at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackSample {
    /// Of the thread that issues the collectives.
    pub stack: Stack,
    /// The exception whose `except` or `finally` block that thread is in.
    pub handling: Option<String>,
    /// It is proven that no other thread could make a call.
    pub alone: bool,
    /// The library that the thread is in, if it communicates past the hooks.
    pub inside: Option<String>,
    /// Such a library that is loaded, and whose kernels may be waiting for other ranks.
    pub foreign_kernels: Option<String>,
    pub gpu_is_busy: bool,
    /// Another thread, which may fetch ahead for this one, waits for a data loader.
    pub prefetches: bool,
    /// Stacks of the child processes, if a thread waits for a data loader.
    pub children: Vec<Stack>,
}
