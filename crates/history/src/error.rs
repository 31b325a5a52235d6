//! Why a history cannot be shown.

use std::io;
use std::path::{Path, PathBuf};

use rankwatch_core::types::text::printable;

use crate::record::{FILE_NAME, FORMAT};

pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no history in {}. Give the job's --state-dir. A job without one keeps \
         {FILE_NAME} in its report folder, once it has had a fault.",
        shown(path)
    )]
    Missing { path: PathBuf },
    #[error("cannot read {}: {source}. Check the path and its permissions.", shown(path))]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not a plain file. Save the history to one first.", shown(path))]
    NotAFile { path: PathBuf },
    #[error("no line of {} is an event of a history. Give the folder of a job.", shown(path))]
    NoEvent { path: PathBuf },
    #[error(
        "{} has events of format {format}, and this rankwatch reads up to format {FORMAT}: upgrade \
         rankwatch.",
        shown(path)
    )]
    Newer { path: PathBuf, format: u64 },
    #[error("--html would overwrite the JSON in {}. Give the page another name.", shown(path))]
    WouldOverwrite { path: PathBuf },
    #[error("cannot write the page {}: {source}. Give --html a file to write.", shown(path))]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot print the history: {0}. Check where standard output leads.")]
    Print(io::Error),
    #[error("cannot lay out the page: {0}. This is a bug in rankwatch; --html can be left out.")]
    Template(#[from] minijinja::Error),
}
