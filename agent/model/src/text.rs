//! Text from outside: files as editors save them, and what other commands print.

use std::borrow::Cow;

/// UTF-8, or UTF-16 with a byte-order mark. Whatever is neither becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The last lines that are not blank, each clipped to 500 characters.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let clipped = |line: &&str| line.chars().take(500).collect::<String>();
    lines[lines.len().saturating_sub(count)..].iter().map(clipped).collect::<Vec<_>>().join("\n")
}
