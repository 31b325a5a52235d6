//! `rankwatch exec`: a keeper, with `python script.py` as its worker.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use rankwatch_keeper::Settings;

use crate::options::Options;
use crate::run::ANNOUNCED;
use crate::{Installation, Next};

pub fn exec(
    options: &Options,
    words: Vec<OsString>,
    installation: &Installation,
) -> Result<Next, String> {
    let python = env::var_os("PYTHON_EXEC").filter(|_| env::var_os(ANNOUNCED).is_some());
    let mut command = Command::new(python.unwrap_or(installation.python.clone().into()));
    command.args(python_arguments(words)?).env_remove(ANNOUNCED);

    // Python imports `sitecustomize` from here before the script, and that takes the entry out.
    let mut path = installation.package.join("_boot").into_os_string();
    if let Some(users) = env::var_os("PYTHONPATH") {
        path.extend([":".as_ref(), users.as_os_str()]);
    }
    command.env("PYTHONPATH", path);

    if options.share_gpu {
        // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        command.env("NCCL_HOSTID", format!("rankwatch-{}", std::process::id()));
        command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("LOCAL_RANK", "0")]);
    }
    let local_rank = env::var("LOCAL_RANK").or_else(|_| env::var("RANK"));
    if env::var_os(ANNOUNCED).is_none() && local_rank.ok().is_none_or(|rank| rank == "0") {
        options.announce();
    }
    let settings = Settings {
        terms: options.terms(),
        report_dir: options.report_dir(),
        ports: options.ports(),
        token: env::var_os("RANKWATCH_TOKEN"),
        command,
    };
    let Err(error) = rankwatch_keeper::keep(settings);
    Err(error.to_string())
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
            "--" => {
                return Err("only a Python script or module can be watched, not any command".into());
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
