//! Finds the folders of a process's memory cgroups, wherever they are mounted.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroup, ProcessCGroups};

#[derive(Debug, PartialEq)]
pub struct MemoryCgroup {
    pub folder: PathBuf,
    /// 1 or 2. They name their files differently.
    pub version: u8,
}

/// The memory cgroups of the process with this folder in `/proc`, each followed by all that can be
/// seen above it.
pub fn memory_cgroups(process: &Path) -> Vec<MemoryCgroup> {
    resolve(&read(&process.join("cgroup")), &read(&process.join("mountinfo")))
}

/// A path that is not UTF-8 on one line must not hide the others.
pub fn read(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// Takes the text of `cgroup`, and the `mountinfo` of the process that will open the folders.
pub fn resolve(memberships: &str, mounts: &str) -> Vec<MemoryCgroup> {
    let Ok(ProcessCGroups(memberships)) = ProcessCGroups::from_buf_read(memberships.as_bytes())
    else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for mount in mounts.lines().filter_map(|line| MountInfo::from_line(line).ok()) {
        let version = match mount.fs_type.as_str() {
            "cgroup" if mount.super_options.contains_key("memory") => 1,
            "cgroup2" => 2,
            _ => continue,
        };
        let is_in_this_hierarchy = |membership: &&ProcessCGroup| match version {
            1 => membership.controllers.iter().any(|controller| controller == "memory"),
            _ => membership.controllers.is_empty(),
        };
        let Some(membership) = memberships.iter().find(is_in_this_hierarchy) else { continue };
        let top = unescape(&mount.mount_point.to_string_lossy());
        // A container may have only its own part of the hierarchy mounted.
        let inner = Path::new(&membership.pathname).strip_prefix(unescape(&mount.root));
        for level in inner.unwrap_or(Path::new("")).ancestors() {
            found.push(MemoryCgroup { folder: top.join(level).components().collect(), version });
        }
    }
    found
}

/// The kernel writes these four characters in octal.
fn unescape(field: &str) -> PathBuf {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(memberships: &str, mounts: &str) -> Vec<String> {
        let show = |group: &MemoryCgroup| format!("{} {}", group.version, group.folder.display());
        resolve(memberships, mounts).iter().map(show).collect()
    }

    #[test]
    fn each_memory_hierarchy_is_listed_from_the_inside_out() {
        let mounts = "1 1 0:1 / /cpu rw - cgroup x rw,cpu\n\
                      not a mount\n\
                      2 1 0:2 / /my\\040memory rw shared:3 - cgroup x rw,memory\n\
                      3 1 0:3 / /unified rw - cgroup2 x rw\n";
        assert_eq!(
            folders("5:cpu:/other\n4:memory:/pod/job\n0::/\n", mounts),
            ["1 /my memory/pod/job", "1 /my memory/pod", "1 /my memory", "2 /unified"]
        );
    }

    #[test]
    fn a_container_sees_only_the_part_that_is_mounted() {
        let mounts = "1 1 0:1 /docker/a /sys/fs/cgroup rw - cgroup2 x rw\n";
        assert_eq!(
            folders("0::/docker/a/job\n", mounts),
            ["2 /sys/fs/cgroup/job", "2 /sys/fs/cgroup"]
        );
        assert_eq!(folders("0::/elsewhere\n", mounts), ["2 /sys/fs/cgroup"]);
        assert!(folders("", mounts).is_empty());
    }
}
