//! Prepares the command line and the variables for clap.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::Args;

use super::Options;

// Asking torchrun itself would take an import of torch before any option is checked.
const TORCHRUN_FLAGS: &str = "--standalone --module --no-python --run-path --virtual-local-rank";
const TORCHRUN_VALUED: &str = "--nnodes --nproc-per-node --rdzv-backend --rdzv-endpoint --rdzv-id \
    --rdzv-conf --max-restarts --monitor-interval --start-method --event-log-handler --role \
    --log-dir --redirects --tee --local-ranks-filter --duplicate-stdout-filters \
    --duplicate-stderr-filters --node-rank --master-addr --master-port --local-addr --logs-specs \
    --numa-binding --signals-to-handle --shutdown-timeout";

/// Checks the variables first, so that a bad one is named, and takes an empty one for unset.
pub fn check_variables(mut command: clap::Command) -> Result<clap::Command, String> {
    let plain =
        || Options::augment_args(clap::Command::new("")).mut_args(|option| option.env(None));
    for option in Options::augment_args(clap::Command::new("")).get_arguments() {
        let Some((name, value)) =
            option.get_env().and_then(|name| Some((name, env::var_os(name)?)))
        else {
            continue;
        };
        if value.is_empty() {
            for subcommand in ["run", "exec"] {
                command = command.mut_subcommand(subcommand, |subcommand| {
                    subcommand.mut_arg(option.get_id(), |option| option.env(None))
                });
            }
        } else if let Err(error) = plain()
            .mut_arg(option.get_id(), |option| option.env(name.to_owned()))
            .try_get_matches_from([""])
        {
            let why = std::error::Error::source(&error)
                .map_or("write 1 or 0".to_owned(), ToString::to_string);
            return Err(format!("{}={} is not valid: {why}", name.display(), value.display()));
        }
    }
    Ok(command)
}

/// Splits the command line of `run` or `exec` into our options, wherever they stand before the
/// script, and the rest.
pub fn split(arguments: Vec<OsString>) -> (Vec<OsString>, Vec<OsString>) {
    let known = Options::augment_args(clap::Command::new(""));
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let mut subcommand: Option<OsString> = None;
    let mut words = arguments.iter().cloned().peekable();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let (name, has_value) =
            text.split_once('=').map_or((&*text, false), |(name, _)| (name, true));
        // torchrun takes both spellings, so its users type both.
        let name = name.replace('_', "-");
        let long = name.strip_prefix("--");
        if let Some(option) = known.get_arguments().find(|option| option.get_long() == long) {
            ours.push(OsString::from_vec(
                [name.as_bytes(), &word.as_bytes()[name.len()..]].concat(),
            ));
            if !has_value && option.get_action().takes_values() {
                ours.extend(words.next());
            }
            continue;
        }
        let form = match &subcommand {
            None if word == "run" || word == "exec" => {
                subcommand = Some(word);
                continue;
            }
            // Some launchers put this right after the program's name.
            None if name == "--local-rank" => Form::Valued,
            None => return (arguments, Vec::new()),
            Some(_) if word == "--help" || word == "-h" => {
                ours.push(word);
                continue;
            }
            Some(_) if word == "--" || !name.starts_with('-') => {
                theirs.push(word);
                break;
            }
            Some(subcommand) if subcommand == "run" => Form::in_torchrun(&name),
            Some(_) => Form::in_exec(&name),
        };
        theirs.push(word);
        match form {
            _ if has_value => {}
            Form::Flag => {}
            Form::Valued => theirs.extend(words.next()),
            Form::Unknown
                if words.peek().is_some_and(|next| next.as_bytes().starts_with(b"--")) => {}
            // The next word may be its value or the script, whose arguments are never ours.
            Form::Unknown => break,
        }
    }
    let Some(subcommand) = subcommand else { return (arguments, Vec::new()) };
    ours.insert(0, subcommand);
    theirs.extend(words);
    (ours, theirs)
}

/// Whether an option that is not ours takes the next word.
enum Form {
    Flag,
    Valued,
    Unknown,
}

impl Form {
    fn in_exec(name: &str) -> Self {
        match name {
            "-u" | "-m" => Self::Flag,
            "--local-rank" => Self::Valued,
            _ => Self::Unknown,
        }
    }

    fn in_torchrun(name: &str) -> Self {
        // torchrun takes any start of a name that is unambiguous.
        let is_among = |names: &str| names.split(' ').any(|known| known.starts_with(name));
        match name {
            "-m" => Self::Flag,
            "-r" | "-t" => Self::Valued,
            // As `-t3`.
            _ if name.starts_with("-r") || name.starts_with("-t") => Self::Flag,
            _ if is_among(TORCHRUN_VALUED) => Self::Valued,
            _ if is_among(TORCHRUN_FLAGS) => Self::Flag,
            _ => Self::Unknown,
        }
    }
}
