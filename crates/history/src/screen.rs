//! Lays a summary out for a terminal.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::shown;
use crate::summary::Summary;
use crate::words::{self, Share, safe};

const MOST_ROWS: usize = 10;

pub fn render(summary: &Summary, page: Option<&Path>) -> String {
    let mut lines = vec![words::headline(summary), String::new()];
    lines.push(format!("{:15}{:>9}", "Elapsed", words::seconds(summary.elapsed)));
    for Share { cause, meaning, time, percent } in words::shares(summary) {
        lines.push(format!("  {cause:13}{time:>9}{percent:>7}%  {meaning}"));
    }
    let faults = summary.faults.iter().rev().map(|fault| {
        let outcome = fault.outcome.map(|outcome| format!(" ({})", safe(outcome, 20)));
        let (kind, what) = (safe(fault.kind, 40), safe(fault.summary, 120));
        format!("{}  {kind}{}: {what}", words::time(fault.time), outcome.unwrap_or_default())
    });
    let changes = summary.host_changes.iter().rev();
    let changes = changes
        .map(|change| format!("{}  {}", words::time(change.time), words::host_change(change)));
    section(&mut lines, "Faults by kind", summary.kinds.len(), tally(&summary.kinds));
    section(&mut lines, "Faults by host", summary.hosts.len(), tally(&summary.hosts));
    section(&mut lines, "Faults, the newest first", summary.faults.len(), faults);
    let stragglers = summary.stragglers.iter().rev();
    let stragglers = stragglers
        .map(|found| format!("{}  {}", words::time(found.time), safe(found.summary, 400)));
    section(&mut lines, "Stragglers, the newest first", summary.stragglers.len(), stragglers);
    section(&mut lines, "Hosts, the newest change first", summary.host_changes.len(), changes);
    lines.push(String::new());
    lines.extend(words::notes(summary));
    lines.extend(page.map(|page| format!("Page: {}", shown(page))));
    lines.join("\n") + "\n"
}

fn tally(tally: &BTreeMap<&str, u64>) -> impl Iterator<Item = String> {
    let ranking = words::ranking(tally, MOST_ROWS);
    ranking.into_iter().map(|(name, times)| format!("{times:4}  {name}"))
}

fn section(lines: &mut Vec<String>, title: &str, count: usize, rows: impl Iterator<Item = String>) {
    if count > 0 {
        lines.extend([String::new(), title.to_owned()]);
        lines.extend(rows.take(MOST_ROWS).map(|row| format!("  {row}")));
    }
    if count > MOST_ROWS {
        lines.push(format!("  and {} more, which --json shows", count - MOST_ROWS));
    }
}
