//! Names the protocol version that keepers speak. postcard has no field names, so two builds of one
//! version can misread each other if any type differs between them.

use std::hash::Hasher;
use std::path::Path;
use std::{fs, io};

/// Where the types are that one keeper sends to another: the messages, and what the keeper itself
/// puts around them. Relative to this crate.
const SOURCES: [&str; 5] = [
    "src",
    "../keeper/src/secure",
    "../keeper/src/copies",
    "../keeper/src/handover",
    "../keeper/src/peers",
];

fn hash(path: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        paths.iter().try_for_each(|path| hash(path, hasher))?;
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        hasher.write(&fs::read(path)?);
    }
    Ok(())
}

pub fn protocol_version(this_crate: &Path) -> io::Result<String> {
    let mut hasher = rustc_hash::FxHasher::default();
    hasher.write(env!("CARGO_PKG_VERSION").as_bytes());
    for folder in SOURCES {
        hash(&this_crate.join(folder).canonicalize()?, &mut hasher)?;
    }
    Ok(format!("{:016x}", hasher.finish()))
}

fn main() -> io::Result<()> {
    for folder in SOURCES {
        println!("cargo::rerun-if-changed={folder}");
    }
    println!("cargo::rustc-env=RANKWATCH_PROTOCOL_VERSION={}", protocol_version(Path::new("."))?);
    Ok(())
}
