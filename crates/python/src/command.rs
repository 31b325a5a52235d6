//! The entry of the `rankwatch` command.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use rankwatch_cli::{Installation, Next};
use rankwatch_keeper::health::CheckerRole;

/// The subcommand that Python is to carry out, its variables and its arguments.
type Rest = (&'static str, Vec<(String, OsString)>, Vec<OsString>);

#[pyfunction]
fn main(arguments: Vec<OsString>, python: PathBuf, package: PathBuf) -> PyResult<Rest> {
    if let Some(role) = CheckerRole::from_arguments(&arguments) {
        crate::health::serve(role)?;
        return Err(PySystemExit::new_err(0));
    }
    match rankwatch_cli::main(arguments, &Installation { python, package }) {
        Next::Exit(status) => Err(PySystemExit::new_err(status)),
        Next::Torchrun { variables, arguments } => Ok(("run", variables, arguments)),
        Next::Export { folder, keyword, file } => {
            Ok(("export", Vec::new(), vec![folder.into(), keyword.into(), file.into()]))
        }
        Next::Doctor(variables) => Ok(("doctor", variables, Vec::new())),
        Next::Drill(name) => Ok(("drill", Vec::new(), name.into_iter().map(Into::into).collect())),
    }
}

export!(functions: [main], classes: []);
