//! What became of each node.

use std::fmt;

use cluster::Node;
use model::plan::Step;
use model::{Problem, Version};
use serde::Serialize;

/// The result of `upgrade` and `reboot`, on a workstation and on a node.
#[derive(Serialize)]
pub struct UpgradeReport {
    pub nodes: Vec<NodeUpgrade>,
}

#[derive(Serialize)]
pub struct NodeUpgrade {
    pub name: String,
    pub from: Option<Version>,
    pub to: Option<Version>,
    pub result: UpgradeResult,
    pub message: String,
    /// These two are known only to a dry run on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Step>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evictions: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UpgradeResult {
    Upgraded,
    Rebooted,
    /// The last that a command on the node itself can see.
    Rebooting,
    Unchanged,
    Planned,
    Skipped,
    Cancelled,
    /// The node has given no outcome, and may still act.
    Unknown,
    Failed,
}

impl fmt::Display for UpgradeResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl NodeUpgrade {
    /// With no versions yet.
    pub fn new(name: &str, result: UpgradeResult, message: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            from: None,
            to: None,
            result,
            message: message.into(),
            changes: None,
            evictions: None,
        }
    }

    /// For a node that stays at its version.
    pub(super) fn of(node: &Node, result: UpgradeResult, message: impl Into<String>) -> Self {
        Self { from: node.kubelet(), to: node.kubelet(), ..Self::new(&node.name, result, message) }
    }

    pub(super) fn failed(node: &Node, problem: &Problem) -> Self {
        Self::of(node, UpgradeResult::Failed, crate::terminal::printable_line(&problem.one_line()))
    }
}

impl UpgradeReport {
    pub(super) fn sorted(mut nodes: Vec<NodeUpgrade>) -> Self {
        nodes.sort_by(|left, right| left.name.cmp(&right.name));
        Self { nodes }
    }

    pub(super) fn first(&self, result: UpgradeResult) -> Option<&NodeUpgrade> {
        self.nodes.iter().find(|node| node.result == result)
    }

    /// The error for a node that may still act.
    pub(super) fn unknown_outcome(&self) -> Option<Problem> {
        self.first(UpgradeResult::Unknown).map(|NodeUpgrade { name, message, .. }| {
            let fix = format!("`nodegraft nodes {name}` shows how it goes on.");
            Problem::new(format!("the node {name} has no outcome yet"), message, fix)
        })
    }
}
