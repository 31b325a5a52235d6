//! Finds the history that a path means, and reads the lines of it that are whole.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::Error;
use crate::record::{FILE_NAME, FORMAT, Record};

/// Leaves room for the names of all hosts of any job. A longer line is skipped piece by piece.
const LONGEST_LINE: u64 = 16 << 20;
/// The seconds of 3,000 years. No time or duration of a job is longer.
const LONGEST_TIME: f64 = 1e11;

pub struct History {
    pub path: PathBuf,
    pub records: Vec<Record>,
    /// How many lines are torn, or no events.
    pub skipped: u64,
}

pub fn read(given: &Path) -> Result<History, Error> {
    let path = if given.is_dir() { given.join(FILE_NAME) } else { given.to_owned() };
    let failed = |source: io::Error| match source.kind() {
        io::ErrorKind::NotFound => Error::Missing { path: given.to_owned() },
        _ => Error::Read { path: path.clone(), source },
    };
    if !fs::metadata(&path).map_err(failed)?.is_file() {
        return Err(Error::NotAFile { path });
    }
    let mut file = BufReader::new(File::open(&path).map_err(failed)?);
    let (mut records, mut skipped, mut line) = (Vec::new(), 0, Vec::new());
    while (&mut file).take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(failed)? > 0 {
        match parse(without_bom(&line)) {
            Ok(record) => records.push(record),
            Err(Some(format)) if format > FORMAT => return Err(Error::Newer { path, format }),
            Err(_) => skipped += u64::from(!line.trim_ascii().is_empty()),
        }
        line.clear();
    }
    if records.is_empty() {
        return Err(Error::NoEvent { path });
    }
    Ok(History { path, records, skipped })
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// The error has the line's format, if it names one.
fn parse(line: &[u8]) -> Result<Record, Option<u64>> {
    #[derive(Deserialize)]
    struct Header {
        format: u64,
    }
    let text = std::str::from_utf8(line).map_err(|_| None)?;
    match serde_json::from_str::<Record>(text) {
        Ok(record) if record.format == FORMAT && has_possible_times(&record) => Ok(record),
        _ => Err(serde_json::from_str::<Header>(text).ok().map(|header| header.format)),
    }
}

fn has_possible_times(record: &Record) -> bool {
    let spent = record.seconds.unwrap_or_default();
    let times = [record.time, record.started, spent.goodput, spent.uncommitted].into_iter();
    times
        .chain(spent.badput().map(|(_, seconds)| seconds))
        .all(|seconds| (0.0..LONGEST_TIME).contains(&seconds))
}
