//! Gathers what the page shows, each part with a limit, and fills in the template.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde::Serialize;

use crate::chart::Chart;
use crate::error::shown;
use crate::links::Links;
use crate::load::History;
use crate::summary::{Fault, Summary};
use crate::words::{self, Share, safe};

const MOST_FAULTS: usize = 1000;
const MOST_ROWS: usize = 50;

#[derive(Serialize)]
struct Page {
    source: String,
    headline: String,
    elapsed: String,
    notes: Vec<String>,
    shares: Vec<Share>,
    chart: Chart,
    kinds: Vec<(String, u64)>,
    hosts: Vec<(String, u64)>,
    faults: Vec<Row>,
    faults_left_out: usize,
    stragglers: Vec<(String, String)>,
    host_changes: Vec<(String, String)>,
}

#[derive(Serialize)]
struct Row {
    time: String,
    kind: String,
    summary: String,
    hosts: String,
    commit: Option<u64>,
    outcome: String,
    link: String,
    place: (f64, f64),
}

pub fn render(history: &History, summary: &Summary, to: &Path) -> Result<String, minijinja::Error> {
    let (chart, links) = (Chart::of(summary), Links::new(to, &history.path));
    let row = |fault: &Fault| Row {
        time: words::time(fault.time),
        kind: safe(fault.kind, 40),
        summary: safe(fault.summary, 400),
        hosts: words::names(fault.culprit_hosts),
        commit: fault.commit,
        outcome: safe(fault.outcome.unwrap_or_default(), 20),
        link: links.to(fault.report),
        place: chart.place(fault.time, fault.commit),
    };
    let changes = summary.host_changes.iter().rev().take(MOST_ROWS);
    let page = Page {
        source: shown(&history.path),
        headline: words::headline(summary),
        elapsed: words::seconds(summary.elapsed),
        notes: words::notes(summary),
        shares: words::shares(summary),
        kinds: words::ranking(&summary.kinds, MOST_ROWS),
        hosts: words::ranking(&summary.hosts, MOST_ROWS),
        faults: summary.faults.iter().rev().take(MOST_FAULTS).map(row).collect(),
        faults_left_out: summary.faults.len().saturating_sub(MOST_FAULTS),
        stragglers: (summary.stragglers.iter().rev().take(MOST_ROWS))
            .map(|found| (words::time(found.time), safe(found.summary, 400)))
            .collect(),
        host_changes: changes
            .map(|change| (words::time(change.time), words::host_change(change)))
            .collect(),
        chart,
    };
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.add_template("page.css", include_str!("../templates/page.css"))?;
    environment.render_str(include_str!("../templates/page.html"), Serde(page))
}
