//! Prepares the command line and the variables for clap.

use std::env;
use std::ffi::OsString;

use clap::Args;

use super::Options;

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
