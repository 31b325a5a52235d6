//! The phrases that the screen and the page share.

use std::path::Path;

use rankwatch_core::types::cause::Origin;
use rankwatch_core::types::incident::{Incident, Outcome, Replay};
use rankwatch_core::types::ranks::RankSet;
use rankwatch_core::types::text::{clip, printable};

/// Job text on one line, of bounded length, with nothing in it that steers a display.
pub fn safe(text: &str, most: usize) -> String {
    printable(&clip(text, most).replace('\t', "    "))
}

pub fn path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// Reads "1 rank" or "10,000 ranks".
pub fn count(number: u64, noun: &str) -> String {
    let mut digits = number.to_string();
    for comma in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(comma, ',');
    }
    format!("{digits} {noun}{}", if number == 1 { "" } else { "s" })
}

/// How many ranks there are, unless a glance at the set tells, or its own text does.
pub fn size(ranks: &RankSet) -> Option<String> {
    (ranks.len() > 8 && !ranks.to_string().ends_with(')')).then(|| count(ranks.len(), "rank"))
}

/// Reads "a, b and 3 more".
pub fn some_of(names: &[impl AsRef<str>], most: usize) -> String {
    let shown: Vec<_> = names.iter().take(most).map(|name| safe(name.as_ref(), 80)).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// In UTC, because a report is read far from the hosts that wrote it.
pub fn time(seconds: f64) -> String {
    match jiff::Timestamp::from_second(seconds as i64) {
        Ok(time) => time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string(),
        Err(_) => "an unknown time".to_owned(),
    }
}

/// Reads "rank 1 on node-4".
pub fn culprits(incident: &Incident, most_hosts: usize) -> String {
    match (incident.culprits.is_empty(), incident.culprit_hosts.as_slice()) {
        (true, _) => "unknown".to_owned(),
        (_, []) => incident.culprits.to_string(),
        (_, hosts) => format!("{} on {}", incident.culprits, some_of(hosts, most_hosts)),
    }
}

pub fn culprit_label(incident: &Incident) -> &'static str {
    if incident.culprits.len() > 1 { "Culprits" } else { "Culprit" }
}

pub fn origin(origin: Origin) -> &'static str {
    match origin {
        Origin::Compute => "compute",
        Origin::Collective => "collective",
        Origin::Unknown => "unknown",
    }
}

/// When in the run the fault came, and what followed. Each part has a label.
pub fn course(incident: &Incident) -> Vec<(&'static str, String)> {
    let commit = incident.commit.map(|commits| format!("after {}", count(commits, "commit")));
    let outcome = incident.outcome.map(|outcome| match outcome {
        Outcome::Continuing => "continuing, left to the script",
        Outcome::Restarting | Outcome::Ended => outcome.name(),
    });
    let replay = incident.replay.map(Replay::name);
    let parts = [
        ("When", commit),
        ("Outcome", outcome.map(str::to_owned)),
        ("Replay", replay.map(str::to_owned)),
    ];
    parts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

/// At most `most` lines of an error. A traceback ends with its message and a backend's error
/// starts with it, so the middle is what goes.
pub fn error_lines(error: &str, most: usize) -> Vec<String> {
    let lines: Vec<_> = error.trim().lines().collect();
    let shown = |lines: &[&str]| lines.iter().map(|line| safe(line, 1000)).collect::<Vec<_>>();
    if lines.len() <= most {
        return shown(&lines);
    }
    let (head, tail) = (most / 2, lines.len() - (most - 1) / 2);
    let gap = format!("... {} left out", count((tail - head) as u64, "line"));
    [shown(&lines[..head]), vec![gap], shown(&lines[tail..])].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_times_read_well() {
        let counts = [1, 999, 1000, 1_234_567].map(|number| count(number, "rank"));
        assert_eq!(counts, ["1 rank", "999 ranks", "1,000 ranks", "1,234,567 ranks"]);
        assert_eq!(time(1798185600.25), "2026-12-25 08:00:00 UTC");
        assert_eq!(time(1e300), "an unknown time");
    }

    #[test]
    fn a_long_error_keeps_both_ends() {
        assert_eq!(error_lines("a\nb\nc\nd\ne\n", 3), ["a", "... 3 lines left out", "e"]);
    }
}
