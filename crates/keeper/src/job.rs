//! What the launcher's variables say about this rank, before it has joined.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blake2::{Blake2s256, Digest};
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::incident;

use crate::sys::or_log::OrLog;

/// An incident file that is older than this cannot be from a rank that started with this one.
const EARLIER_RUN: Duration = Duration::from_secs(5);

/// What torchrun leaves between SIGTERM and SIGKILL, unless it is told otherwise.
const TORCHRUN_NOTICE: u32 = 30;
const RESTART_COUNT: &str = "TORCHELASTIC_RESTART_COUNT";
const MAX_RESTARTS: &str = "TORCHELASTIC_MAX_RESTARTS";
/// Lets a drill run several hosts on one machine.
const HOST: &str = "_RANKWATCH_HOST";

pub fn number(variable: &str) -> Option<u32> {
    env::var(variable).ok()?.trim().parse().ok()
}

pub fn host() -> String {
    let name = env::var_os(HOST).or_else(|| nix::unistd::gethostname().ok());
    name.unwrap_or_default().to_string_lossy().into_owned()
}

pub fn under_torchrun() -> bool {
    env::var_os("TORCHELASTIC_RUN_ID").is_some()
}

/// What torchrun calls the job in all its attempts, on all hosts.
pub fn run_id() -> Option<String> {
    env::var("TORCHELASTIC_RUN_ID").ok().filter(|id| id != "none")
}

pub fn short_hash(text: &str) -> String {
    Blake2s256::digest(text)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Fills in what the launcher's variables say.
pub fn complete(config: &mut JobConfig, launch: Option<String>, report_dir: &Path) {
    // Each of torchrun's attempts has room for its warm restarts, so that the count only rises.
    let noted = attempt_note().and_then(|note| fs::read_to_string(note).ok()?.parse::<u32>().ok());
    config.attempt = first_in_room(config).max(noted.map_or(0, |last| last.saturating_add(1)));
    note_attempt(config);
    config.job = name(launch.or_else(torchruns_launch), report_dir, config.attempt);
    if under_torchrun() {
        let given = number("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
        config.notice = Some(Duration::from_secs(given.unwrap_or(TORCHRUN_NOTICE).into()));
        // The default says nothing of the scheduler or the container that torchrun runs in.
        config.notice_is_certain = given.is_some();
    }
}

fn first_in_room(config: &JobConfig) -> u32 {
    number(RESTART_COUNT).unwrap_or(0).saturating_mul(config.restarts + 1)
}

/// Restarts that are given back outgrow the room, and torchrun's next attempt must count on.
pub fn note_attempt(config: &JobConfig) {
    let attempt = config.attempt;
    let has_outgrown = attempt > first_in_room(config).saturating_add(config.restarts);
    if let Some(note) = attempt_note().filter(|_| has_outgrown) {
        // Its file system may hang.
        let write = move || fs::write(note, attempt.to_string()).or_log("note the attempt");
        std::thread::Builder::new().spawn(write).or_log("start a thread");
    }
}

fn attempt_note() -> Option<PathBuf> {
    Some(launch_folder()?.join(format!("rankwatch-attempt-{}", number("LOCAL_RANK")?)))
}

/// What tells a worker about warm restarts. The two are equal when none is left.
pub fn variables(config: &JobConfig) -> impl Iterator<Item = (&'static str, String)> {
    let [used, allowed] = [RESTART_COUNT, MAX_RESTARTS].map(|name| number(name).unwrap_or(0));
    let later = u64::from(allowed.saturating_sub(used)) * (u64::from(config.restarts) + 1);
    let left = config.restarts.saturating_sub(config.restarts_used);
    let most = u64::from(config.attempt) + u64::from(left) + later;
    let variables = [(RESTART_COUNT, config.attempt.to_string()), (MAX_RESTARTS, most.to_string())];
    (config.restarts > 0 || config.elastic).then_some(variables).into_iter().flatten()
}

/// Where torchrun looks for the reason why this rank failed.
pub fn error_file() -> Option<PathBuf> {
    env::var_os("TORCHELASTIC_ERROR_FILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn torchruns_launch() -> Option<String> {
    Some(format!("{} {}", host(), launch_folder()?.display()))
}

fn launch_folder() -> Option<PathBuf> {
    // The error file is <folder of this launch>/attempt_<n>/<local rank>/error.json.
    let file = error_file()?;
    let attempt = file.ancestors().nth(2)?;
    let folder = attempt.parent()?;
    attempt.file_name()?.to_str()?.starts_with("attempt_").then(|| folder.to_owned())
}

/// Names the job. The ranks of one launch get the same name, so they share an incident even if
/// they fail before they have met.
fn name(launch: Option<String>, report_dir: &Path, attempt: u32) -> String {
    let seed = launch.unwrap_or_else(|| {
        format!("{} {} {}", host(), std::process::id(), crate::sys::clock::unix_time())
    });
    let mut digest = Blake2s256::digest(seed);
    loop {
        let name: String = digest[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        let written = report_dir.join(incident::file_name(&name, attempt, 0)).metadata();
        let age =
            written.and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        // torchrun does not count a restart that another host caused.
        if age.is_none_or(|age| age < EARLIER_RUN) {
            return name;
        }
        digest = Blake2s256::digest(digest);
    }
}
