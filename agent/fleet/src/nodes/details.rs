//! What `nodes NAME` adds to a node's row.

use cluster::Node;
use cluster::node_report::{NodeReport, PeersByPath};
use model::health::{CONDITION, Check, Verdict};
use serde::Serialize;

use crate::node_facts;
use crate::terminal::printable_line;

#[derive(Serialize)]
pub struct NodeDetails {
    /// Failures, and then warnings.
    pub findings: Vec<Check>,
    pub omitted_findings: usize,
    pub reboot_reasons: Vec<String>,
    pub peers: Vec<PeerPath>,
    /// The node has peers that are not listed.
    pub peers_are_partial: bool,
}

#[derive(Serialize)]
pub struct PeerPath {
    pub name: String,
    pub hostname: Option<String>,
    pub path: String,
    pub relay_protocol: Option<String>,
    pub reason: String,
}

impl NodeDetails {
    /// The peers' host names come from `all`.
    pub(super) fn of(node: &Node, all: &[Node]) -> Self {
        let report = node_facts::report(node).unwrap_or_else(|| from_condition(node));
        let overlay = report.overlay.unwrap_or_default();
        let reasons = node_facts::state(node).into_iter().flat_map(|state| state.reboot_needed);
        Self {
            findings: report.findings.into_iter().map(printable_finding).collect(),
            omitted_findings: report.omitted_findings,
            reboot_reasons: reasons.map(|reason| printable_line(&reason)).collect(),
            peers: overlay.paths.iter().flat_map(|group| peer_paths(group, all)).collect(),
            peers_are_partial: overlay.is_partial,
        }
    }
}

/// All that a node with no report says.
fn from_condition(node: &Node) -> NodeReport {
    let conditions = node.condition.iter().map(|(condition, _)| condition);
    let findings = conditions.map(|condition| Check {
        name: CONDITION.into(),
        result: if condition.status == "True" { Verdict::Pass } else { Verdict::Fail },
        detail: condition.message.clone(),
        fix: None,
    });
    NodeReport { findings: findings.collect(), ..NodeReport::default() }
}

fn printable_finding(finding: Check) -> Check {
    Check {
        name: printable_line(&finding.name).into(),
        result: finding.result,
        detail: printable_line(&finding.detail),
        fix: finding.fix.as_deref().map(printable_line),
    }
}

fn peer_paths(group: &PeersByPath, all: &[Node]) -> impl Iterator<Item = PeerPath> {
    group.peers.iter().map(|name| PeerPath {
        name: printable_line(name),
        hostname: all
            .iter()
            .find(|node| node.name == *name)
            .and_then(node_facts::printable_hostname),
        path: printable_line(&group.path),
        relay_protocol: group.relay_protocol.as_deref().map(printable_line),
        reason: printable_line(&group.reason),
    })
}
