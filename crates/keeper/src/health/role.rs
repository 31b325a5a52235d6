//! The parts of a host's check, each of which has a process of its own: a checker.

use std::ffi::OsString;

/// The first argument of a checker. It is no subcommand, since users have `rankwatch doctor`.
const MARK: &str = "--checker";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckerRole {
    /// Names the GPUs that are visible.
    List,
    /// Follows the GPU with this UUID through NVML, and lives from one check to the next.
    Watch(String),
    /// Runs the known-answer computation on the GPU with this UUID.
    Compute(String),
    /// Asks NVML whether the GPU with this UUID is throttled.
    Throttling(String),
    /// Runs the program and arguments of `--host-check`.
    Command(Vec<OsString>),
}

impl CheckerRole {
    pub(super) fn arguments(&self) -> Vec<OsString> {
        let (name, rest) = match self {
            Self::List => ("list", Vec::new()),
            Self::Watch(uuid) => ("watch", vec![uuid.into()]),
            Self::Compute(uuid) => ("compute", vec![uuid.into()]),
            Self::Throttling(uuid) => ("throttling", vec![uuid.into()]),
            Self::Command(words) => ("command", words.clone()),
        };
        [MARK.into(), name.into()].into_iter().chain(rest).collect()
    }

    /// `None` if these are not a checker's arguments.
    pub fn from_arguments(arguments: &[OsString]) -> Option<Self> {
        let [mark, name, rest @ ..] = arguments else { return None };
        match (mark == MARK, name.to_str()?, rest) {
            (true, "list", []) => Some(Self::List),
            (true, "watch", [uuid]) => Some(Self::Watch(uuid.to_str()?.to_owned())),
            (true, "compute", [uuid]) => Some(Self::Compute(uuid.to_str()?.to_owned())),
            (true, "throttling", [uuid]) => Some(Self::Throttling(uuid.to_str()?.to_owned())),
            (true, "command", words) => Some(Self::Command(words.to_vec())),
            _ => None,
        }
    }

    /// The subject of a sentence about it.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::List => "the search for GPUs".to_owned(),
            Self::Watch(uuid) | Self::Throttling(uuid) => format!("NVML's check of {uuid}"),
            Self::Compute(uuid) => format!("the computation on {uuid}"),
            Self::Command(_) => "the --host-check command".to_owned(),
        }
    }
}
