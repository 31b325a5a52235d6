//! Durations as users type and read them.

use std::time::Duration;

/// How long something may take. `None` is no limit.
pub type Limit = Option<Duration>;

/// Longer limits are no limit, which keeps sums of them far from overflow.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

const MINUTE: f64 = 60.0;
const HOUR: f64 = 3600.0;
const DAY: f64 = 86_400.0;

/// Each unit's seconds and its names, the largest first.
const UNITS: [(f64, &[&str]); 6] = [
    (7.0 * DAY, &["w", "week", "weeks"]),
    (DAY, &["d", "day", "days"]),
    (HOUR, &["h", "hr", "hrs", "hour", "hours"]),
    (MINUTE, &["m", "min", "mins", "minute", "minutes"]),
    (1.0, &["s", "sec", "secs", "second", "seconds"]),
    (0.001, &["ms", "msec", "millisecond", "milliseconds"]),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadDuration {
    #[error(
        "{0:?} is not a duration: write 500ms, 30s, 10m, 2h, 1h30m, 01:30:00, a number of \
         seconds, or never"
    )]
    Unknown(String),
    #[error("{0}:{1} may be minutes and seconds, or hours and minutes: write {0}m{1}s or {0}h{1}m")]
    TwoFields(u32, u32),
    #[error("the last number of {0:?} has no unit: give each one its own, as in 1h30m or 1m30s")]
    NoUnit(String),
}

pub fn parse(text: &str) -> Result<Limit, BadDuration> {
    let lower = text.trim().to_ascii_lowercase();
    // The last two are what Slurm prints for a job with no time limit.
    if ["never", "unlimited", "infinite"].contains(&lower.as_str()) {
        return Ok(None);
    }
    if let Some((first, second)) = lower.split_once(':')
        && let (Ok(first), Ok(second)) = (first.parse(), second.parse())
    {
        return Err(BadDuration::TwoFields(first, second));
    }
    let seconds = number(&lower).or_else(|| as_in_slurm(&lower)).or_else(|| with_units(&lower));
    seconds.and_then(from_seconds).ok_or_else(|| {
        let text = text.to_owned();
        match with_units(&format!("{lower}ms")) {
            Some(_) if lower.ends_with(|c: char| c.is_ascii_digit()) => BadDuration::NoUnit(text),
            _ => BadDuration::Unknown(text),
        }
    })
}

/// Unlike Rust, this takes no `inf` or `nan`.
fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| !text.ends_with(char::is_alphabetic))
}

/// `hours:minutes:seconds`, or `days-hours[:minutes[:seconds]]`.
fn as_in_slurm(text: &str) -> Option<f64> {
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (days.parse::<u32>().ok()?, clock),
        None if text.matches(':').count() == 2 => (0, text),
        None => return None,
    };
    let (mut seconds, mut units) = (f64::from(days) * DAY, [HOUR, MINUTE, 1.0].into_iter());
    for field in clock.split(':') {
        seconds += number(field).filter(|count| *count >= 0.0)? * units.next()?;
    }
    Some(seconds)
}

/// `90s`, `1h30m` or `1 hour and 30 minutes`: each unit once, and the larger first.
fn with_units(text: &str) -> Option<f64> {
    let (mut rest, mut seconds, mut units) = (text, 0.0, UNITS.iter());
    loop {
        // No unit begins with the letter of an exponent.
        let (count, tail) = rest.split_at(rest.find(|c: char| c.is_alphabetic() && c != 'e')?);
        let (name, tail) =
            tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        let (unit, _) = units.find(|(_, names)| names.contains(&name))?;
        seconds += number(count.trim()).filter(|count| *count >= 0.0)? * unit;
        if tail.is_empty() {
            return Some(seconds);
        }
        rest = tail.trim_start_matches([',', ' ']).trim_start_matches("and ");
    }
}

/// `None` if the number is negative or not a number.
pub fn from_seconds(seconds: f64) -> Option<Limit> {
    let limit = Duration::try_from_secs_f64(seconds).ok();
    (seconds >= 0.0).then(|| limit.filter(|limit| *limit < LONGEST))
}

pub fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match seconds {
        0 => format!("{} ms", duration.as_millis()),
        1..10 => format!("{:.1} s", duration.as_secs_f64()),
        10..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        _ => format!("{:.1} h", duration.as_secs_f64() / 3600.0),
    }
}

/// Whether `elapsed` has used up `limit`.
pub fn spent(limit: Limit, elapsed: Duration) -> bool {
    limit.is_some_and(|limit| elapsed >= limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_documented_form() {
        let forms = [("500ms", 500), ("30s", 30_000), ("10m", 600_000), ("2h", 7_200_000)];
        for (text, millis) in forms.into_iter().chain([("1.5", 1500), (" 2 S\r\n", 2000)]) {
            assert_eq!(parse(text), Ok(Some(Duration::from_millis(millis))), "{text}");
        }
        assert_eq!(parse("Never"), Ok(None));
        assert_eq!(parse("1e300"), Ok(None));
    }

    #[test]
    fn reads_sums_words_and_the_forms_of_slurm() {
        let forms = [
            (5400, "1h30m|1h 30m|1.5 Hours|1 hour and 30 minutes|1 hr, 30 mins|01:30:00|0-1:30"),
            (300, "5 minutes|5min|0:05:00|3e2s|300 seconds|4m60s"),
            (129_600, "1-12|1-12:00|1-12:00:00|36:00:00|1d12h|1 day 12 hours"),
        ];
        for (seconds, texts) in forms {
            for text in texts.split('|') {
                assert_eq!(parse(text), Ok(Some(Duration::from_secs(seconds))), "{text}");
            }
        }
        assert_eq!(parse("UNLIMITED"), Ok(None));
    }

    #[test]
    fn an_ambiguous_form_is_told_what_to_write() {
        assert!(parse("01:30").unwrap_err().to_string().ends_with("write 1m30s or 1h30m"));
        assert_eq!(parse("1h30"), Err(BadDuration::NoUnit("1h30".to_owned())));
    }

    #[test]
    fn refuses_the_rest() {
        let texts =
            "|s|-1|-1s|1,5s|nan|inf|infs|10 years|5µs|5m5m|30m1h|1h-30m|1:2:3:4|1::2|-1:00:00|1-";
        for text in texts.split('|') {
            assert_eq!(parse(text), Err(BadDuration::Unknown(text.to_owned())));
        }
    }
}
