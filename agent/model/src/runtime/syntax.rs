//! Parses containerd's TOML, with errors that point at a line.

use toml::{Table, Value};

use super::schema::CRI;
use crate::diagnostic::FieldError;

fn line_of(text: &str, at: usize) -> usize {
    text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}

/// An error comes with the number of lines before it.
pub fn parse_toml(text: &str) -> Result<Table, (usize, FieldError)> {
    text.parse().map_err(|error: toml::de::Error| {
        let cause = format!("is not valid TOML ({})", error.message().trim().replace('\n', "; "));
        let line = error.span().map_or(0, |span| line_of(text, span.start));
        (line, FieldError::new(cause, "Correct it there."))
    })
}

/// Checks settings that were written for nodegraft.
pub fn parse_explicit(text: &str) -> Result<Table, (usize, FieldError)> {
    let table = parse_toml(text)?;
    let mut plugins =
        table.get("plugins").and_then(Value::as_table).into_iter().flat_map(Table::keys);
    if let Some(short) = plugins.find(|name| name.split('.').count() < 4) {
        let error = FieldError::new(
            format!("containerd ignores or refuses the plugin name {short:?}"),
            format!("Write the full name in quotes, like [plugins.\"{CRI}\"]."),
        );
        let line = text.find(&format!("plugins.{short}")).map_or(0, |at| line_of(text, at));
        return Err((line, error));
    }
    Ok(table)
}
