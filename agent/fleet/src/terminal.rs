//! Text from other machines, on its way to the user's terminal.

/// Drops every control character but the line feed, so that a machine cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "")
}

/// The same, for a table's cell or a status line.
pub fn printable_line(text: &str) -> String {
    printable(text).replace('\n', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_escape_sequence_gets_through() {
        let text = "\u{1b}[2Ja\r\n\u{9b}b\u{7}é";
        assert_eq!(printable(text), "[2Ja\nbé");
        assert_eq!(printable_line(text), "[2Ja bé");
    }
}
