//! `rankwatch run`: torchrun, with a keeper in place of each rank.

use std::ffi::OsString;

use crate::Next;
use crate::options::Options;

/// Tells the keepers that the launcher has already made the announcements.
pub const ANNOUNCED: &str = "_RANKWATCH_ANNOUNCED";

pub fn run(options: &Options, arguments: Vec<OsString>) -> Result<Next, String> {
    if arguments.is_empty() {
        return Err(
            "no script is given: try `rankwatch run --nproc-per-node 2 train.py`".to_owned()
        );
    }
    options.announce();
    let mut variables = options.variables();
    variables.push((ANNOUNCED.to_owned(), "1".into()));
    Ok(Next::Torchrun { variables, arguments })
}
