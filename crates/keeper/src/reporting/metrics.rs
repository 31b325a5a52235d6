//! Puts the job's figures into Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::{CounterVec, Gauge, Opts, Registry, Result, TextEncoder};
use rankwatch_core::node::Figures;
use rankwatch_core::types::ranks::Rank;

/// These are served from the start: `increase()` misses the fault with which a series begins.
const KINDS: [&str; 15] = [
    "comm_error",
    "cuda_error",
    "deadlock",
    "declared",
    "died",
    "diverged",
    "exception",
    "left",
    "mismatch",
    "non_finite",
    "stall",
    "timeout",
    "unhealthy",
    "unreachable",
    "unresponsive",
];

pub struct Metrics {
    pub figures: Figures,
    /// The seconds that each rank has spent in collectives.
    pub waits: BTreeMap<Rank, f64>,
}

#[derive(Default)]
struct Page(Registry);

impl Page {
    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let counters = CounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counters.clone()))?;
        Ok(counters)
    }

    fn counter(&self, name: &str, help: &str, value: f64) -> Result<()> {
        self.counters(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(value);
        Ok(())
    }

    /// What is not known is left out, since any number would be wrong.
    fn gauge(&self, name: &str, help: &str, value: Option<f64>) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        let gauge = Gauge::new(name, help)?;
        gauge.set(value);
        self.0.register(Box::new(gauge))
    }
}

impl Metrics {
    pub fn text(&self) -> Result<String> {
        let (page, Self { figures, waits }) = (Page::default(), self);
        let faults = page.counters("rankwatch_faults_total", "Faults, by kind.", &["kind"])?;
        let known = figures.faults.iter().map(|(kind, count)| (kind.as_str(), *count));
        for (kind, count) in KINDS.map(|kind| (kind, 0)).into_iter().chain(known) {
            faults.with_label_values(&[kind]).inc_by(count as f64);
        }
        let help = "Time that was lost, by cause.";
        let badput = page.counters("rankwatch_badput_seconds_total", help, &["cause"])?;
        for (cause, seconds) in figures.spent.badput() {
            badput.with_label_values(&[cause]).inc_by(seconds);
        }
        let help = "Time that a rank has spent in collectives. The slowest rank spends the least.";
        let waited = page.counters("rankwatch_collective_wait_seconds_total", help, &["rank"])?;
        for (rank, seconds) in waits {
            waited.with_label_values(&[rank.to_string()]).inc_by(*seconds);
        }
        let counters = [
            ("rankwatch_restarts_total", "Warm restarts.", figures.restarts.into()),
            ("rankwatch_commits_total", "Commits that this job has made.", figures.commits as f64),
            (
                "rankwatch_goodput_seconds_total",
                "Training up to the last commit.",
                figures.spent.goodput,
            ),
        ];
        for (name, help, value) in counters {
            page.counter(name, help, value)?;
        }
        let gauges = [
            (
                "rankwatch_last_commit_timestamp_seconds",
                "When the last commit counted.",
                figures.committed_at,
            ),
            (
                "rankwatch_last_save_timestamp_seconds",
                "When the last save was made.",
                figures.saved_at,
            ),
            (
                "rankwatch_run_commits",
                "Commits of the whole run, with those of earlier jobs.",
                figures.commit.map(|commit| commit as f64),
            ),
            (
                "rankwatch_host_lag_commits",
                "How far the hosts' memory is behind the GPUs'.",
                figures.host_lag.map(|lag| lag as f64),
            ),
            (
                "rankwatch_copy_lag_commits",
                "How far the copies on other hosts are behind.",
                figures.copy_lag.map(|lag| lag as f64),
            ),
            (
                "rankwatch_restarts_left",
                "What is left of --restarts.",
                Some(figures.restarts_left.into()),
            ),
            (
                "rankwatch_world_size",
                "How many ranks the job has.",
                Some(figures.world_size.into()),
            ),
        ];
        for (name, help, value) in gauges {
            page.gauge(name, help, value)?;
        }
        TextEncoder::new().encode_to_string(&page.0.gather())
    }
}
