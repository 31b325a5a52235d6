//! `RANKWATCH_LOG`: a `tracing` filter, such as `debug` or `info,rankwatch_worker=trace`.
//!
//! Lines are written here and not by `tracing_subscriber::fmt`. That keeps a buffer for each
//! thread, which is gone when an exit handler logs, and it could not mask secrets.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

use pyo3::prelude::*;
use rankwatch_core::types::text::{printable, secrets};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const VARIABLE: &str = "RANKWATCH_LOG";

/// Does nothing unless the variable is set, and starts no thread.
pub fn start(py: Python<'_>) -> PyResult<()> {
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(());
    }
    secrets::learn_variables(std::env::vars_os());
    let Some(filter) = parse(&value) else {
        print(&format!(
            "rankwatch: warning: {VARIABLE}={value} is not a log filter, so the log is off: give \
             error, warn, info, debug or trace, or a list such as info,rankwatch_keeper=debug"
        ));
        // So that the processes which this one starts do not repeat the warning.
        py.import("os")?.getattr("environ")?.call_method1("pop", (VARIABLE, py.None()))?;
        return Ok(());
    };
    // This fails only if the module is imported again, and then the log is on already.
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Lines).with(filter),
    );
    Ok(())
}

/// Any word is a target to `tracing`, so a misspelt level would log nothing, silently.
fn parse(text: &str) -> Option<Targets> {
    let directives: Vec<_> =
        text.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    let filter: Targets = directives.join(",").parse().ok()?;
    let is_ours = |target: &str| target.starts_with("rankwatch") || target.starts_with("_native");
    let is_sound = filter.iter().all(|(target, _)| is_ours(target));
    is_sound.then_some(filter)
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        if describe(event, &mut line).is_ok() {
            print(&line);
        }
    }
}

fn describe(event: &Event<'_>, line: &mut String) -> fmt::Result {
    let (mut writer, about) = (Writer::new(line), event.metadata());
    SystemTime.format_time(&mut writer)?;
    write!(writer, " [{}] {} {}: ", std::process::id(), about.level(), about.target())?;
    DefaultFields::new().format_fields(writer, event)
}

/// One write, so that lines do not mix, and no lock, which a forked child could inherit as held.
fn print(line: &str) {
    // SAFETY: the descriptor is only written to, and not closed.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(2) });
    // There is nowhere to say that the log cannot be written.
    _ = stderr.write_all((printable(line) + "\n").as_bytes());
}
