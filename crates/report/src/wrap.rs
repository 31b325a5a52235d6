//! Fits text to a terminal's columns.

use unicode_width::UnicodeWidthChar;

const MORE: &str = "...";

/// The length in bytes of the longest start of `text` that fits.
fn fitting(text: &str, columns: usize) -> usize {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > columns
    });
    beyond.map_or(text.len(), |(end, _)| end)
}

/// At most `most` lines, broken at spaces where possible. What does not fit becomes dots.
pub fn wrap(mut text: &str, columns: usize, most: usize) -> Vec<String> {
    let mut lines = Vec::new();
    loop {
        let end = fitting(text, columns);
        if end == text.len() {
            lines.push(text.to_owned());
            return lines;
        }
        if lines.len() + 1 >= most {
            lines.push(format!("{}{MORE}", &text[..fitting(text, columns - MORE.len())]));
            return lines;
        }
        let end = text[..end].rfind(' ').filter(|space| *space > end / 2).unwrap_or(end);
        lines.push(text[..end].to_owned());
        text = text[end..].trim_start_matches(' ');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_at_spaces_and_count_columns() {
        assert_eq!(wrap("one two three four five", 10, 2), ["one two", "three f..."]);
        assert_eq!(wrap("数据数据数据", 8, 2), ["数据数据", "数据"]);
    }
}
