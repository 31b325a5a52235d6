//! The options of `run` and `exec`, and PyTorch's variables that stand in for some of them.

use std::env;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};
use rankwatch_core::duration::{self, Limit};
use rankwatch_core::terms::{Policy, Terms};

const POLICY_VARIABLES: [&str; 2] =
    ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"];

/// A value as it was typed, to hand on to the ranks, and as it was understood.
#[derive(Clone)]
pub struct Typed<T> {
    text: String,
    value: T,
}

fn limit(text: &str) -> Result<Typed<Limit>, duration::BadDuration> {
    Ok(Typed { text: text.to_owned(), value: duration::parse(text)? })
}

/// Zero would make a fault of every job.
fn positive_limit(text: &str) -> Result<Typed<Limit>, String> {
    match limit(text) {
        Ok(typed) if typed.value.is_some_and(|it| it.is_zero()) => {
            Err("the limit must be above zero: for no limit, write never".to_owned())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn ports(text: &str) -> Result<Typed<Option<RangeInclusive<u16>>>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let value = match (first.trim().parse(), last.trim().parse()) {
        _ if text.trim().eq_ignore_ascii_case("any") => None,
        (Ok(first @ 1..), Ok(last)) if first <= last => Some(first..=last),
        _ => return Err("write a range such as 29600-29699, with a port for each rank of a host"),
    };
    Ok(Typed { text: text.to_owned(), value })
}

fn count(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number from 0 to 65535")
}

fn words(text: &str) -> Result<Typed<Vec<OsString>>, &'static str> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    let shell_syntax = ["|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1"];
    if words.iter().any(|word| shell_syntax.contains(&word.as_str())) {
        return Err("no shell runs this command, so put pipes and redirections in a script");
    }
    let mut value: Vec<OsString> = words.into_iter().map(Into::into).collect();
    let program = value.first_mut().ok_or("name a program")?;
    if let (Some(rest), Some(home)) =
        (program.to_str().and_then(|it| it.strip_prefix("~/")), env::home_dir())
    {
        *program = home.join(rest).into();
    }
    Ok(Typed { text: text.to_owned(), value })
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

fn can_run(program: &Path) -> bool {
    let is_program = |path: PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    if program.components().count() > 1 {
        return is_program(program.to_owned());
    }
    let folders = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&folders).any(|folder| is_program(folder.join(program)))
}

#[derive(Args)]
#[command(args_override_self = true)]
#[command(after_help = "Durations read 500ms, 30s, 10m, 2h, bare seconds or never.")]
pub struct Options {
    /// What a fault does to the workers: raise, teardown, kill or observe [default: raise]
    #[arg(long, env = "RANKWATCH_POLICY")]
    policy: Option<Policy>,
    /// How long a collective may wait for a live rank [default: the group's own timeout]
    #[arg(long, env = "RANKWATCH_TIMEOUT", value_name = "DURATION", value_parser = positive_limit)]
    timeout: Option<Typed<Limit>>,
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
        default_value = "./rankwatch-reports"
    )]
    report_dir: PathBuf,
    /// A command to run once for each incident, with the file's path as its last argument
    #[arg(long, env = "RANKWATCH_ON_INCIDENT", value_name = "COMMAND", value_parser = words)]
    on_incident: Option<Typed<Vec<OsString>>>,
    /// How often a failed job is started again, warm [default: 0]
    #[arg(long, env = "RANKWATCH_RESTARTS", value_name = "N", value_parser = count, allow_negative_numbers = true)]
    restarts: Option<u16>,
    /// Where rankwatch.State is saved and resumed from, shared by all hosts
    #[arg(long, env = "RANKWATCH_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// How often the last commit is saved there [default: 10m]
    #[arg(long, env = "RANKWATCH_SAVE_EVERY", value_name = "DURATION", value_parser = limit)]
    save_every: Option<Typed<Limit>>,
    /// The ports on which keepers may listen, as FIRST-LAST [default: any]
    #[arg(long, env = "RANKWATCH_PORTS", value_name = "RANGE", value_parser = ports)]
    ports: Option<Typed<Option<RangeInclusive<u16>>>>,
    /// Let all local ranks use one GPU through real NCCL, for drills and tests
    #[arg(long, env = "RANKWATCH_SHARE_GPU", action = ArgAction::SetTrue, value_parser = BoolishValueParser::new())]
    pub share_gpu: bool,
}

/// Checks the variables first, so that a bad one is named, and takes an empty one for unset.
pub fn check_variables(mut command: clap::Command) -> Result<clap::Command, String> {
    let plain = || Options::augment_args(clap::Command::new("")).mut_args(|it| it.env(None));
    for option in Options::augment_args(clap::Command::new("")).get_arguments() {
        let Some((name, value)) = option.get_env().and_then(|it| Some((it, env::var_os(it)?)))
        else {
            continue;
        };
        if value.is_empty() {
            for subcommand in ["run", "exec"] {
                command = command.mut_subcommand(subcommand, |it| {
                    it.mut_arg(option.get_id(), |it| it.env(None))
                });
            }
        } else if let Err(error) = plain()
            .mut_arg(option.get_id(), |it| it.env(name.to_owned()))
            .try_get_matches_from([""])
        {
            let why = std::error::Error::source(&error)
                .map_or("write 1 or 0".to_owned(), ToString::to_string);
            return Err(format!("{}={} is not valid: {why}", name.display(), value.display()));
        }
    }
    Ok(command)
}

/// Splits the command line of `run` or `exec` at the first word that is not one of our options.
pub fn split(mut arguments: Vec<OsString>) -> (Vec<OsString>, Vec<OsString>) {
    // Some launchers put this right after the program's name.
    let is_local_rank = |word: &OsString| {
        word.to_str().is_some_and(|it| it.replace('_', "-").starts_with("--local-rank="))
    };
    let mut theirs = Vec::new();
    if arguments.first().is_some_and(is_local_rank) {
        theirs.push(arguments.remove(0));
    }
    if !arguments.first().is_some_and(|word| word == "run" || word == "exec") {
        return (arguments, theirs);
    }
    let known = Options::augment_args(clap::Command::new(""));
    let mut words = arguments.into_iter();
    let mut ours: Vec<_> = words.next().into_iter().collect();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let (name, has_value) = text.split_once('=').map_or((&*text, false), |it| (it.0, true));
        // torchrun takes both spellings, so its users type both.
        let spelled = name.replace('_', "-");
        let option = known.get_arguments().find(|it| it.get_long() == spelled.strip_prefix("--"));
        if let Some(option) = option {
            let mut ours_now = word.clone();
            if spelled != name {
                ours_now = text.replacen(name, &spelled, 1).into();
            }
            ours.push(ours_now);
            if !has_value && option.get_action().takes_values() {
                ours.extend(words.next());
            }
        } else if word == "--help" || word == "-h" {
            ours.push(word);
        } else if ours[0] == "exec" && is_local_rank(&word) {
            theirs.push(word);
        } else {
            theirs.push(word);
            break;
        }
    }
    theirs.extend(words);
    (ours, theirs)
}

/// The policy that PyTorch's variable stands for, and the sentence that announces it.
fn policy_from_torch() -> Option<(Policy, String)> {
    let mut set =
        POLICY_VARIABLES.into_iter().filter_map(|name| Some((name, env::var(name).ok()?)));
    // torchrun fills in 1 where the user has set nothing.
    let filled_in = env::var_os("TORCHELASTIC_RUN_ID").is_some();
    let (name, value) = set.find(|(name, value)| {
        !(value.trim().is_empty() || filled_in && *name == POLICY_VARIABLES[0] && value == "1")
    })?;
    let policy = match value.trim() {
        "0" => Policy::Observe,
        "1" => Policy::Teardown,
        "2" => Policy::Raise,
        "3" => Policy::Kill,
        _ => {
            return Some((
                Policy::Raise,
                format!("{name}={value} is not 0, 1, 2 or 3: the policy is raise"),
            ));
        }
    };
    Some((policy, format!("{name}={value} selects the policy {policy}; --policy overrides it")))
}

fn monitoring_is_off() -> bool {
    let value = env::var("TORCH_NCCL_ENABLE_MONITORING").unwrap_or_default().to_ascii_lowercase();
    ["0", "n", "no", "f", "false"].contains(&value.trim())
}

impl Options {
    fn policy(&self) -> Policy {
        self.policy.or_else(|| policy_from_torch().map(|(policy, _)| policy)).unwrap_or_default()
    }

    pub fn terms(&self) -> Terms {
        let mut default = Terms::default();
        if monitoring_is_off() {
            default.unresponsive = None;
        }
        let given = |option: &Option<Typed<Limit>>| option.as_ref().map(|typed| typed.value);
        Terms {
            policy: self.policy(),
            timeout: given(&self.timeout),
            warn_after: given(&self.warn_after).unwrap_or(default.warn_after),
            unresponsive: given(&self.unresponsive).unwrap_or(default.unresponsive),
            unreachable: given(&self.unreachable).unwrap_or(default.unreachable),
            grace: given(&self.grace).unwrap_or(default.grace),
            restarts: self.restarts.unwrap_or(0).into(),
            save_every: given(&self.save_every).unwrap_or(default.save_every),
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

    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.ports.clone()?.value
    }

    /// Says what the user should know before the job starts.
    pub fn announce(&self, can_restart: bool) {
        let warn = |text: &str| rankwatch_keeper::say(&[format!("warning: {text}")]);
        if self.restarts > Some(0) && !self.policy().intervenes() {
            warn("the policy observe ends no worker, so --restarts has no effect");
        } else if self.restarts > Some(0) && !can_restart {
            warn(
                "--restarts has no effect here: for restarts, the launcher must start each rank with `rankwatch exec SCRIPT`",
            );
        }
        if self.save_every.is_some() && self.state_dir.is_none() {
            warn("there is no --state-dir, so --save-every has no effect");
        }
        if let Some(program) = self.on_incident().first().map(Path::new).filter(|it| !can_run(it)) {
            warn(&format!(
                "the --on-incident command {} is not a program that can be run",
                program.display()
            ));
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
        let text = |option: &Option<Typed<Limit>>| option.as_ref().map(|it| it.text.clone().into());
        let values: [(&str, Option<OsString>); 13] = [
            ("POLICY", Some(self.policy().name().into())),
            ("TIMEOUT", text(&self.timeout)),
            ("WARN_AFTER", text(&self.warn_after)),
            ("UNRESPONSIVE", text(&self.unresponsive)),
            ("UNREACHABLE", text(&self.unreachable)),
            ("GRACE", text(&self.grace)),
            ("REPORT_DIR", Some(self.report_dir().into())),
            ("ON_INCIDENT", self.on_incident.as_ref().map(|it| it.text.clone().into())),
            ("RESTARTS", self.restarts.map(|it| it.to_string().into())),
            ("STATE_DIR", self.state_dir.as_deref().map(|it| absolute(it).into())),
            ("SAVE_EVERY", text(&self.save_every)),
            ("PORTS", self.ports.as_ref().map(|it| it.text.clone().into())),
            ("SHARE_GPU", self.share_gpu.then(|| "1".into())),
        ];
        let set = values
            .into_iter()
            .filter_map(|(name, value)| Some((format!("RANKWATCH_{name}"), value?)));
        set.collect()
    }
}
