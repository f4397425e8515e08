//! What a node publishes on its Node for the sake of rollouts.

use serde::{Deserialize, Serialize};

use crate::config::Management;
use crate::{Digest, Version};

/// The annotation that holds a [`NodeState`]. A node of release 0.1 has none.
pub const NODE_STATE: &str = "nodegraft.io/state";

/// The node wrote it, so its text is not to be trusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    #[serde(default)]
    pub management: Management,
    /// The digest of a group's `config` that is in force, unless that is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settings: Option<Digest>,
    pub agent_version: Version,
    pub agent_sha256: Digest,
    /// apt or dnf has installed nodegraft.
    #[serde(default)]
    pub packaged: bool,
    /// Why the machine needs a reboot. Empty if it needs none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reboot_needed: Vec<String>,
    /// It was not healthy after a reboot or a rollback, and so has kept its cordon.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_kept_cordoned: bool,
}

impl NodeState {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
