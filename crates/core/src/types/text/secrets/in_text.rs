//! Finds the secrets that the text around them gives away, in errors, commands and source lines.

use std::ops::Range;

use super::looks::{self, Secrecy};

const QUOTES: [char; 2] = ['"', '\''];
/// Of a URL or a value. Without a limit, a long list with no spaces would take quadratic time.
const LONGEST: usize = 4096;
/// How the tokens of well-known services begin, and how long their random part is at least.
const ISSUED: [(&str, usize); 11] = [
    ("hf_", 30),
    ("ghp_", 30),
    ("gho_", 30),
    ("ghs_", 30),
    ("github_pat_", 20),
    ("glpat-", 12),
    ("sk-", 20),
    ("xoxb-", 20),
    ("xoxp-", 20),
    ("AKIA", 16),
    ("ASIA", 16),
];
/// Whoever knows the rest of such a URL can post to it.
const WEBHOOKS: [&str; 2] = ["hooks.slack.com/services/", "discord.com/api/webhooks/"];

pub fn find(text: &str) -> Vec<Range<usize>> {
    let after = |start: usize, found: &str| &text[start + found.len()..];
    let urls = text.match_indices("://").map(|(start, found)| after(start, found));
    let mut secrets: Vec<_> = urls.filter_map(in_url).collect();
    for word in text.split(|character| !is_in_a_name(character)).filter(|word| !word.is_empty()) {
        let start = span_of(word, text).start;
        secrets.extend(is_issued(word).then_some(word));
        if !text[..start].ends_with("://") {
            secrets.extend(named(&text[..start], word, after(start, word)));
        }
    }
    secrets.retain(|secret| !secret.is_empty() && !is_placeholder(secret));
    secrets.into_iter().map(|secret| span_of(secret, text)).collect()
}

/// Where `part`, which is a slice of `text`, lies in it.
fn span_of(part: &str, text: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

fn is_in_a_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

/// The start of `text`, up to a space or one of `ends`.
fn up_to<'a>(text: &'a str, ends: &str) -> &'a str {
    let is_end =
        |(index, c): &(usize, char)| *index >= LONGEST || c.is_whitespace() || ends.contains(*c);
    &text[..text.char_indices().find(is_end).map_or(text.len(), |(index, _)| index)]
}

/// As in `f"https://{user}:{password}@host"` and `--token $TOKEN`.
fn is_placeholder(value: &str) -> bool {
    let is_variable = |name: &str| {
        name.chars().all(|character| character.is_ascii_uppercase() || character == '_')
    };
    (value.starts_with('{') || value.starts_with("${")) && value.ends_with('}')
        || value.strip_prefix('$').is_some_and(is_variable)
        || value == "%s"
}

fn is_issued(word: &str) -> bool {
    ISSUED.iter().any(|(prefix, shortest)| {
        let is_long = |rest: &str| rest.split(['_', '-']).any(|part| part.len() >= *shortest);
        word.strip_prefix(prefix).is_some_and(is_long)
    })
}

/// Takes what follows the `://`.
fn in_url(rest: &str) -> Option<&str> {
    let url = up_to(rest, "\"<>");
    if let Some(path) = WEBHOOKS.iter().find_map(|webhook| url.strip_prefix(webhook)) {
        return Some(up_to(path, "'),"));
    }
    let authority = up_to(url, "/");
    let Some((user, after_user)) = url.split_at_checked(authority.find(':').unwrap_or(usize::MAX))
    else {
        return authority.rsplit_once('@').map(|(user, _)| user).filter(|user| looks::random(user));
    };
    let password = &after_user[1..];
    let is_port = up_to(password, "/?#',;)").parse::<u16>().is_ok();
    let end = match authority.rfind('@') {
        Some(at) if at < user.len() => {
            return Some(&url[..at]).filter(|user| looks::random(user));
        }
        Some(at) => at,
        // The password has a slash in it, as those of S3 may.
        None if !is_port && !user.starts_with('[') => url.find('@')?,
        None => return None,
    };
    // Some services take the token for the user, with a password that is empty or fixed.
    let is_token = user.len() >= 20 && looks::random(user);
    Some(&url[if is_token { 0 } else { user.len() + 1 }..end])
}

/// The text of the string literal at the start of `code`, which may lack its end.
fn literal(code: &str) -> Option<&str> {
    let code = code.strip_prefix(['b', 'r', 'f']).unwrap_or(code);
    let quote = code.chars().next().filter(|first| QUOTES.contains(first))?;
    code[1..].split([quote, '\n']).next()
}

/// The value that follows `name`, if it is secret.
fn named<'a>(before: &str, name: &str, after: &'a str) -> Option<&'a str> {
    if before.ends_with(['?', '&', ';', '#'])
        && let Some(value) = after.strip_prefix('=')
        && Secrecy::of_parameter(name) == Secrecy::Likely
    {
        return Some(up_to(value, "&#;\"'<>),"));
    }
    let is_flag = name.starts_with("--");
    let is_scheme = ["Bearer", "bearer", "Basic"].contains(&name);
    let rest = match after.strip_prefix(' ') {
        Some(rest) if is_scheme || (is_flag && !rest.starts_with('-')) => rest,
        _ => assigned(before, name, after)?,
    };
    let secrecy = match name {
        "Bearer" | "bearer" => Secrecy::Likely,
        "Basic" => Secrecy::Possible,
        _ => Secrecy::of(name),
    };
    if secrecy == Secrecy::None {
        return None;
    }
    let (value, is_quoted) =
        literal(rest).map_or((up_to(rest, "\"'&;,()[]{}<>"), false), |text| (text, true));
    let is_secret = match secrecy {
        Secrecy::Likely => looks::could_be_a_password(value),
        _ => looks::random(value),
    };
    let is_code_or_prose = if is_quoted {
        // As in "unexpected token: 'else'".
        after.starts_with(':') && name == "token" && !looks::random(value)
    } else if is_flag || is_scheme {
        after.starts_with(' ') && value.chars().all(char::is_alphabetic) && !looks::random(value)
    } else {
        is_expression(value) || rest[value.len()..].starts_with(['(', '[', '{'])
    };
    (is_secret && !is_code_or_prose).then_some(value)
}

/// What follows the `=` or `:` that gives `name` a value.
fn assigned<'a>(before: &str, name: &str, after: &'a str) -> Option<&'a str> {
    let after = after.trim_start_matches(['"', '\'', ']', ' ']);
    // As in `os.getenv("HF_TOKEN", "...")`.
    let is_variable = before.trim_end_matches(QUOTES).ends_with('(')
        && before.ends_with(QUOTES)
        && !name.contains(char::is_lowercase);
    let rest = match after.strip_prefix(": str =") {
        Some(rest) => rest,
        None if is_variable && after.starts_with(',') => &after[1..],
        None => after.strip_prefix(['=', ':'])?,
    };
    Some(rest.trim_start_matches(['=', ' ']))
}

/// As in `token=args.token` and `token: 128001`.
fn is_expression(value: &str) -> bool {
    let is_name =
        value.chars().all(|character| character.is_alphabetic() || "_.:".contains(character));
    is_name || value.parse::<f64>().is_ok() || !value.is_ascii()
}
