//! What became of each host.

use std::fmt;

use model::Problem;
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::terminal::printable_line;

#[derive(Serialize)]
pub struct HostsReport {
    pub hosts: Vec<HostReport>,
}

#[derive(Serialize)]
pub struct HostReport {
    pub host: String,
    /// Its node's.
    pub name: Option<String>,
    pub result: HostResult,
    pub message: String,
    /// What the command printed on that machine.
    pub report: Option<Value>,
    pub error: Option<Problem>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostResult {
    Planned,
    Removed,
    Unchanged,
    Skipped,
    Failed,
    /// As the host's own nodegraft puts it, which may be of another release.
    Reported(String),
}

impl fmt::Display for HostResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Planned => "planned",
            Self::Removed => "removed",
            Self::Unchanged => "unchanged",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
            Self::Reported(text) => text,
        })
    }
}

impl Serialize for HostResult {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A string of a host's JSON, which can carry control characters.
pub(super) fn text(value: &Value) -> String {
    printable_line(value.as_str().unwrap_or_default())
}

impl HostReport {
    /// The runner fills in the host.
    pub(super) fn new(result: HostResult, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { host: String::new(), name: None, result, message, report: None, error: None }
    }

    pub(super) fn failed(problem: Problem) -> Self {
        let report = Self::new(HostResult::Failed, &problem.what);
        Self { error: Some(problem), ..report }
    }

    /// Adds what the command has printed. `node` is the part of it that has the node's name.
    pub(super) fn with_output(self, output: &Value, node: &Value) -> Self {
        let name = node["name"].as_str().map(printable_line);
        Self { name, report: Some(output.clone()), ..self }
    }

    /// `None` unless the output is a dry run's.
    pub(super) fn of_dry_run(output: &Value) -> Option<Self> {
        let count = output["changes"].as_array()?.len();
        let message = format!("{count} changes; `-o json` lists them");
        Some(Self::new(HostResult::Planned, message).with_output(output, output))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hosts_json_cannot_drive_the_terminal_through_the_table() {
        let output = json!({"name": "a\u{1b}[2J", "status": "Re\u{7}ady"});
        let result = HostResult::Reported(text(&output["status"]));
        let report = json!(HostReport::new(result, "").with_output(&output, &output));
        assert_eq!(report["name"], "a[2J");
        assert_eq!(report["result"], "Ready");
        assert_eq!(report["report"], output);
    }
}
