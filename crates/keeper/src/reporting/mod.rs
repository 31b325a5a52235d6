//! How people learn of a job: the log, incident files, the history, the commands of
//! `--on-incident` and `--on-event`, the metrics and `rankwatch status`.

mod background;
mod files;
pub mod history;
mod hook;
pub mod metrics;
pub mod metrics_server;
pub mod pager;
pub mod reporter;
pub mod status_socket;
