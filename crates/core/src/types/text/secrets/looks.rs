//! Which names and values look secret. In training code, most tokens and keys are not.

/// What a name says about its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Secrecy {
    None,
    /// As `key`: the value must look [`random`] too.
    Possible,
    Likely,
}

/// A word that ends in one of these counts too, as in `PGPASSWORD`.
const PASSWORDS: [&str; 7] =
    ["password", "passwd", "passphrase", "secret", "apikey", "accesskey", "jwt"];
const KINDS_OF_SECRET_KEY: [&str; 8] =
    ["api", "access", "private", "account", "auth", "license", "encryption", "signing"];
const KINDS_OF_PLAIN_TOKEN: [&str; 18] = [
    "bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "start", "stop", "end", "special",
    "image", "next", "max", "min", "num", "per",
];
const POSSIBLE: [&str; 10] = [
    "token",
    "key",
    "auth",
    "authorization",
    "credential",
    "credentials",
    "creds",
    "secrets",
    "cookie",
    "pat",
];
/// A name that ends in one of these says something about a secret, and does not hold it.
const ABOUT_A_SECRET: [&str; 16] = [
    "file", "path", "dir", "sock", "name", "type", "id", "ids", "url", "endpoint", "user",
    "username", "env", "length", "count", "limit",
];
const SWITCHES: [&str; 6] = ["enabled", "disabled", "default", "required", "optional", "undefined"];

/// The words of `HF_TOKEN`, `--api-key` or `accessToken`, in lower case.
fn words_of(name: &str) -> Vec<String> {
    let (mut spaced, mut after_lower) = (String::new(), false);
    for letter in name.chars() {
        if after_lower && letter.is_ascii_uppercase() {
            spaced.push(' ');
        }
        after_lower = letter.is_ascii_lowercase();
        spaced.push(if letter.is_ascii_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

impl Secrecy {
    pub fn of(name: &str) -> Self {
        let words = words_of(name);
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let is_password = |word: &&str| PASSWORDS.iter().any(|ending| word.ends_with(ending));
        match words[..] {
            [.., "webhook"] | [.., "webhook", "url"] | [.., "key", "id"] => Self::Possible,
            [.., last] if ABOUT_A_SECRET.contains(&last) => Self::None,
            _ if words.iter().any(is_password) => Self::Likely,
            [.., kind, "token"] if KINDS_OF_PLAIN_TOKEN.contains(&kind) => Self::None,
            [.., last] if last.ends_with("token") => Self::Likely,
            [.., kind, "key"] if KINDS_OF_SECRET_KEY.contains(&kind) => Self::Likely,
            [.., "forward" | "backward", "pass"] => Self::None,
            // By themselves these are a pass over the data and the working folder.
            [_, .., "pass" | "pwd" | "pw"] => Self::Likely,
            _ if words.iter().any(|word| POSSIBLE.contains(word)) => Self::Possible,
            _ => Self::None,
        }
    }

    /// In a URL's query, a key is never that of a dictionary.
    pub fn of_parameter(name: &str) -> Self {
        let words = words_of(name);
        let last = words.last().map_or("", String::as_str);
        if POSSIBLE.contains(&last) || ["sig", "signature", "pass", "pwd"].contains(&last) {
            Self::Likely
        } else {
            Self::of(name)
        }
    }
}

/// False for what masking would find all over ordinary text: switches, small numbers and `<pad>`.
pub fn could_be_a_password(value: &str) -> bool {
    let is_mixed = !value.chars().all(char::is_alphabetic) && value.parse::<f64>().is_err();
    let is_marker = value.starts_with(['<', '[']) && value.ends_with(['>', ']']);
    let is_switch = SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch));
    value.len() >= if is_mixed { 4 } else { 6 } && !is_marker && !is_switch
}

/// False for paths, and for names made of words, such as `model.layers.0.q_proj.weight`.
pub fn random(value: &str) -> bool {
    let is_word = |part: &str| {
        let letters = part.trim_end_matches(|c: char| c.is_ascii_digit());
        let capitals = letters.chars().filter(char::is_ascii_uppercase).count();
        let is_plain = letters.chars().all(char::is_alphabetic) && capitals <= 3;
        part.len() <= 6 || (is_plain && part.len() <= 15)
    };
    could_be_a_password(value)
        && value.len() >= 8
        && !is_path(value)
        && !value.split(['_', '.', '/', '-', ':', ',', ' ']).all(is_word)
}

/// As a phrase that someone has made up for a key.
pub fn hyphenated(value: &str) -> bool {
    value.len() >= 12 && value.contains('-') && !is_path(value)
}

fn is_path(value: &str) -> bool {
    ["/", "./", "../", "~/"].iter().any(|start| value.starts_with(start))
}
