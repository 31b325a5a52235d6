//! The options of `run` and `exec`.

mod command_line;
mod misspelt;
mod torch;
mod values;

use std::env;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use rankwatch_core::types::config::{JobConfig, Policy};
use rankwatch_core::types::duration::Limit;

pub use command_line::{check_variables, split};
use torch::{monitoring_is_off, policy_from_torch};
pub use values::path;
use values::{
    Typed, address, count, limit, ports, positive_count, positive_limit, runs_script, timeout,
    words,
};

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn can_run(program: &Path) -> bool {
    let is_program = |path: PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.components().count() > 1 {
        return is_program(program.to_owned());
    }
    let folders = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&folders).any(|folder| is_program(folder.join(program)))
}

#[derive(Args)]
#[command(args_override_self = true)]
#[command(after_help = "Durations read 500ms, 30s, 10m, 1h30m, 01:30:00, bare seconds or never.")]
pub struct Options {
    /// What a fault does to the workers: raise, teardown, kill or observe [default: raise]
    #[arg(long, env = "RANKWATCH_POLICY")]
    policy: Option<Policy>,
    /// How long a collective may wait for a live rank, or auto to act within a minute on one that is stuck [default: the group's own timeout]
    #[arg(long, env = "RANKWATCH_TIMEOUT", value_name = "DURATION", value_parser = timeout)]
    timeout: Option<Typed<Option<Limit>>>,
    /// After this wait, say who is late and where [default: 30s]
    #[arg(long, env = "RANKWATCH_WARN_AFTER", value_name = "DURATION", value_parser = limit)]
    warn_after: Option<Typed<Limit>>,
    /// When a stopped or frozen worker becomes a fault [default: 30s]
    #[arg(long, env = "RANKWATCH_UNRESPONSIVE", value_name = "DURATION", value_parser = positive_limit)]
    unresponsive: Option<Typed<Limit>>,
    /// When a silent host becomes a fault [default: 10s]
    #[arg(long, env = "RANKWATCH_UNREACHABLE", value_name = "DURATION", value_parser = positive_limit)]
    unreachable: Option<Typed<Limit>>,
    /// Time for handlers, once the job is ending [default: 30s]
    #[arg(long, env = "RANKWATCH_GRACE", value_name = "DURATION", value_parser = limit)]
    grace: Option<Typed<Limit>>,
    /// Where incident files go
    #[arg(
        long,
        env = "RANKWATCH_REPORT_DIR",
        value_name = "DIR",
        value_parser = path(),
        default_value = "./rankwatch-reports"
    )]
    report_dir: PathBuf,
    /// A command to run once for each incident, with the file's path as its last argument
    #[arg(long, env = "RANKWATCH_ON_INCIDENT", value_name = "COMMAND", value_parser = words, hide_env_values = true)]
    on_incident: Option<Typed<Vec<OsString>>>,
    /// A command to run once for each event of the history, which it gets on stdin
    #[arg(long, env = "RANKWATCH_ON_EVENT", value_name = "COMMAND", value_parser = words, hide_env_values = true)]
    on_event: Option<Typed<Vec<OsString>>>,
    /// Serve /metrics there, on rank 0's host, in Prometheus's text format
    #[arg(long, env = "RANKWATCH_METRICS", value_name = "HOST:PORT", value_parser = address)]
    pub metrics: Option<String>,
    /// The site's own check of a host after a fault. A status other than 0 means unhealthy
    #[arg(long, env = "RANKWATCH_HOST_CHECK", value_name = "COMMAND", value_parser = words, hide_env_values = true)]
    host_check: Option<Typed<Vec<OsString>>>,
    /// How often a failed job is started again, warm [default: 0]
    #[arg(long, env = "RANKWATCH_RESTARTS", value_name = "N", value_parser = count, allow_negative_numbers = true)]
    restarts: Option<u16>,
    /// How many steps' batches may be left out because they fail again on replay [default: 0]
    #[arg(long, env = "RANKWATCH_MAX_SKIPS", value_name = "N", value_parser = count, allow_negative_numbers = true)]
    max_skips: Option<u16>,
    /// How far the next workers get before a fault: the imports, or the script up to State() [default: imports]
    #[arg(long, env = "RANKWATCH_STANDBY", value_name = "imports|script", value_parser = runs_script)]
    standby: Option<Typed<bool>>,
    /// Where rankwatch.State is saved and resumed from, shared by all hosts
    #[arg(long, env = "RANKWATCH_STATE_DIR", value_name = "DIR", value_parser = path())]
    state_dir: Option<PathBuf>,
    /// How often the last commit is saved there [default: 10m]
    #[arg(long, env = "RANKWATCH_SAVE_EVERY", value_name = "DURATION", value_parser = limit)]
    save_every: Option<Typed<Limit>>,
    /// How many saves stay there [default: 3]
    #[arg(long, env = "RANKWATCH_KEEP_SAVES", value_name = "N", value_parser = positive_count, allow_negative_numbers = true)]
    keep_saves: Option<u16>,

    /// Resume from a save whose settings differ from this job's. The script's settings win
    #[arg(long, env = "RANKWATCH_RESUME_ANYWAY", action = ArgAction::SetTrue, value_parser = BoolishValueParser::new())]
    resume_anyway: bool,

    /// The ports on which keepers may listen, as FIRST-LAST [default: any]
    #[arg(long, env = "RANKWATCH_PORTS", value_name = "RANGE", value_parser = ports)]
    ports: Option<Typed<Option<RangeInclusive<u16>>>>,
    /// Let all local ranks use one GPU through real NCCL, for drills and tests
    #[arg(long, env = "RANKWATCH_SHARE_GPU", action = ArgAction::SetTrue, value_parser = BoolishValueParser::new())]
    pub share_gpu: bool,
}

impl Options {
    fn policy(&self) -> Policy {
        self.policy.or_else(|| policy_from_torch().map(|(policy, _)| policy)).unwrap_or_default()
    }

    fn standby_script(&self) -> bool {
        self.standby.as_ref().is_some_and(|typed| typed.value)
    }

    pub fn config(&self) -> JobConfig {
        let mut default = JobConfig::default();
        if monitoring_is_off() {
            default.unresponsive = None;
        }
        let given = |option: &Option<Typed<Limit>>| option.as_ref().map(|typed| typed.value);
        JobConfig {
            policy: self.policy(),
            timeout: self.timeout.as_ref().and_then(|typed| typed.value),
            auto_timeout: self.timeout.as_ref().is_some_and(|typed| typed.value.is_none()),
            warn_after: given(&self.warn_after).unwrap_or(default.warn_after),
            unresponsive: given(&self.unresponsive).unwrap_or(default.unresponsive),
            unreachable: given(&self.unreachable).unwrap_or(default.unreachable),
            grace: given(&self.grace).unwrap_or(default.grace),
            restarts: self.restarts.unwrap_or(0).into(),
            max_skips: self.max_skips.unwrap_or(0).into(),
            standby_script: self.standby_script(),
            save_every: given(&self.save_every).unwrap_or(default.save_every),
            keep_saves: self.keep_saves.map_or(default.keep_saves, Into::into),
            resume_anyway: self.resume_anyway,
            ..default
        }
    }

    pub fn has_grace(&self) -> bool {
        self.grace.is_some()
    }

    /// Absolute, since the script may change its working folder.
    pub fn report_dir(&self) -> PathBuf {
        absolute(&self.report_dir)
    }

    /// An error, since a job that cannot save would find that out when it is too late.
    pub fn state_dir(&self) -> Result<Option<PathBuf>, String> {
        let Some(folder) = self.state_dir.as_deref().map(absolute) else { return Ok(None) };
        match rankwatch_keeper::check_folder(&folder) {
            Ok(()) => Ok(Some(folder)),
            Err(error) => Err(format!(
                "cannot write to the state folder {}: {error}. Choose another with --state-dir.",
                folder.display()
            )),
        }
    }

    pub fn on_incident(&self) -> Vec<OsString> {
        self.on_incident.clone().map(|typed| typed.value).unwrap_or_default()
    }

    pub fn host_check(&self) -> Vec<OsString> {
        self.host_check.clone().map(|typed| typed.value).unwrap_or_default()
    }

    pub fn on_event(&self) -> Vec<OsString> {
        self.on_event.clone().map(|typed| typed.value).unwrap_or_default()
    }

    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.ports.clone()?.value
    }

    /// Says what the user should know before the job starts.
    pub fn announce(&self, can_restart: bool) {
        let warn = |text: &str| rankwatch_keeper::say(&[format!("warning: {text}")]);
        for sentence in misspelt::variables() {
            warn(&sentence);
        }
        if self.restarts > Some(0) && !self.policy().intervenes() {
            warn("the policy observe ends no worker, so --restarts has no effect");
        } else if self.restarts > Some(0) && !can_restart {
            warn(
                "--restarts has no effect here: for restarts, the launcher must start each rank with `rankwatch exec SCRIPT`",
            );
        }
        if self.max_skips > Some(0) && self.restarts.unwrap_or(0) == 0 {
            warn("without --restarts no step is replayed, so --max-skips has no effect");
        }
        if self.standby_script() && self.restarts.unwrap_or(0) == 0 {
            warn("there are no --restarts, so --standby has no effect");
        }
        let for_saves = [
            ("--save-every", self.save_every.is_some()),
            ("--keep-saves", self.keep_saves.is_some()),
            ("--resume-anyway", self.resume_anyway),
        ];
        for (option, is_given) in for_saves {
            if is_given && self.state_dir.is_none() {
                warn(&format!("there is no --state-dir, so {option} has no effect"));
            }
        }
        let commands = [
            ("--on-incident", self.on_incident()),
            ("--on-event", self.on_event()),
            ("--host-check", self.host_check()),
        ];
        for (option, words) in commands {
            if let Some(program) = words.first().map(Path::new).filter(|program| !can_run(program))
            {
                let program = program.display();
                warn(&format!("the {option} command {program} is not a program that can be run"));
            }
        }
        if let (None, Some((_, sentence))) = (self.policy, policy_from_torch()) {
            rankwatch_keeper::say(&[sentence]);
        }
        let folder = self.report_dir();
        if let Err(error) = rankwatch_keeper::check_folder(&folder) {
            warn(&format!(
                "cannot write to the report folder {}: {error}. The job is watched, but \
                 leaves no incident file; choose another folder with --report-dir.",
                folder.display()
            ));
        }
    }

    /// The variables that give `rankwatch exec` these options.
    pub fn variables(&self) -> Vec<(String, OsString)> {
        let text =
            |option: &Option<Typed<Limit>>| option.as_ref().map(|typed| typed.text.clone().into());
        let values = [
            ("POLICY", Some(self.policy().name().into())),
            ("TIMEOUT", self.timeout.as_ref().map(|typed| typed.text.clone().into())),
            ("WARN_AFTER", text(&self.warn_after)),
            ("UNRESPONSIVE", text(&self.unresponsive)),
            ("UNREACHABLE", text(&self.unreachable)),
            ("GRACE", text(&self.grace)),
            ("REPORT_DIR", Some(self.report_dir().into())),
            ("ON_INCIDENT", self.on_incident.as_ref().map(|typed| typed.text.clone().into())),
            ("ON_EVENT", self.on_event.as_ref().map(|typed| typed.text.clone().into())),
            ("METRICS", self.metrics.clone().map(Into::into)),
            ("HOST_CHECK", self.host_check.as_ref().map(|typed| typed.text.clone().into())),
            ("RESTARTS", self.restarts.map(|count| count.to_string().into())),
            ("MAX_SKIPS", self.max_skips.map(|count| count.to_string().into())),
            ("STANDBY", self.standby.as_ref().map(|typed| typed.text.clone().into())),
            ("STATE_DIR", self.state_dir.as_deref().map(|folder| absolute(folder).into())),
            ("SAVE_EVERY", text(&self.save_every)),
            ("KEEP_SAVES", self.keep_saves.map(|count| count.to_string().into())),
            ("RESUME_ANYWAY", self.resume_anyway.then(|| "1".into())),
            ("PORTS", self.ports.as_ref().map(|typed| typed.text.clone().into())),
            ("SHARE_GPU", self.share_gpu.then(|| "1".into())),
        ];
        let set = values
            .into_iter()
            .filter_map(|(name, value)| Some((format!("RANKWATCH_{name}"), value?)));
        set.collect()
    }
}
