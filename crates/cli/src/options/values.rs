//! Reads the values of options.

use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use nix::unistd::User;
use rankwatch_core::types::duration::{self, Limit};

/// A value as it was typed, to hand on to the ranks, and as it was understood.
#[derive(Clone)]
pub struct Typed<T> {
    pub text: String,
    pub value: T,
}

pub fn limit(text: &str) -> Result<Typed<Limit>, duration::BadDuration> {
    Ok(Typed { text: text.to_owned(), value: duration::parse(text)? })
}

/// Zero would make a fault of every job.
pub fn positive_limit(text: &str) -> Result<Typed<Limit>, String> {
    match limit(text) {
        Ok(typed) if typed.value.is_some_and(|limit| limit.is_zero()) => {
            Err("the limit must be above zero: for no limit, write never".to_owned())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// `None` is `auto`.
pub fn timeout(text: &str) -> Result<Typed<Option<Limit>>, String> {
    let value = match text.trim().eq_ignore_ascii_case("auto") {
        true => None,
        false => Some(positive_limit(text).map_err(|why| format!("{why}; or write auto"))?.value),
    };
    Ok(Typed { text: text.to_owned(), value })
}

pub fn runs_script(text: &str) -> Result<Typed<bool>, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        word @ ("imports" | "script") => {
            Ok(Typed { text: text.to_owned(), value: word == "script" })
        }
        _ => Err("write imports or script"),
    }
}

pub fn ports(text: &str) -> Result<Typed<Option<RangeInclusive<u16>>>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let value = match (first.trim().parse(), last.trim().parse()) {
        _ if text.trim().eq_ignore_ascii_case("any") => None,
        (Ok(first @ 1..), Ok(last)) if first <= last => Some(first..=last),
        _ => return Err("write a range such as 29600-29699, with a port for each rank of a host"),
    };
    Ok(Typed { text: text.to_owned(), value })
}

/// The name is not looked up here, since it need only be known on rank 0's host.
pub fn address(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
    let is_name = !host.is_empty()
        && host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
    match port.parse::<u16>() {
        Ok(1..) if is_name || text.trim().parse::<SocketAddr>().is_ok() => Ok(text.trim().into()),
        _ => Err("write HOST:PORT, as 127.0.0.1:9400 for this host or 0.0.0.0:9400 for all"),
    }
}

pub fn count(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number from 0 to 65535")
}

pub fn positive_count(text: &str) -> Result<u16, &'static str> {
    count(text).ok().filter(|count| *count > 0).ok_or("write a whole number from 1 to 65535")
}

pub fn words(text: &str) -> Result<Typed<Vec<OsString>>, &'static str> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    let shell_syntax = ["|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1"];
    if words.iter().any(|word| shell_syntax.contains(&word.as_str())) {
        return Err("no shell runs this command, so put pipes and redirections in a script");
    }
    let mut value: Vec<OsString> = words.into_iter().map(Into::into).collect();
    let program = value.first_mut().ok_or("name a program")?;
    *program = with_home(PathBuf::from(&program))?.into();
    Ok(Typed { text: text.to_owned(), value })
}

pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(with_home)
}

/// A shell leaves the `~` of `--state-dir=~/run` alone, and so does a file of variables.
fn with_home(path: PathBuf) -> Result<PathBuf, &'static str> {
    let mut parts = path.iter();
    let home = match parts.next().and_then(|first| first.to_str()?.strip_prefix('~')) {
        Some("") => Some(env::home_dir().ok_or("the home folder is not known: set HOME")?),
        Some(name) => User::from_name(name).ok().flatten().map(|user| user.dir),
        None => None,
    };
    Ok(home.map_or_else(|| path.clone(), |home| home.iter().chain(parts).collect()))
}
