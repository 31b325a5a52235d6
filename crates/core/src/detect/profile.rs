//! Counts the lines at which a rank is found, and compares them with another rank's.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::detect::slow_work;
use crate::protocol::waits::Profile;
use crate::types::ranks::Rank;
use crate::types::stack::{self, Frame};
use crate::types::timers;

const SAMPLES_IN_A_STEP: f64 = 6.0;
const MOST_LINES: usize = 256;
/// By how many standard deviations a line's count must be higher, for that not to be chance.
const CLEARLY_MORE: f32 = 2.0;

const LOGGERS: [&str; 8] = [
    "/logging/",
    "/loguru/",
    "/tqdm/",
    "/rich/",
    "/wandb/",
    "/mlflow/",
    "/tensorboard",
    "/loggers/",
];
const LOGGING_WORDS: [&str; 6] = ["log", "logs", "logging", "logger", "print", "report"];
/// These leave no frame of their own.
const WRITING_CALLS: [&str; 7] =
    ["print(", "open(", ".write(", ".flush(", ".dump(", "fsync(", ".commit("];

/// The samples of this rank.
#[derive(Default)]
pub struct Profiler {
    lines: BTreeMap<Frame, u32>,
    aside: u32,
    asked: u32,
    due: Time,
}

impl Profiler {
    pub fn due(&self) -> Time {
        self.due
    }

    /// Says whether to ask the worker now. Even gaps could keep hitting one place in the step.
    pub fn asks(&mut self, now: Time, step: Duration) -> bool {
        let is_due = now >= self.due;
        if is_due {
            self.asked += 1;
            let spread = 0.5 + (f64::from(self.asked) * 0.618_034).fract();
            let gap = step.div_f64(SAMPLES_IN_A_STEP).max(timers::MIN_SAMPLE_INTERVAL);
            self.due = now + gap.mul_f64(spread);
        }
        is_due
    }

    /// `training` is the stack of a step's collective, and `phase` the script's innermost.
    pub fn add(&mut self, stack: &[Frame], training: &[Frame], phase: Option<&str>) {
        let Some(line) = stack::leading(stack) else { return };
        // A function such as `train_and_evaluate` is around everything.
        let is_shared = |(a, b): &(&Frame, &Frame)| a.file == b.file && a.function == b.function;
        let inner = &stack[stack.iter().zip(training).take_while(is_shared).count()..];
        let source = line.source.as_deref().unwrap_or_default();
        let is_aside = slow_work::is_on(inner)
            || inner.iter().any(|frame| {
                is_logging(&frame.function) || LOGGERS.iter().any(|it| frame.file.contains(it))
            })
            || WRITING_CALLS.iter().any(|call| source.contains(call))
            || phase.is_some_and(|name| slow_work::is_named_so(name) || is_logging(name));
        let line = Frame { source: None, ..line.clone() };
        if self.lines.len() < MOST_LINES || self.lines.contains_key(&line) {
            *self.lines.entry(line).or_default() += 1;
            self.aside += u32::from(is_aside);
        }
    }

    pub fn profile(&self, rank: Rank, host: String, throttling: Option<Vec<String>>) -> Profile {
        let lines = self.lines.iter().map(|(line, count)| (line.clone(), *count)).collect();
        Profile { rank, host, lines, aside: self.aside, throttling }
    }
}

fn is_logging(name: &str) -> bool {
    let name = name.to_lowercase();
    name.split(|letter: char| !letter.is_alphabetic()).any(|word| LOGGING_WORDS.contains(&word))
}

pub fn samples(profile: &Profile) -> f32 {
    profile.lines.iter().map(|(_, count)| *count as f32).sum()
}

/// How much more of its time the suspect spends logging, saving and the like.
pub fn more_aside(suspect: &Profile, usual: &Profile) -> f32 {
    suspect.aside as f32 / samples(suspect) - usual.aside as f32 / samples(usual)
}

/// The line at which the suspect most clearly spends more time than a usual rank.
pub fn slower_line<'a>(suspect: &'a Profile, usual: &Profile) -> Option<&'a Frame> {
    let scale = samples(suspect) / samples(usual);
    let excesses = suspect.lines.iter().map(|(line, count)| {
        let theirs = usual.lines.iter().find(|(other, _)| other == line);
        let (own, theirs) = (*count as f32, theirs.map_or(0.0, |(_, count)| *count as f32 * scale));
        (line, (own - theirs) / (own + theirs).sqrt())
    });
    let clear = excesses.filter(|(_, excess)| *excess >= CLEARLY_MORE);
    clear.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(line, _)| line)
}

pub fn busiest_line(profile: &Profile) -> Option<&Frame> {
    profile.lines.iter().max_by_key(|(_, count)| *count).map(|(line, _)| line)
}
