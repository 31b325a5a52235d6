//! What a server holds, and who may read it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::secure::PublicKey;
use crate::sys::memory;

#[derive(Clone)]
pub(super) enum Item {
    /// It is still being made.
    Promised,
    /// The file may be longer than what it holds.
    Ready { file: Arc<File>, size: u64 },
}

#[derive(Default)]
struct Contents {
    named: BTreeMap<String, Item>,
    readers: BTreeSet<PublicKey>,
    is_dismissed: bool,
}

#[derive(Default)]
pub struct Items {
    contents: Mutex<Contents>,
    changed: Condvar,
}

impl Items {
    pub fn put(&self, name: String, file: File, size: u64) {
        self.contents.lock().named.insert(name, Item::Ready { file: Arc::new(file), size });
        self.changed.notify_all();
    }

    /// Returns the memory that now holds them.
    pub fn put_bytes(&self, name: String, bytes: &[u8]) -> io::Result<File> {
        let mut file = memory::file("rankwatch-handover")?;
        file.write_all(bytes)?;
        self.put(name, file.try_clone()?, bytes.len() as u64);
        Ok(file)
    }

    /// Readers of this name wait, until it is put or removed.
    pub fn promise(&self, name: String) {
        self.contents.lock().named.entry(name).or_insert(Item::Promised);
    }

    /// Removes all whose name begins so. A read that has begun goes on.
    pub fn remove(&self, prefix: &str) {
        self.contents.lock().named.retain(|name, _| !name.starts_with(prefix));
        self.changed.notify_all();
    }

    /// Whoever was admitted before, and is not among these, can read no more.
    pub fn admit(&self, readers: BTreeSet<PublicKey>) {
        let mut contents = self.contents.lock();
        (contents.readers, contents.is_dismissed) = (readers, false);
    }

    /// Whether a reader has said that the new job needs this server no more.
    pub fn is_dismissed(&self) -> bool {
        self.contents.lock().is_dismissed
    }

    pub(super) fn dismiss(&self) {
        self.contents.lock().is_dismissed = true;
    }

    pub(super) fn admits(&self, reader: &PublicKey) -> bool {
        self.contents.lock().readers.contains(reader)
    }

    /// Gives a promise so long to be kept.
    pub(super) fn get(&self, name: &str, timeout: Duration) -> Option<Item> {
        let mut contents = self.contents.lock();
        let is_promised =
            |contents: &mut Contents| matches!(contents.named.get(name), Some(Item::Promised));
        self.changed.wait_while_for(&mut contents, is_promised, timeout);
        contents.named.get(name).cloned()
    }
}
