//! What a node's daemon puts on its Node for `nodegraft nodes`. Every watcher of Nodes receives it, so
//! it is small.

use jiff::Timestamp;
use model::health::Check;
use serde::{Deserialize, Serialize};

/// The annotation that holds a [`NodeReport`]. A node of release 0.1 has none.
pub const REPORT: &str = "nodegraft.io/report";

/// The node wrote it, so its text is not to be trusted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    /// Failures, and then warnings.
    pub findings: Vec<Check>,
    /// How many more there are.
    pub omitted_findings: usize,
    /// `None` while no overlay runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlay: Option<OverlayReport>,
    /// When the daemon was stopped, by the node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OverlayReport {
    pub nat: String,
    /// How many peers go by relay, named or not.
    pub relayed: usize,
    pub paths: Vec<PeersByPath>,
    /// There are peers that `paths` does not name.
    pub is_partial: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeersByPath {
    pub path: String,
    /// `udp` or `tcp`, if the path is the relay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relay_protocol: Option<String>,
    pub reason: String,
    pub peers: Vec<String>,
}

impl NodeReport {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
