//! Delivers the screen and the page.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anstream::{AutoStream, ColorChoice};
use rankwatch_core::types::incident::Unreadable;

use crate::error::Error;
use crate::load;

pub fn wants_colour() -> bool {
    AutoStream::choice(&io::stdout()) != ColorChoice::Never
}

pub fn print(text: &str) -> Result<(), Error> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    forgive_closed_pipe(written).map_err(Error::Print)
}

pub fn write_page(path: &Path, page: &str) -> Result<(), Error> {
    // Going by content protects the incident under any name or link, and its neighbours too.
    if let Ok(_) | Err(Error::Unreadable { why: Unreadable::Newer(_), .. }) = load::read(path) {
        return Err(Error::WouldOverwrite { path: path.to_owned() });
    }
    let written = forgive_closed_pipe(fs::write(path, page));
    written.map_err(|source| Error::Write { path: path.to_owned(), source })
}

/// Whether printing would add to the page at this path.
pub fn is_stdout(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|page| Some(page) == identity(Path::new("/dev/stdout")))
}

/// A reader such as `head` leaves once it has what it wants.
fn forgive_closed_pipe(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MINIMAL;

    #[test]
    fn a_page_replaces_a_page_but_never_an_incident() {
        let folder = tempfile::tempdir().unwrap();
        let [incident, link, page] =
            ["a.json", "b.html", "c.html"].map(|name| folder.path().join(name));
        fs::write(&incident, MINIMAL).unwrap();
        fs::hard_link(&incident, &link).unwrap();
        for path in [&incident, &link] {
            assert!(matches!(write_page(path, "<p>"), Err(Error::WouldOverwrite { .. })));
        }
        assert_eq!(fs::read_to_string(&incident).unwrap(), MINIMAL);
        write_page(&page, "<p>old").unwrap();
        write_page(&page, "<p>new").unwrap();
        assert_eq!(fs::read_to_string(&page).unwrap(), "<p>new");
    }
}
