//! Names the dialect that keepers speak. postcard has no field names, so two builds of one
//! version can misread each other if any type differs between them.

use std::hash::Hasher;
use std::path::Path;
use std::{fs, io};

fn hash(path: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        paths.iter().try_for_each(|path| hash(path, hasher))?;
    } else if path.extension().is_some_and(|it| it == "rs") {
        hasher.write(&fs::read(path)?);
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut hasher = rustc_hash::FxHasher::default();
    hasher.write(env!("CARGO_PKG_VERSION").as_bytes());
    hash(Path::new("src"), &mut hasher)?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=RANKWATCH_DIALECT={:016x}", hasher.finish());
    Ok(())
}
