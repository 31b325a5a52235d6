//! Texts that differ only in their numbers, as those of a job's thousand process groups do.

/// A star stands for a number that varies.
fn is_number(byte: u8) -> bool {
    byte.is_ascii_digit() || byte == b'*'
}

/// Numbers, and what lies between them.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let numeric = is_number(text.bytes().next()?);
        let end = text.bytes().position(|byte| is_number(byte) != numeric).unwrap_or(text.len());
        let piece;
        (piece, text) = text.split_at(end);
        Some(piece)
    })
}

/// The text with every number blanked.
pub fn shape(text: &str) -> String {
    pieces(text).map(|piece| if piece.bytes().all(is_number) { "*" } else { piece }).collect()
}

/// Blanks the numbers in which two texts of one shape differ.
pub fn blend(text: &mut String, other: &str) {
    if text != other {
        let pairs = pieces(text).zip(pieces(other));
        *text = pairs.map(|(ours, theirs)| if ours == theirs { ours } else { "*" }).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_numbers_that_differ_are_blanked() {
        let mut text = "é #41 of group 7".to_owned();
        assert_eq!(shape(&text), "é #* of group *");
        blend(&mut text, "é #41 of group 12");
        blend(&mut text, "é #41 of group 13");
        assert_eq!(text, "é #41 of group *");
    }
}
