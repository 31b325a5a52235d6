//! How people learn of a job: the log, incident files, `--on-incident` and `rankwatch status`.

mod background;
mod files;
pub mod pager;
pub mod reporter;
pub mod status_socket;
