//! How much memory is left, and taking some of it without calling down the OOM killer.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::posix_fallocate;
use nix::sys::stat::fstat;
use nix::unistd::ftruncate;

use crate::cgroup::{MemoryCgroup, memory_cgroups, read};
use crate::mapping::{are_huge_pages_wanted, fill_with_huge_pages};

pub const PROC: &str = "/proc";
const CHUNK: u64 = 16 << 20;
/// Left for the script, beyond the chunks that other ranks may be taking at this moment.
const MARGIN: u64 = 64 << 20;

/// What one limit still allows.
pub struct Room {
    pub free: u64,
    total: u64,
    pub name: String,
}

#[derive(Clone, Copy)]
pub enum Need {
    /// The job cannot go on without it.
    Required,
    /// The script may yet want the memory. So as much again stays free, up to a tenth of each limit,
    /// and `spare` bytes besides.
    Optional { spare: u64 },
}

fn in_words(size: u64) -> String {
    match size {
        ..0x4000_0000 => format!("{:.0} MiB", size as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", size as f64 / f64::from(1 << 30)),
    }
}

/// The number after `name`, in a file with one on each line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| *first == name).and_then(|_| words.next()?.parse().ok())
    })
}

fn on_host(proc: &Path) -> Option<Room> {
    let text = read(&proc.join("meminfo"));
    let (free, total) = (field(&text, "MemAvailable:")?, field(&text, "MemTotal:")?);
    Some(Room { free: free << 10, total: total << 10, name: "the host's free memory".into() })
}

/// `None` where there is no controller, or no limit.
fn in_cgroup(MemoryCgroup { folder, version }: &MemoryCgroup) -> Option<Room> {
    let (limit, usage, prefix) = match version {
        1 => ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        _ => ("memory.max", "memory.current", ""),
    };
    let number = |file| read(&folder.join(file)).trim().parse::<u64>().ok();
    let (total, usage, counts) =
        (number(limit)?, number(usage)?, read(&folder.join("memory.stat")));
    let cache = ["active", "inactive"].map(|age| field(&counts, &format!("{prefix}{age}_file")));
    let free = total.saturating_add(cache.into_iter().flatten().sum()).saturating_sub(usage);
    let name = format!("the container's limit of {} ({})", in_words(total), folder.display());
    Some(Room { free, total, name })
}

fn rooms(proc: &Path, cgroups: &[MemoryCgroup]) -> impl Iterator<Item = Room> {
    on_host(proc).into_iter().chain(cgroups.iter().filter_map(in_cgroup))
}

/// The tightest limit on this process. `proc` is where `/proc` is.
pub fn tightest(proc: &Path) -> Option<Room> {
    rooms(proc, &memory_cgroups(&proc.join("self"))).min_by_key(|room| room.free)
}

/// How many ranks take from this host's memory, or a guess.
pub fn local_ranks() -> u64 {
    std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8)
}

/// Gives each file at least `size` bytes of real memory, or leaves them all as they were.
///
/// The error for a limit reads as "NAME leaves SIZE for it".
pub fn grow(proc: &Path, files: &[BorrowedFd<'_>], size: u64, need: Need) -> io::Result<()> {
    let lengths = files.iter().map(|file| Ok((*file, fstat(file)?.st_size as u64)));
    let mut short = lengths.collect::<io::Result<Vec<_>>>()?;
    short.retain(|(_, length)| *length < size);
    if short.is_empty() {
        return Ok(());
    }
    let needed: u64 = short.iter().map(|(_, length)| size - length).sum();
    let margin = MARGIN + CHUNK.min(needed).saturating_mul(local_ranks());
    let kept_free = |room: &Room| match need {
        Need::Required => margin,
        Need::Optional { spare } => margin + needed.min(room.total / 10) + spare,
    };
    let (cgroups, mut taken) = (memory_cgroups(&proc.join("self")), 0);
    let mut has_huge_pages = are_huge_pages_wanted();
    let mut take = |file: BorrowedFd<'_>, offset: u64| {
        // Other ranks are taking from the same memory, so it is looked at for each chunk.
        let usable = |room: Room| ((room.free + taken).saturating_sub(kept_free(&room)), room.name);
        if let Some((usable, name)) = rooms(proc, &cgroups).map(usable).min()
            && usable < needed
        {
            let why = format!("{name} leaves {} for it", in_words(usable));
            return Err(io::Error::new(ErrorKind::OutOfMemory, why));
        }
        let length = CHUNK.min(size - offset);
        taken += length;
        // Where the kernel has none at hand, each try can take long.
        has_huge_pages = has_huge_pages && fill_with_huge_pages(file, offset..offset + length);
        loop {
            match posix_fallocate(file, offset as i64, length as i64) {
                Err(Errno::EINTR) => {}
                outcome => return Ok(outcome?),
            }
        }
    };
    let outcome = short.iter().try_for_each(|(file, length)| {
        (*length..size).step_by(CHUNK as usize).try_for_each(|offset| take(*file, offset))
    });
    if outcome.is_err() {
        for (file, length) in short {
            if let Err(error) = ftruncate(file, length as i64) {
                tracing::debug!(%error, "cannot give memory back");
            }
        }
    }
    outcome
}
