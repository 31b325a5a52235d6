//! What happened to the jobs of a run, and where the time went.
//!
//! Keepers write each `record`. `load` reads them, `summary` adds them up, and `screen`, `chart`
//! and `page` show the result.
#![forbid(unsafe_code)]

mod chart;
mod error;
mod links;
mod load;
mod page;
mod record;
mod screen;
mod summary;
mod words;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub use error::Error;
pub use record::{FILE_NAME, Folders, Record};
use summary::Summary;

/// Sums up the history in the folder or file `path`, and writes its page to `html` if that is given.
pub fn run(path: &Path, json: bool, html: Option<&Path>) -> Result<(), Error> {
    let history = load::read(path)?;
    let summary = Summary::of(&history);
    if let Some(html) = html {
        write_page(html, &page::render(&history, &summary, html)?)?;
        if is_stdout(html) {
            return Ok(());
        }
    }
    let text = match json {
        true => serde_json::to_string(&summary).map_err(|error| Error::Print(error.into()))? + "\n",
        false => screen::render(&summary, html),
    };
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Print(error)),
        _ => Ok(()),
    }
}

fn write_page(path: &Path, page: &str) -> Result<(), Error> {
    // Going by content protects a history, an incident and a save's manifest under any name.
    let mut first = Vec::new();
    if path.is_file()
        && File::open(path).and_then(|file| file.take(4).read_to_end(&mut first)).is_ok()
        && load::without_bom(&first).starts_with(b"{")
    {
        return Err(Error::WouldOverwrite { path: path.to_owned() });
    }
    fs::write(path, page).map_err(|source| Error::Write { path: path.to_owned(), source })
}

fn is_stdout(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|page| Some(page) == identity(Path::new("/dev/stdout")))
}
