//! Why a command ends with exit code 1.

use std::fmt;

use model::diagnostic::{self, Diagnostic, MAX_SHOWN};
use model::{ErrorKind, Problem};

/// A variable that names a file. A job over SSH has its failure written there as JSON.
const ERROR_FILE: &str = "NODEGRAFT_ERROR_FILE";

pub enum Failure {
    Problem(Problem),
    InvalidConfig {
        source: String,
        diagnostics: Vec<Diagnostic>,
    },
    /// The result that was printed says what is wrong.
    Reported,
}

impl Failure {
    fn problem(&self) -> Option<Problem> {
        match self {
            Self::Problem(problem) => Some(problem.clone()),
            Self::Reported => None,
            Self::InvalidConfig { diagnostics, .. } => {
                let problem = Problem::new(
                    "the configuration has mistakes",
                    diagnostic::lines(diagnostics).join("\n"),
                    "Correct them.",
                );
                Some(problem.with_kind(ErrorKind::InvalidConfig))
            }
        }
    }

    /// If that fails, the caller still has the log.
    pub fn write_for_caller(&self) {
        if let Some((path, problem)) = std::env::var_os(ERROR_FILE).zip(self.problem()) {
            let _ = std::fs::write(path, format!("{}\n", serde_json::json!(problem)));
        }
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Problem(problem) => problem.fmt(f),
            Self::Reported => Ok(()),
            Self::InvalidConfig { source, diagnostics } => {
                let count = match diagnostics.len() {
                    1 => "1 mistake".to_owned(),
                    count @ ..=MAX_SHOWN => format!("{count} mistakes"),
                    _ => format!("over {MAX_SHOWN} mistakes"),
                };
                write!(f, "the configuration from {source} has {count}")?;
                diagnostic::lines(diagnostics).iter().try_for_each(|line| write!(f, "\n  {line}"))
            }
        }
    }
}
