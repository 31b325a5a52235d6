//! Finds variables that are meant for rankwatch, and that it does not read.

use std::env;

use clap::Args;

use super::Options;

/// So many wrong letters still make a name a slip of the pen, whatever its prefix.
const SLIP: usize = 2;

/// A sentence for each. None shows a value, which may be a secret.
pub fn variables() -> Vec<String> {
    let options = Options::augment_args(clap::Command::new(""));
    let known = options.get_arguments().filter_map(|option| option.get_env()?.to_str());
    let known: Vec<_> = known.chain(["RANKWATCH_TOKEN", "RANKWATCH_LOG"]).collect();
    let mut sentences = Vec::new();
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if value.is_empty() || known.contains(&&*name) || is_from_kubernetes(&name, &value) {
            continue;
        }
        let upper = name.to_ascii_uppercase();
        let distances = known.iter().map(|other| (strsim::osa_distance(&upper, other), other));
        if let Some((distance, nearest)) = distances.min()
            && (upper.starts_with("RANKWATCH_") || distance <= SLIP)
        {
            sentences.push(format!(
                "{name} is not a variable of rankwatch, and has no effect: the nearest is {nearest}"
            ));
        }
    }
    sentences.sort();
    sentences
}

/// Each pod gets such variables for every service, and one may have rankwatch in its name.
fn is_from_kubernetes(name: &str, value: &str) -> bool {
    let is_of_a_port =
        name.contains("_PORT") && (name.contains("_TCP") || value.starts_with("tcp://"));
    is_of_a_port || name.ends_with("_SERVICE_HOST") || name.contains("_SERVICE_PORT")
}
