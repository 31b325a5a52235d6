//! Why an incident cannot be shown.

use std::io;
use std::path::PathBuf;

use rankwatch_core::types::incident::Unreadable;

use crate::words::{path as shown, safe};

const WHERE: &str = "Give an incident file or the job's report folder, which is \
                     ./rankwatch-reports by default and exists only after an incident.";
const COPY: &str = "Copy it again, or take the copy that another host of the job keeps.";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} does not exist. {WHERE}", shown(path))]
    Missing { path: PathBuf },
    #[error("cannot read {}: {source}. Check the path and its permissions.", shown(path))]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is a pipe, a socket or a device. Save the incident to a file first.", shown(path))]
    NotAFile { path: PathBuf },
    #[error("{} is empty. {COPY}", shown(path))]
    Empty { path: PathBuf },
    #[error(
        "{} is too large to be an incident: the limit is {} MiB. Check that it is the right file.",
        shown(path),
        limit >> 20
    )]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{} {}", shown(path), explain(why))]
    Unreadable { path: PathBuf, why: Unreadable },
    #[error("there is no incident in {}: it holds no .json file. {WHERE}", shown(folder))]
    NoIncident { folder: PathBuf },
    #[error("there is no incident in {} that can be read: {newest}", shown(folder))]
    NoReadableIncident { folder: PathBuf, newest: Box<Error> },
    #[error("--html would overwrite the incident {}. Give the page another name.", shown(path))]
    WouldOverwrite { path: PathBuf },
    #[error("cannot write the page {}: {source}. Give --html a file to write.", shown(path))]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot print the report: {0}. Check where standard output leads.")]
    Print(io::Error),
    #[error("cannot lay out the page: {0}. This is a bug in rankwatch; --html can be left out.")]
    Template(#[from] minijinja::Error),
}

fn explain(why: &Unreadable) -> String {
    match why {
        Unreadable::CutOff => format!("{why}. {COPY}"),
        // The parser quotes the value that it did not expect, however long that is.
        Unreadable::Foreign(reason) => {
            let why = Unreadable::Foreign(safe(reason, 200));
            format!("{why}. Give a .json file from the job's report folder.")
        }
        Unreadable::Newer(_) => format!("{why}."),
    }
}
