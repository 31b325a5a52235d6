//! The phrases that the screen and the page share.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwatch_core::types::duration;
use rankwatch_core::types::text::{clip, printable};

use crate::summary::{HostChange, Summary};

const MOST_NAMES: usize = 8;

/// Job text on one line, of bounded length, with nothing in it that steers a display.
pub fn safe(text: &str, most: usize) -> String {
    printable(&clip(text, most))
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn seconds(seconds: f64) -> String {
    duration::show(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// In UTC, because a history is read far from the hosts that wrote it.
pub fn time_as(format: &str, seconds: f64) -> String {
    let time = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
    time.strftime(format).to_string()
}

pub fn time(seconds: f64) -> String {
    time_as("%Y-%m-%d %H:%M:%S", seconds)
}

pub fn names(names: &[impl AsRef<str>]) -> String {
    let shown: Vec<_> = names.iter().take(MOST_NAMES).map(|name| safe(name.as_ref(), 80)).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The most frequent first.
pub fn ranking(tally: &BTreeMap<&str, u64>, most: usize) -> Vec<(String, u64)> {
    let mut ranking: Vec<_> = tally.iter().collect();
    ranking.sort_by_key(|(_, times)| std::cmp::Reverse(**times));
    ranking.into_iter().take(most).map(|(name, times)| (safe(name, 80), *times)).collect()
}

pub fn host_change(change: &HostChange) -> String {
    let sides = [(&change.left, "left"), (&change.joined, "joined")];
    let sides = sides.iter().filter(|(hosts, _)| !hosts.is_empty());
    sides.map(|(hosts, verb)| format!("{} {verb}", names(hosts))).collect::<Vec<_>>().join("; ")
}

pub fn headline(summary: &Summary) -> String {
    let (from, to) = summary.span();
    let requests = summary.requested_restarts.len() as u64;
    let counts = [
        Some(count(summary.jobs.len() as u64, "job")),
        summary.commit.map(|commit| count(commit, "commit")),
        Some(count(summary.saves, "save")),
        Some(count(summary.faults.len() as u64, "fault")),
        (requests > 0).then(|| count(requests, "requested restart")),
    ];
    let counts: Vec<_> = counts.into_iter().flatten().collect();
    format!("{}, from {} to {} UTC", counts.join(", "), time(from), time(to))
}

/// What the reader should know about the sums.
pub fn notes(summary: &Summary) -> Vec<String> {
    let last = summary.jobs.last().map(|last| match last.end {
        Some(end) => format!("The last job ended: {}.", safe(end, 40)),
        None => "The last job has no end on record: it still runs, or it vanished.".to_owned(),
    });
    let blind = summary.commit.is_none().then(|| {
        "No rankwatch.State was in use, so work that was done twice counts as goodput.".to_owned()
    });
    let torn = (summary.skipped_lines > 0)
        .then(|| format!("Skipped {}.", count(summary.skipped_lines, "damaged line")));
    [last, blind, torn].into_iter().flatten().collect()
}

#[derive(serde::Serialize)]
pub struct Share {
    pub cause: &'static str,
    pub meaning: &'static str,
    pub time: String,
    pub percent: String,
}

/// Goodput, and then each cause of lost time.
pub fn shares(summary: &Summary) -> Vec<Share> {
    let share = |(cause, spent): (&'static str, f64)| Share {
        cause,
        meaning: match cause {
            "goodput" => "training that the run has kept",
            "start" => "from a job's launch until it trains",
            "detection" => "from a fault until its verdict",
            "restart" => "from a verdict or a stop until training goes on",
            "redone" => "training that a fault undid",
            "commit" => "held up by commits and the last save",
            _ => "no job was running",
        },
        time: seconds(spent),
        percent: format!("{:.1}", 100.0 * spent / summary.elapsed.max(f64::MIN_POSITIVE)),
    };
    [("goodput", summary.goodput)].into_iter().chain(summary.badput).map(share).collect()
}
