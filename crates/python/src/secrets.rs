//! Masks secrets in what Python prints, and follows the variables that the script sets.

use std::ffi::OsString;

use pyo3::prelude::*;
use rankwatch_core::protocol::worker_message::FromWorker;
use rankwatch_core::types::text::secrets;
use rankwatch_worker::keeper;

#[pyfunction]
fn mask(text: &str) -> String {
    secrets::learn_variables(std::env::vars_os());
    secrets::mask(text)
}

/// The keeper, which quotes source lines, knows only the variables of the launch by itself.
#[pyfunction]
fn note_variable(name: OsString, value: OsString) {
    for secret in secrets::in_variable(&name.to_string_lossy(), &value.to_string_lossy()) {
        secrets::learn(secret);
        keeper::tell(&FromWorker::Secret(secret.to_owned()));
    }
}

export!(functions: [mask, note_variable], classes: []);
