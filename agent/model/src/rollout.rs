//! How a command or the NodeGroup controller asks a node for a change through its Node, and how the
//! node answers.
//!
//! A node has at most one request. Whoever removes it calls the change off, unless the node has
//! begun to switch. The node reports a phase before it does anything, and reads the request again
//! before each step that disrupts it. So if the Node shows no phase of a request once that has been
//! removed, the node will not act on it.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::drain::Deletions;
use crate::{Problem, Result, VersionRequest};

/// The Node's annotation that holds a [`Request`]. The node removes it when it has an outcome.
pub const REQUEST: &str = "nodegraft.io/upgrade-to";
/// The annotation in which the node answers with a [`RolloutProgress`].
pub const PROGRESS: &str = "nodegraft.io/upgrade-status";

/// How long a node's new version has to become Ready.
pub const READY_TIMEOUT: Duration = Duration::from_secs(3 * 60);

const DEFAULT_TIMEOUT_SECONDS: u32 = 20 * 60;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Command(RolloutRequest),
    Turn(Turn),
}

/// Tells a node to read its group. It is only a notice: the group's own status says whether it is the
/// node's turn, and the group's spec says what to do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    pub group: String,
    pub id: String,
}

/// What `upgrade` or `reboot` asks for from a workstation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RolloutRequest {
    /// The node repeats it in its answers. A request that was written by hand may have none.
    pub id: Option<String>,
    pub action: Action,
    /// For the downloads and the drain together.
    pub timeout: Duration,
    /// A node that first sees the request after this time refuses it.
    pub expires: Option<Timestamp>,
    pub may_delete: Deletions,
    pub dry_run: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Upgrade(VersionRequest),
    Reboot(Reboot),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reboot {
    Always,
    IfNeeded,
}

/// The options share the version's annotation, so that they never outlive their request, and so
/// that a node which does not know one of them refuses the whole.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct RequestJson {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reboot: Option<Reboot>,
    timeout_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<Timestamp>,
    delete_empty_dir_data: bool,
    delete_unmanaged_pods: bool,
    dry_run: bool,
}

impl Request {
    /// Takes a version, or a JSON object. The text is not quoted back: anyone who may annotate the
    /// Node chose it.
    pub fn parse(annotation: &str) -> Result<Self> {
        if let Ok(turn) = serde_json::from_str::<Turn>(annotation)
            && crate::names::is_dns_name(&turn.group)
        {
            return Ok(Self::Turn(turn));
        }
        RolloutRequest::parse(annotation).map(Self::Command).ok_or_else(|| {
            Problem::new(
                format!("cannot use the annotation {REQUEST}"),
                "it is neither a version nor a request that this nodegraft knows",
                "Write a version like 1.34 there, or run `nodegraft upgrade --selector`.",
            )
        })
    }

    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Command(command) => command.id.as_deref(),
            Self::Turn(turn) => Some(&turn.id),
        }
    }
}

impl Turn {
    /// Exactly `{"group":"NAME","id":"ID"}`, which is all that the admission policy lets through.
    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl RolloutRequest {
    fn parse(annotation: &str) -> Option<Self> {
        let json = serde_json::from_str(annotation).unwrap_or_else(|_| RequestJson {
            version: Some(annotation.into()),
            ..RequestJson::default()
        });
        let action = match (json.version, json.reboot) {
            (Some(version), None) => Action::Upgrade(version.parse().ok()?),
            (None, Some(when)) => Action::Reboot(when),
            _ => return None,
        };
        let seconds = json.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Some(Self {
            id: json.id,
            action,
            timeout: Duration::from_secs(seconds.into()),
            expires: json.expires,
            may_delete: Deletions {
                empty_dir_data: json.delete_empty_dir_data,
                unmanaged_pods: json.delete_unmanaged_pods,
            },
            dry_run: json.dry_run,
        })
    }

    pub fn annotation(&self) -> String {
        let mut json = RequestJson {
            id: self.id.clone(),
            timeout_seconds: Some(self.timeout.as_secs().try_into().unwrap_or(u32::MAX)),
            expires: self.expires,
            delete_empty_dir_data: self.may_delete.empty_dir_data,
            delete_unmanaged_pods: self.may_delete.unmanaged_pods,
            dry_run: self.dry_run,
            ..RequestJson::default()
        };
        match self.action {
            Action::Upgrade(version) => json.version = Some(version.to_string()),
            Action::Reboot(when) => json.reboot = Some(when),
        }
        serde_json::json!(json).to_string()
    }
}

/// The node wrote it, so its text is not to be trusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RolloutProgress {
    /// That of the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub phase: RolloutPhase,
    pub message: String,
}

impl RolloutProgress {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RolloutPhase {
    Downloading,
    /// Its message says what the drain waits for.
    Draining,
    UpgradingAgent,
    Switching,
    Rebooting,
    RollingBack,
    /// This and all that follow it are outcomes.
    Upgraded,
    Rebooted,
    Unchanged,
    Planned,
    /// The node cannot take its turn now, and has disrupted nothing. It may be asked again.
    Blocked,
    /// The request was withdrawn in time.
    Cancelled,
    Failed,
    /// One that only a later release knows.
    #[serde(untagged)]
    Other(String),
}

impl RolloutPhase {
    /// Whether the node has finished with the request.
    pub fn is_outcome(&self) -> bool {
        matches!(
            self,
            Self::Upgraded
                | Self::Rebooted
                | Self::Unchanged
                | Self::Planned
                | Self::Blocked
                | Self::Cancelled
                | Self::Failed
        )
    }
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
            assert_eq!(RolloutProgress::parse(&annotation).unwrap().phase, phase);
            assert_eq!(phase.to_string(), name);
        }
    }

    #[test]
    fn a_bare_version_allows_no_deletion() {
        let request = RolloutRequest::parse("1.34").unwrap();
        assert_eq!(request.action, Action::Upgrade("1.34".parse().unwrap()));
        assert_eq!(request.may_delete, Deletions::default());
        assert!(!request.dry_run);
    }

    #[test]
    fn every_option_reaches_the_node() {
        for action in [Action::Upgrade("1.34.3".parse().unwrap()), Action::Reboot(Reboot::Always)] {
            let request = RolloutRequest {
                id: Some("a1".into()),
                action,
                timeout: Duration::from_secs(7200),
                expires: Some(Timestamp::UNIX_EPOCH),
                may_delete: Deletions { empty_dir_data: true, unmanaged_pods: false },
                dry_run: true,
            };
            assert!(request.annotation().parse::<VersionRequest>().is_err());
            assert_eq!(Request::parse(&request.annotation()), Ok(Request::Command(request)));
        }
    }

    #[test]
    fn a_turn_has_the_one_form_that_the_admission_policy_allows() {
        let turn = Turn { group: "shops".into(), id: "a1".into() };
        assert_eq!(turn.annotation(), r#"{"group":"shops","id":"a1"}"#);
        assert_eq!(Request::parse(&turn.annotation()), Ok(Request::Turn(turn)));
    }

    #[test]
    fn anything_else_is_refused_and_not_quoted() {
        for text in [
            "",
            "1.34 --secret",
            r#"{"version": "1.34", "secret": 1}"#,
            r#"{"version": "1.34", "reboot": "Always", "id": "secret"}"#,
            r#"{"group": "shops", "id": "a1", "url": "secret"}"#,
            r#"{"group": "../secret", "id": "a1"}"#,
            r#"["secret"]"#,
        ] {
            assert!(!Request::parse(text).unwrap_err().one_line().contains("secret"), "{text}");
        }
    }

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<RequestJson>("2/rollout-requests.json");
        test_support::formats::assert_kept::<Turn>("2/rollout-turn.json");
        test_support::formats::assert_kept::<RolloutProgress>("2/rollout-progress.json");
    }
}
