//! Builds that could misread each other must not have one protocol version.

#[allow(dead_code)]
#[path = "../build.rs"]
mod build;

use std::fs;
use std::path::{Path, PathBuf};

/// Returns the copies of the files.
fn copy(from: &Path, to: &Path) -> Vec<PathBuf> {
    if from.is_file() {
        fs::copy(from, to).unwrap();
        return vec![to.to_owned()];
    }
    fs::create_dir_all(to).unwrap();
    let names = fs::read_dir(from).unwrap().map(|entry| entry.unwrap().file_name());
    names.flat_map(|name| copy(&from.join(&name), &to.join(&name))).collect()
}

#[test]
fn a_change_to_any_type_that_keepers_exchange_changes_the_protocol_version() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("protocol_version");
    let _ = fs::remove_dir_all(&scratch);
    let files =
        ["core/src", "keeper/src"].map(|part| copy(&crates.join(part), &scratch.join(part)));
    let protocol_version = || build::protocol_version(&scratch.join("core")).unwrap();
    assert_eq!(protocol_version(), rankwatch_core::protocol::wire::PROTOCOL_VERSION);
    for file in files.concat() {
        let source = fs::read_to_string(&file).unwrap();
        // JSON has field names.
        if source.contains("Serialize, Deserialize)]") && !source.contains("serde_json") {
            let before = protocol_version();
            fs::write(&file, source + "struct Added;").unwrap();
            assert_ne!(protocol_version(), before, "{}", file.display());
        }
    }
}
