//! `rankwatch exec`: a keeper with `python script.py` as its worker, or any command whose
//! processes each get a keeper as a sidecar.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rankwatch_keeper::health::HostCheckSettings;
use rankwatch_keeper::{Settings, WorkerSource};

use crate::options::Options;
use crate::place::Place;
use crate::run::ANNOUNCED;
use crate::{Installation, Next};

/// Makes `exec` the sidecar of the process with this id, whose socket is on stdin.
pub const ADOPT: &str = "_RANKWATCH_ADOPT";

pub fn exec(
    options: &Options,
    words: Vec<OsString>,
    installation: &Installation,
) -> Result<Next, String> {
    let state_dir = options.state_dir()?;
    let adopted = env::var(ADOPT).ok().and_then(|pid| pid.parse().ok());
    let place = Place::find();
    if let Some(place) = place.as_ref().filter(|_| adopted.is_none()) {
        for (name, value) in place.missing()? {
            // SAFETY: this process has no other thread yet.
            unsafe { env::set_var(name, value) };
        }
    }
    let is_first =
        env::var("LOCAL_RANK").or_else(|_| env::var("RANK")).ok().is_none_or(|rank| rank == "0");
    let announces = env::var_os(ANNOUNCED).is_none() && is_first;
    let worker_source = match (adopted, words.split_first()) {
        (Some(pid), _) => {
            let socket =
                io::stdin().as_fd().try_clone_to_owned().map_err(|error| error.to_string())?;
            let mut python = Command::new(&installation.python);
            python.args(["-c", ""]).env("PYTHONPATH", boot_path(installation)).env_remove(ADOPT);
            WorkerSource::Adopt { pid, socket: socket.into(), python }
        }
        (None, Some((first, rest))) if first == "--" => {
            let command = any_command(options, rest, installation)?;
            if announces {
                // It may be a launcher that starts each rank with `rankwatch exec`.
                options
                    .announce(rest.iter().any(|word| word.to_string_lossy().contains("rankwatch")));
            }
            if state_dir.is_none() {
                return Err(become_command(command));
            }
            let Err(error) = rankwatch_keeper::run_until_saved(command);
            return Err(error.to_string());
        }
        (None, _) => WorkerSource::Start(python_command(options, words, installation)?),
    };
    if announces {
        options.announce(adopted.is_none());
    }
    let mut config = options.config();
    if adopted.is_some() {
        config.restarts = 0;
    }
    if let Some(kill_wait) = place.as_ref().and_then(Place::notice) {
        // Whoever sets the grace knows of a longer notice, such as that of `sbatch --signal`.
        config.notice = if options.has_grace() { config.grace } else { Some(kill_wait) };
        config.notice_is_certain = true;
    }
    let settings = Settings {
        config,
        launch: place.and_then(|place| place.launch()),
        report_dir: options.report_dir(),
        ports: options.ports(),
        token: env::var_os("RANKWATCH_TOKEN"),
        state_dir,
        on_incident: options.on_incident(),
        on_event: options.on_event(),
        metrics: options.metrics.clone(),
        host_check: HostCheckSettings {
            program: installation.program(),
            command: options.host_check(),
        },
        worker_source,
    };
    let Err(error) = rankwatch_keeper::keep(settings);
    Err(error.to_string())
}

/// Python imports `sitecustomize` from the first entry, before any script.
fn boot_path(installation: &Installation) -> OsString {
    let mut path = installation.package.join("_boot").into_os_string();
    if let Some(users) = env::var_os("PYTHONPATH") {
        path.extend([":".as_ref(), users.as_os_str()]);
    }
    path
}

fn python_command(
    options: &Options,
    words: Vec<OsString>,
    installation: &Installation,
) -> Result<Command, String> {
    let python = env::var_os("PYTHON_EXEC").filter(|_| env::var_os(ANNOUNCED).is_some());
    let mut command = Command::new(python.unwrap_or(installation.python.clone().into()));
    command.args(python_arguments(words)?).env_remove(ANNOUNCED);
    command.env("PYTHONPATH", boot_path(installation));
    if options.share_gpu {
        share_gpu(&mut command);
    }
    Ok(command)
}

/// NCCL refuses two ranks on one GPU unless it takes them for different hosts.
fn share_gpu(command: &mut Command) {
    command.env("NCCL_HOSTID", format!("rankwatch-{}", std::process::id()));
    command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("LOCAL_RANK", "0")]);
}

fn any_command(
    options: &Options,
    words: &[OsString],
    installation: &Installation,
) -> Result<Command, String> {
    let (program, arguments) = words
        .split_first()
        .ok_or("no command is given: try `rankwatch exec -- accelerate launch train.py`")?;
    let mut command = Command::new(program);
    command.args(arguments).envs(options.variables()).env(ANNOUNCED, "1");
    command.env("PYTHONPATH", boot_path(installation));
    if options.share_gpu && env::var_os("RANK").is_some() {
        share_gpu(&mut command);
    }
    Ok(command)
}

/// Returns only if that fails, and says why.
fn become_command(mut command: Command) -> String {
    let error = command.exec();
    format!("cannot start {}: {error}", command.get_program().display())
}

/// Checks `[-u] [--local_rank=N] (SCRIPT | -m MODULE) ARGS`, and moves the local rank to `ARGS`.
fn python_arguments(words: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let (mut arguments, mut local_rank) = (Vec::new(), Vec::new());
    let mut words = words.into_iter();
    loop {
        let word = words.next().ok_or("no script is given: try `rankwatch exec train.py`")?;
        let text = word.to_string_lossy().into_owned();
        match text.replace('_', "-").as_str() {
            "-u" => arguments.push(word),
            "--local-rank" => local_rank.extend([word].into_iter().chain(words.next())),
            flag if flag.starts_with("--local-rank=") => local_rank.push(word),
            "-m" => {
                arguments.extend([word, words.next().ok_or("-m needs the name of a module")?]);
                break;
            }
            flag if flag.starts_with('-') => {
                return Err(format!("unknown option {text}: see `rankwatch exec --help`"));
            }
            _ => {
                let found = Path::new(&word).metadata();
                found.map_err(|error| format!("cannot open the script {text}: {error}"))?;
                arguments.push(word);
                break;
            }
        }
    }
    Ok(arguments.into_iter().chain(local_rank).chain(words).collect())
}
