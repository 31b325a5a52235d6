//! Text from the job, made safe to show.
//!
//! Each function here masks secrets first: one that is cut or escaped could not be found later.

pub mod secrets;

use secrets::mask;

/// The most characters of one line of an error that a summary quotes.
const QUOTED: usize = 300;

pub fn clip(text: &str, most: usize) -> String {
    let text = mask(text);
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

pub fn first_line(text: &str) -> String {
    clip(mask(text).trim().lines().next().unwrap_or_default(), QUOTED)
}

/// Spells out the characters that would steer a terminal or reorder what it shows.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in mask(text).chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(printable("é\x1b[2J\r\n\u{9b}\u{202e}"), r"é\u{1b}[2J\r\n\u{9b}\u{202e}");
    }

    #[test]
    fn clipping_respects_characters() {
        assert_eq!(clip("ééé", 2), "éé...");
        assert_eq!(clip("éé", 2), "éé");
    }
}
