//! Errors and warnings about a configuration file, with the line and field that they concern.

use std::fmt;

pub const MAX_SHOWN: usize = 50;

/// Something wrong in a document, or worth a warning. It never quotes a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    /// 0 for a value from the command line.
    pub line: usize,
    pub field: String,
    pub cause: String,
    pub fix: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str("command line: ")?,
            line => write!(f, "line {line}: ")?,
        }
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        write!(f, "{}. {}", self.cause, self.fix)
    }
}

/// A line for each, up to [`MAX_SHOWN`], and then one that says that there are more.
pub fn lines(diagnostics: &[Diagnostic]) -> Vec<String> {
    let shown = diagnostics.iter().take(MAX_SHOWN).map(ToString::to_string);
    let more = (diagnostics.len() > MAX_SHOWN).then(|| "and more, which are not shown".into());
    shown.chain(more).collect()
}

/// Names within one message, up to [`MAX_SHOWN`].
pub(crate) fn listed(names: &[impl AsRef<str>]) -> String {
    let shown = Vec::from_iter(names.iter().take(MAX_SHOWN).map(AsRef::as_ref)).join(", ");
    if names.len() > MAX_SHOWN { shown + " and more" } else { shown }
}

/// What is wrong with a value, before its line and field are known.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldError {
    pub cause: String,
    pub fix: String,
}

impl FieldError {
    pub(crate) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }

    pub(crate) fn at(self, line: usize, field: impl Into<String>) -> Diagnostic {
        Diagnostic { line, field: field.into(), cause: self.cause, fix: self.fix }
    }
}
