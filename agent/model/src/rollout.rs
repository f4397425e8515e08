//! How a workstation asks a node for an upgrade through its Node, and how the node answers.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::drain::Deletions;
use crate::{Problem, Result, VersionRequest};

/// The Node's annotation that holds a [`RolloutRequest`]. The node removes it when it has an outcome.
pub const REQUEST: &str = "nodegraft.io/upgrade-to";
/// The annotation in which the node answers with a [`RolloutProgress`].
pub const PROGRESS: &str = "nodegraft.io/upgrade-status";

/// How long a node's new version has to become Ready.
pub const READY_TIMEOUT: Duration = Duration::from_secs(3 * 60);

const DEFAULT_TIMEOUT_SECONDS: u32 = 20 * 60;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RolloutRequest {
    pub version: VersionRequest,
    /// For the downloads and the drain together.
    pub timeout: Duration,
    pub may_delete: Deletions,
    pub dry_run: bool,
}

/// The options share the version's annotation, so that they never outlive their request, and so
/// that a node which does not know one of them refuses the whole.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct RequestJson {
    version: String,
    timeout_seconds: Option<u32>,
    delete_empty_dir_data: bool,
    delete_unmanaged_pods: bool,
    dry_run: bool,
}

impl RolloutRequest {
    /// Takes a version, or a JSON object. The text is not quoted back: anyone who may annotate the
    /// Node chose it.
    pub fn parse(annotation: &str) -> Result<Self> {
        let json = serde_json::from_str(annotation).unwrap_or_else(|_| RequestJson {
            version: annotation.into(),
            ..RequestJson::default()
        });
        let version = json.version.parse().map_err(|_| {
            Problem::new(
                format!("cannot use the annotation {REQUEST}"),
                "it is neither a version nor a request that this nodegraft knows",
                "Write a version like 1.34 there, or run `nodegraft upgrade --selector`.",
            )
        })?;
        let seconds = json.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Ok(Self {
            version,
            timeout: Duration::from_secs(seconds.into()),
            may_delete: Deletions {
                empty_dir_data: json.delete_empty_dir_data,
                unmanaged_pods: json.delete_unmanaged_pods,
            },
            dry_run: json.dry_run,
        })
    }

    pub fn annotation(&self) -> String {
        let json = RequestJson {
            version: self.version.to_string(),
            timeout_seconds: Some(self.timeout.as_secs().try_into().unwrap_or(u32::MAX)),
            delete_empty_dir_data: self.may_delete.empty_dir_data,
            delete_unmanaged_pods: self.may_delete.unmanaged_pods,
            dry_run: self.dry_run,
        };
        serde_json::json!(json).to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutProgress {
    pub phase: RolloutPhase,
    pub message: String,
    /// False from a node that reads nothing but a version.
    #[serde(default)]
    pub reads_options: bool,
}

impl RolloutProgress {
    pub fn annotation(phase: RolloutPhase, message: &str) -> String {
        let progress = Self { phase, message: message.into(), reads_options: true };
        serde_json::json!(progress).to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RolloutPhase {
    Downloading,
    Draining,
    Switching,
    RollingBack,
    /// This and the next three are the last phase of a request.
    Upgraded,
    Unchanged,
    Planned,
    Failed,
    /// One that only a later release knows.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for RolloutPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_keeps_its_name_even_if_it_is_unknown() {
        for (name, phase) in [
            ("rolling-back", RolloutPhase::RollingBack),
            ("new", RolloutPhase::Other("new".into())),
        ] {
            let annotation = format!(r#"{{"phase": "{name}", "message": ""}}"#);
            assert_eq!(serde_json::from_str::<RolloutProgress>(&annotation).unwrap().phase, phase);
            assert_eq!(phase.to_string(), name);
        }
    }

    #[test]
    fn a_bare_version_allows_no_deletion() {
        let request = RolloutRequest::parse("1.34").unwrap();
        assert_eq!(request.version.to_string(), "1.34");
        assert_eq!(request.may_delete, Deletions::default());
        assert!(!request.dry_run);
    }

    #[test]
    fn every_option_reaches_the_node() {
        let request = RolloutRequest {
            version: "1.34.3".parse().unwrap(),
            timeout: Duration::from_secs(7200),
            may_delete: Deletions { empty_dir_data: true, unmanaged_pods: false },
            dry_run: true,
        };
        assert_eq!(RolloutRequest::parse(&request.annotation()), Ok(request));
        assert!(request.annotation().parse::<VersionRequest>().is_err());
    }

    #[test]
    fn anything_else_is_refused_and_not_quoted() {
        for text in ["", "1.34 --secret", r#"{"version": "1.34", "secret": 1}"#, r#"["secret"]"#] {
            assert!(
                !RolloutRequest::parse(text).unwrap_err().one_line().contains("secret"),
                "{text}"
            );
        }
    }
}
