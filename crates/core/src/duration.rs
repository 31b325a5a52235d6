//! Durations as users type and read them.

use std::time::Duration;

/// How long something may take. `None` is no limit.
pub type Limit = Option<Duration>;

/// Longer limits are no limit, which keeps sums of them far from overflow.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration: write 500ms, 30s, 10m, 2h, a number of seconds, or never")]
pub struct BadDuration(String);

pub fn parse(text: &str) -> Result<Limit, BadDuration> {
    let lower = text.trim().to_ascii_lowercase();
    if lower == "never" {
        return Ok(None);
    }
    let bad = || BadDuration(text.to_owned());
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &lower[number.len()..] {
        "ms" => 0.001,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return Err(bad()),
    };
    let number: f64 = number.trim_end().parse().map_err(|_| bad())?;
    from_seconds(number * unit).ok_or_else(bad)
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
    fn refuses_the_rest() {
        for text in ["", "s", "-1", "1,5s", "nan", "inf", "10 years", "1h30m", "5µs"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
