//! Finds the incident that a path means, and reads it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rankwatch_core::types::incident::Incident;

use crate::error::Error;
use crate::words::count;

/// Leaves room for 10,000 ranks with a deep stack each and nothing in common.
pub const LARGEST: u64 = 256 << 20;

pub struct Found {
    pub path: PathBuf,
    pub incident: Incident,
    /// What the reader should know about how the file was chosen.
    pub notes: Vec<String>,
}

pub fn find(path: &Path) -> Result<Found, Error> {
    if path.is_dir() {
        return newest(path);
    }
    Ok(Found { path: path.to_owned(), incident: read(path)?, notes: Vec::new() })
}

pub fn read(path: &Path) -> Result<Incident, Error> {
    let owned = || path.to_owned();
    let failed = |source: io::Error| match source.kind() {
        io::ErrorKind::NotFound => Error::Missing { path: owned() },
        _ => Error::Read { path: owned(), source },
    };
    // Looking comes first, because merely opening a device can have an effect.
    let metadata = fs::metadata(path).map_err(failed)?;
    if !metadata.is_file() {
        return Err(Error::NotAFile { path: owned() });
    }
    if metadata.len() > LARGEST {
        return Err(Error::TooLarge { path: owned(), limit: LARGEST });
    }
    // The flag and the second limit cover files like those in /proc, whose size says nothing.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let mut bytes = Vec::new();
    file.and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes)).map_err(failed)?;
    if bytes.len() as u64 > LARGEST {
        return Err(Error::TooLarge { path: owned(), limit: LARGEST });
    }
    if bytes.trim_ascii().is_empty() {
        return Err(Error::Empty { path: owned() });
    }
    Incident::from_json(&bytes).map_err(|why| Error::Unreadable { path: owned(), why })
}

/// The folder's visible `.json` files, the one modified last at the end.
fn candidates(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), entry.path());
        let name = name.as_encoded_bytes();
        if !name.starts_with(b".") && name.ends_with(b".json") && !path.is_dir() {
            let modified = fs::metadata(&path).and_then(|file| file.modified());
            files.push((modified.unwrap_or(SystemTime::UNIX_EPOCH), path));
        }
    }
    files.sort();
    Ok(files.into_iter().map(|(_, path)| path).collect())
}

/// Goes by the time in each incident, since a copy of a folder has new modification times.
fn newest(folder: &Path) -> Result<Found, Error> {
    let files = candidates(folder).map_err(|source| Error::Read { path: folder.into(), source })?;
    let age = |incident: &Incident| (incident.time, incident.attempt, incident.fault);
    let mut best: Option<(PathBuf, Incident)> = None;
    let (mut readable, mut skipped) = (0, Vec::new());
    for path in files {
        match read(&path) {
            Ok(incident) => {
                readable += 1;
                if best.as_ref().is_none_or(|(_, best)| age(&incident) >= age(best)) {
                    best = Some((path, incident));
                }
            }
            Err(error) => skipped.push(error),
        }
    }
    let Some((path, incident)) = best else {
        let folder = folder.to_owned();
        return Err(match skipped.pop() {
            Some(error) => Error::NoReadableIncident { folder, newest: Box::new(error) },
            None => Error::NoIncident { folder },
        });
    };
    let mut notes = Vec::new();
    // One of these may be the incident that the reader is after, so they never pass in silence.
    if let Some(last) = skipped.last() {
        let which = if skipped.len() == 1 { "" } else { ", the newest because" };
        notes.push(format!("Skipped {}{which}: {last}", count(skipped.len() as u64, "file")));
    }
    if readable > 1 {
        notes.push(format!("This is the newest of {} in the folder.", count(readable, "incident")));
    }
    Ok(Found { path, incident, notes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{MINIMAL, SAMPLE};

    fn refusal(path: &Path) -> String {
        find(path).err().expect("an error").to_string()
    }

    #[test]
    fn the_format_1_sample_opens_whole() {
        let read = serde_json::to_value(Incident::from_json(SAMPLE.as_bytes()).unwrap()).unwrap();
        assert_kept(&serde_json::from_str(SAMPLE).unwrap(), &read);
    }

    /// Later versions may add fields, but must keep every value of the sample.
    fn assert_kept(written: &serde_json::Value, read: &serde_json::Value) {
        use serde_json::Value::{Array, Object};
        match written {
            Object(fields) => fields.iter().for_each(|(key, field)| assert_kept(field, &read[key])),
            Array(items) => {
                items.iter().enumerate().for_each(|(i, item)| assert_kept(item, &read[i]))
            }
            _ => assert_eq!(written, read),
        }
    }

    #[test]
    fn each_bad_file_gets_its_own_message() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        let long = format!(r#"{{"format": "\u001b[2J{}"}}"#, "x".repeat(100_000));
        let cases = [
            (&SAMPLE[..SAMPLE.len() / 2], "is cut off"),
            ("\n", "is empty"),
            (r#"{"name": "x"}"#, "is not a rankwatch incident"),
            (&long, "is not a rankwatch incident"),
            (r#"{"format": 2}"#, "upgrade rankwatch"),
        ];
        for (text, expected) in cases {
            fs::write(&path, text).unwrap();
            let message = refusal(&path);
            assert!(message.contains(expected) && message.contains("a.json"), "{message}");
            assert!(message.len() < 500 && !message.contains('\x1b'), "{message}");
        }
        File::create(&path).unwrap().set_len(LARGEST + 1).unwrap();
        assert!(refusal(&path).contains("too large"));
        assert!(refusal(Path::new("/dev/zero")).contains("a device"));
        assert!(refusal(&folder.path().join("b.json")).contains("does not exist"));
    }

    #[test]
    fn a_folder_means_its_newest_incident() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let at = |time| MINIMAL.replace("1798185600.25", time);
        write(".hidden.json", &at("9"));
        write("other.txt", &at("9"));
        assert!(refusal(folder.path()).contains("holds no .json file"));
        write("cut.json", "{");
        assert!(refusal(folder.path()).contains("cut.json is cut off"));
        write("a.json", &at("2"));
        write("b.json", &at("1"));
        let found = find(folder.path()).unwrap();
        assert!(found.path.ends_with("a.json"));
        assert!(found.notes[0].contains("cut.json is cut off"));
        assert!(found.notes[1].contains("newest of 2"));
    }
}
