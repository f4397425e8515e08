//! A node's row.

use std::fmt;

use cluster::machine_info::AGENT_VERSION;
use cluster::{Node, Readiness};
use jiff::Timestamp;
use model::Version;
use model::config::ZONE;
use model::health::Verdict;
use serde::Serialize;

use super::details::NodeDetails;
use crate::node_facts;
use crate::terminal::printable_line;

/// `None` stands for what the node does not say.
#[derive(Serialize)]
pub struct NodeSummary {
    pub name: String,
    pub hostname: Option<String>,
    pub zone: Option<String>,
    pub status: NodeStatus,
    pub healthy: bool,
    /// The first reason why it is not healthy.
    pub problem: Option<String>,
    pub last_seen: Option<Timestamp>,
    pub kubelet: Option<Version>,
    pub agent: Option<String>,
    pub nat: Option<String>,
    pub relayed_peers: Option<usize>,
    pub reboot_needed: Option<bool>,
    pub rollout: Option<RolloutSummary>,
    #[serde(flatten)]
    pub details: Option<NodeDetails>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum NodeStatus {
    Ready,
    NotReady,
    /// Its kubelet or its daemon has fallen silent.
    Unknown,
}

impl fmt::Display for NodeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The phase of the node's request, or else the outcome of its last one.
#[derive(Serialize)]
pub struct RolloutSummary {
    pub phase: String,
    pub message: String,
}

impl NodeSummary {
    /// `lease` is when its kubelet last renewed its Lease.
    pub(super) fn of(node: &Node, lease: Option<Timestamp>) -> Self {
        let silence = node_facts::silence(node, lease);
        let overlay = node_facts::report(node).and_then(|report| report.overlay);
        let problem = silence.as_ref().map(ToString::to_string).or_else(|| first_problem(node));
        Self {
            name: node.name.clone(),
            hostname: node_facts::printable_hostname(node),
            zone: node.labels.get(ZONE).cloned(),
            status: match (&silence, &node.readiness) {
                (Some(_), _) => NodeStatus::Unknown,
                (None, Readiness::Ready) => NodeStatus::Ready,
                (None, _) => NodeStatus::NotReady,
            },
            healthy: problem.is_none(),
            problem: problem.as_deref().map(printable_line),
            last_seen: silence.map_or(node_facts::last_seen(node, lease), |silence| silence.since),
            kubelet: node.kubelet(),
            agent: agent(node),
            nat: overlay.as_ref().map(|overlay| printable_line(&overlay.nat)),
            relayed_peers: overlay.map(|overlay| overlay.relayed),
            reboot_needed: node_facts::state(node).map(|state| !state.reboot_needed.is_empty()),
            rollout: rollout(node),
            details: None,
        }
    }
}

fn agent(node: &Node) -> Option<String> {
    if node_facts::is_release_0_1(node) {
        return Some("0.1".into());
    }
    let said = node.annotations.get(AGENT_VERSION).map(|version| printable_line(version));
    node_facts::state(node).map(|state| state.agent_version.to_string()).or(said)
}

/// The condition decides, since the report may come later. The report only has the shorter words.
fn first_problem(node: &Node) -> Option<String> {
    let Some((condition, _)) = &node.condition else {
        return Some("nodegraft's daemon has not reported yet".into());
    };
    if condition.status != "True" {
        let findings = node_facts::report(node).unwrap_or_default().findings;
        let failure = findings.into_iter().find(|finding| finding.result == Verdict::Fail);
        return Some(failure.map_or_else(|| condition.message.clone(), |failure| failure.detail));
    }
    match &node.readiness {
        Readiness::Ready => None,
        Readiness::LacksNetwork => Some("the Node is not Ready: it has no pod network".into()),
        Readiness::NotReady(why) => Some(format!("the Node is not Ready: {why}")),
    }
}

fn rollout(node: &Node) -> Option<RolloutSummary> {
    if node_facts::request(node).is_some() && node_facts::unfinished(node).is_none() {
        let message = "the node has not taken the request yet".into();
        return Some(RolloutSummary { phase: "pending".into(), message });
    }
    node_facts::progress(node).map(|progress| RolloutSummary {
        phase: printable_line(&progress.phase.to_string()),
        message: printable_line(&progress.message),
    })
}
