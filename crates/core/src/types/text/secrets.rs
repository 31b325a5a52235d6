//! Masks passwords and tokens, so that a report can be shared.
//!
//! A secret is found in one of two ways: it is the value of a variable that this process has been
//! told of, or the text around it gives it away.

mod in_text;
mod looks;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::sync::{PoisonError, RwLock};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use looks::Secrecy;

const MASK: &str = "***";
/// A shorter secret is masked only as a whole word. A longer one is also known by this many of its
/// first bytes, where some library has cut it short.
const DISTINCTIVE: usize = 8;
/// Fields that programs compare, and that hold no text of the job's.
const FIXED_FIELDS: [&str; 6] = ["job", "kind", "policy", "origin", "state", "outcome"];

static KNOWN: RwLock<BTreeSet<String>> = RwLock::new(BTreeSet::new());

/// The secrets in a variable: its value if the name says so, and any that a URL in it holds.
pub fn in_variable<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    let value = value.trim();
    let is_secret = match Secrecy::of(name) {
        Secrecy::Likely => looks::could_be_a_password(value),
        Secrecy::Possible => looks::random(value) || looks::hyphenated(value),
        Secrecy::None => false,
    };
    let parts = in_text::find(value).into_iter().map(|span| &value[span]);
    let mut secrets: Vec<_> = parts.filter(|part| looks::could_be_a_password(part)).collect();
    if is_secret {
        secrets.push(value);
        // An error may quote a key of several lines in part, or with its line ends escaped.
        secrets.extend(value.lines().map(str::trim).filter(|line| line.len() >= 2 * DISTINCTIVE));
    }
    secrets
}

/// Has `secret` masked in this process from now on, also as Python's `repr` writes it.
pub fn learn(secret: &str) {
    let forms = [secret.to_owned(), secret.replace('\\', r"\\")];
    KNOWN.write().unwrap_or_else(PoisonError::into_inner).extend(forms);
}

pub fn learn_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) {
    for (name, value) in variables {
        for secret in in_variable(&name.to_string_lossy(), &value.to_string_lossy()) {
            learn(secret);
        }
    }
}

pub fn mask(text: &str) -> String {
    let mut spans = in_text::find(text);
    for secret in KNOWN.read().unwrap_or_else(PoisonError::into_inner).iter() {
        spans.extend(occurrences(secret, text));
    }
    spans.sort_by_key(|span| span.start);
    let (mut masked, mut done) = (String::with_capacity(text.len()), 0);
    for span in spans {
        if span.start >= done {
            masked.extend([&text[done..span.start], MASK]);
        }
        done = done.max(span.end);
    }
    masked + &text[done..]
}

/// Masks every text in a structure, whatever fields it has.
pub fn mask_fields<T: Serialize + DeserializeOwned>(structure: &T) -> serde_json::Result<T> {
    fn mask_value(value: &mut Value) {
        match value {
            Value::String(text) => *text = mask(text),
            Value::Array(items) => items.iter_mut().for_each(mask_value),
            Value::Object(fields) => fields
                .iter_mut()
                .filter(|(name, _)| !FIXED_FIELDS.contains(&name.as_str()))
                .for_each(|(_, field)| mask_value(field)),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(structure)?;
    mask_value(&mut value);
    serde_json::from_value(value)
}

fn occurrences(secret: &str, text: &str) -> Vec<Range<usize>> {
    let whole = text.match_indices(secret).map(|(start, _)| start..start + secret.len());
    if secret.len() < DISTINCTIVE {
        let stands_alone = |span: &Range<usize>| {
            !text[..span.start].ends_with(char::is_alphanumeric)
                && !text[span.end..].starts_with(char::is_alphanumeric)
        };
        return whole.filter(stands_alone).collect();
    }
    let heads = secret.get(..DISTINCTIVE).into_iter().flat_map(|head| text.match_indices(head));
    let cut_short = heads.filter_map(|(start, _)| {
        let pairs = text[start..].chars().zip(secret.chars());
        let shared = pairs.take_while(|(seen, known)| seen == known);
        let end = start + shared.map(|(seen, _)| seen.len_utf8()).sum::<usize>();
        (text[end..].starts_with("...") || text[end..].starts_with('…')).then_some(start..end)
    });
    whole.chain(cut_short).collect()
}
