//! What a rank was doing at one moment.

use crate::types::call::Call;
use crate::types::cause::Exit;

/// A rank at one moment, kept because a fault changes it at once.
pub(super) struct Moment {
    pub now_doing: Doing,
    pub phase: Option<String>,
    pub calls: Vec<(Call, &'static str)>,
}

pub(super) enum Doing {
    Waiting(Call),
    /// The GPU is in a kernel of the script's, and has not reached this call, if there is one.
    Kernel(Option<Call>),
    Python,
    Frozen,
    Exiting,
    Ended(Exit),
}
