//! What the launcher's variables say about this rank, before it has joined.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blake2::{Blake2s256, Digest};
use rankwatch_core::types::config::JobConfig;
use rankwatch_core::types::incident;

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
    config.attempt = number(RESTART_COUNT).unwrap_or(0).saturating_mul(config.restarts + 1);
    config.job = name(launch.or_else(torchruns_launch), report_dir, config.attempt);
    if under_torchrun() {
        let given = number("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
        config.notice = Some(Duration::from_secs(given.unwrap_or(TORCHRUN_NOTICE).into()));
        // The default says nothing of the scheduler or the container that torchrun runs in.
        config.notice_is_certain = given.is_some();
    }
}

/// What tells a worker about warm restarts.
pub fn variables(config: &JobConfig) -> impl Iterator<Item = (&'static str, String)> {
    let launches = u64::from(number(MAX_RESTARTS).unwrap_or(0)) + 1;
    // An attempt with more hosts uses no restart.
    let most = (launches * (u64::from(config.restarts) + 1) - 1).max(config.attempt.into());
    let variables = [(RESTART_COUNT, config.attempt.to_string()), (MAX_RESTARTS, most.to_string())];
    (config.restarts > 0 || config.elastic).then_some(variables).into_iter().flatten()
}

/// Where torchrun looks for the reason why this rank failed.
pub fn error_file() -> Option<PathBuf> {
    env::var_os("TORCHELASTIC_ERROR_FILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn torchruns_launch() -> Option<String> {
    // The error file is <folder of this launch>/attempt_<n>/<local rank>/error.json.
    let file = error_file()?;
    let attempt = file.ancestors().nth(2)?;
    let folder = attempt.parent()?.display();
    attempt.file_name()?.to_str()?.starts_with("attempt_").then(|| format!("{} {folder}", host()))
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
