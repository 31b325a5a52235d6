//! Shows an incident on a terminal or as a page.
//!
//! `load` finds and reads the file. `roster`, `frames` and `chart` choose what is worth showing at
//! any size, `screen` and `page` lay it out, and `output` delivers it.
#![forbid(unsafe_code)]

mod chart;
mod divergence;
mod error;
mod frames;
mod load;
mod output;
mod page;
mod pattern;
mod roster;
mod screen;
mod strip;
#[cfg(test)]
mod testing;
mod track;
mod words;
mod wrap;

use std::path::Path;

pub use error::Error;

/// Prints the incident in the file `path`, or the newest in the folder `path`, and writes it as a
/// page to `html` if that is given.
pub fn run(path: &Path, html: Option<&Path>) -> Result<(), Error> {
    let found = load::find(path)?;
    let mut notes = found.notes;
    notes.push(format!("Incident: {}", words::path(&found.path)));
    if let Some(html) = html {
        output::write_page(html, &page::render(&found.incident)?)?;
        if output::is_stdout(html) {
            return Ok(());
        }
        notes.push(format!("Page: {}", words::path(html)));
    }
    output::print(&screen::render(&found.incident, &notes, output::wants_colour()))
}
