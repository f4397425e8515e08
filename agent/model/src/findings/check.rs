//! The lines of `debug` and `hub check`.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Problem;

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Skip,
    Pass,
    Warn,
    Fail,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Check {
    pub name: Cow<'static, str>,
    pub result: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    /// A pass with what was seen, or a failure.
    pub fn new(name: &'static str, outcome: Result<String, Problem>) -> Self {
        let name = name.into();
        match outcome {
            Ok(detail) => Self { name, result: Verdict::Pass, detail, fix: None },
            Err(Problem { what, cause, fix, .. }) => Self {
                name,
                result: Verdict::Fail,
                detail: format!("{what}: {cause}"),
                fix: Some(fix),
            },
        }
    }

    /// Like [`Self::new`], for what a node can live with.
    pub fn advisory(name: &'static str, outcome: Result<String, Problem>) -> Self {
        let result = if outcome.is_ok() { Verdict::Pass } else { Verdict::Warn };
        Self { result, ..Self::new(name, outcome) }
    }

    pub fn skipped(name: &'static str, why: &str) -> Self {
        Self { name: name.into(), result: Verdict::Skip, detail: why.into(), fix: None }
    }
}
