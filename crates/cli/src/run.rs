//! `rankwatch run`: torchrun, with a keeper in place of each rank.

use std::ffi::OsString;
use std::time::Duration;

use crate::Next;
use crate::options::Options;

/// Tells the keepers that the launcher has already made the announcements.
pub const ANNOUNCED: &str = "_RANKWATCH_ANNOUNCED";

/// Tells the launcher for how many seconds the other ranks may outlive a killed keeper.
const HOLD: &str = "_RANKWATCH_HOLD";
/// After the grace come SIGTERM, SIGKILL and the report.
const LAST_STEPS: f64 = 8.0;

/// Tells the launcher that it may go on with other hosts: how many restarts there are, and for
/// how many seconds it waits for a host or a store then.
const REGROUPING: &str = "_RANKWATCH_REGROUPING";
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(options: &Options, arguments: Vec<OsString>) -> Result<Next, String> {
    if arguments.is_empty() {
        return Err(
            "no script is given: try `rankwatch run --nproc-per-node 2 train.py`".to_owned()
        );
    }
    options.state_dir()?;
    options.announce(!arguments.iter().any(|word| word == "--no-python" || word == "--no_python"));
    let mut variables = options.variables();
    variables.push((ANNOUNCED.to_owned(), "1".into()));
    let config = options.config();
    let grace = config.grace.map_or(f64::INFINITY, |grace| grace.as_secs_f64());
    let hold = if config.policy.intervenes() { grace + LAST_STEPS } else { 0.0 };
    variables.push((HOLD.to_owned(), hold.to_string().into()));
    if config.policy.intervenes() {
        let timeout = config.unreachable.unwrap_or(LONGEST_TIMEOUT);
        let timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT).as_secs_f64();
        variables.push((REGROUPING.to_owned(), format!("{} {timeout}", config.restarts).into()));
    }
    Ok(Next::Torchrun { variables, arguments })
}
