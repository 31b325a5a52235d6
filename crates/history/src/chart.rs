//! Works out the picture of commits against time, whose size does not grow with the history.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::summary::Summary;
use crate::words;

/// The edges of the plot, in the units of the page's `viewBox`.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 1160.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = 330.0;
const MOST_TICKS: f64 = 8.0;
const DAY: f64 = 86_400.0;
const TIME_STEPS: [f64; 14] = [
    1.0, 2.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, 1800.0, 3600.0, 10_800.0, 21_600.0,
    43_200.0,
];

#[derive(Serialize)]
pub struct Chart {
    edges: [f64; 4],
    /// The `d` of a path each.
    progress: String,
    running: String,
    saves: String,
    times: Vec<(f64, String)>,
    commits: Vec<(f64, u64)>,
    #[serde(skip)]
    scale: Scale,
}

struct Scale {
    from: f64,
    seconds: f64,
    lowest: f64,
    commits: f64,
}

impl Scale {
    fn x(&self, time: f64) -> f64 {
        (LEFT + (RIGHT - LEFT) * ((time - self.from) / self.seconds).clamp(0.0, 1.0)).round()
    }

    fn y(&self, commit: u64) -> f64 {
        let share = ((commit as f64 - self.lowest) / self.commits).clamp(0.0, 1.0);
        (BOTTOM - (BOTTOM - TOP) * share).round()
    }
}

/// The least of 1, 2, 5, 10, 20 and so on that divides `range` into few enough parts.
fn round_step(range: f64) -> f64 {
    let least = (range / MOST_TICKS).max(1.0);
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .iter()
        .map(|step| step * power)
        .find(|step| *step >= least)
        .unwrap_or(power * 10.0)
}

fn ticks(from: f64, range: f64, step: f64) -> impl Iterator<Item = f64> {
    let first = (from / step).ceil();
    let ticks = (0..=MOST_TICKS as u32).map(move |index| (first + f64::from(index)) * step);
    ticks.filter(move |tick| *tick <= from + range)
}

impl Chart {
    pub fn of(summary: &Summary) -> Self {
        let (from, to) = summary.span();
        let records = || summary.jobs.iter().flat_map(|job| &job.records);
        let commits = || records().filter_map(|record| record.commit);
        let (lowest, highest) = (commits().min().unwrap_or(0), commits().max().unwrap_or(0));
        let (seconds, commits) = ((to - from).max(1.0), (highest - lowest).max(1) as f64);
        let scale = Scale { from, seconds, lowest: lowest as f64, commits };

        let step = TIME_STEPS.into_iter().find(|step| seconds / step <= MOST_TICKS);
        let (step, format) = match step {
            Some(step) if step < 60.0 => (step, "%H:%M:%S"),
            Some(step) => (step, "%b %d %H:%M"),
            None => (DAY * round_step(seconds / DAY), "%Y-%m-%d"),
        };
        let times =
            ticks(from, seconds, step).map(|time| (scale.x(time), words::time_as(format, time)));
        let levels = ticks(scale.lowest, commits, round_step(commits)).map(|commit| commit as u64);
        let saves = records().filter(|record| record.event == "save");
        let saves: BTreeSet<_> = saves.map(|save| scale.x(save.time) as u32).collect();
        Self {
            edges: [LEFT, RIGHT, TOP, BOTTOM],
            progress: progress(summary, &scale),
            running: running(summary, &scale),
            saves: saves.iter().map(|x| format!("M{x} {BOTTOM}v-8")).collect(),
            times: times.collect(),
            commits: levels.map(|commit| (scale.y(commit), commit)).collect(),
            scale,
        }
    }

    pub fn place(&self, time: f64, commit: Option<u64>) -> (f64, f64) {
        (self.scale.x(time), commit.map_or(BOTTOM, |commit| self.scale.y(commit)))
    }
}

fn progress(summary: &Summary, scale: &Scale) -> String {
    let (mut path, mut pen) = (String::new(), None);
    for job in &summary.jobs {
        let (mut command, mut lost) = ('M', 0.0);
        for record in &job.records {
            let Some((commit, spent)) = record.commit.zip(record.seconds) else { continue };
            // The job's own count of its time holds whichever host's clock has dated the line.
            let time = job.started + spent.total();
            let y = scale.y(commit);
            // What a fault has cost since the line before lies after the last commit.
            let lost_before = std::mem::replace(&mut lost, spent.detection + spent.redone);
            let since_commit =
                spent.uncommitted + if command == 'L' { lost - lost_before } else { 0.0 };
            for x in [scale.x(time - since_commit), scale.x(time)] {
                let x = pen.filter(|_| command == 'L').map_or(x, |(before, _)| x.max(before));
                if pen.replace((x, y)) != Some((x, y)) {
                    path += &format!("{command}{x} {y}");
                }
                command = 'L';
            }
        }
    }
    path
}

fn running(summary: &Summary, scale: &Scale) -> String {
    let spans = summary.jobs.iter().map(|job| [job.started, job.started + job.elapsed]);
    let spans: BTreeSet<_> = spans.map(|span| span.map(|time| scale.x(time) as u32)).collect();
    spans.iter().map(|[from, to]| format!("M{from} {TOP}H{to}V{BOTTOM}H{from}z")).collect()
}
