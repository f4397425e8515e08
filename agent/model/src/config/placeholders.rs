//! Finds the unfilled placeholders and curly quotes that templates and word processors leave in a
//! file. No message quotes the text, which may be secret.

use crate::diagnostic::FieldError;

pub const CURLY_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];

pub fn curly_quotes() -> FieldError {
    FieldError::new("has curly quotes", "Type straight ones: \" or '.")
}

pub fn unfilled() -> FieldError {
    FieldError::new(
        "has a <placeholder> or ${VARIABLE} that is not filled in",
        "Put the value there.",
    )
}

/// For names, addresses and the like. Flags and settings for other software may hold anything.
pub fn check(text: &str) -> Result<&str, FieldError> {
    let encloses = |open: &str, close: char| {
        let mut inner = text.split(open).skip(1).filter_map(|rest| Some(rest.split_once(close)?.0));
        inner.any(|name| {
            name.starts_with(char::is_alphabetic)
                && name.chars().all(|c| c.is_alphanumeric() || " _-.:/".contains(c))
        })
    };
    if text.starts_with(CURLY_QUOTES) || text.ends_with(CURLY_QUOTES) {
        Err(curly_quotes())
    } else if encloses("<", '>') || encloses("${", '}') {
        Err(unfilled())
    } else {
        Ok(text)
    }
}
