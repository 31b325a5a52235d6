//! Makes the links from a page to the incident files.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Links {
    page_folder: PathBuf,
    history_folder: PathBuf,
}

fn folder_of(file: &Path) -> PathBuf {
    let file = std::path::absolute(file).unwrap_or_default();
    let folder = file.parent().unwrap_or(&file);
    folder.canonicalize().unwrap_or_else(|_| folder.to_owned())
}

impl Links {
    pub fn new(page: &Path, history: &Path) -> Self {
        Self { page_folder: folder_of(page), history_folder: folder_of(history) }
    }

    /// A relative URL, which also works where the folders are served or copied together.
    pub fn to(&self, report: &str) -> String {
        let name = Path::new(report).file_name().unwrap_or_default();
        // A report folder that was copied has the incidents beside the history.
        let beside = self.history_folder.join(name);
        let target = if beside.is_file() { beside } else { folder_of(report.as_ref()).join(name) };
        let shared = self.page_folder.iter().zip(&target).take_while(|(a, b)| a == b).count();
        let mut url = String::from(".") + &"/..".repeat(self.page_folder.iter().count() - shared);
        for part in target.iter().skip(shared) {
            url.push('/');
            for byte in part.as_bytes() {
                match byte.is_ascii_alphanumeric() || b"-._".contains(byte) {
                    true => url.push(char::from(*byte)),
                    false => url += &format!("%{byte:02X}"),
                }
            }
        }
        url
    }
}
