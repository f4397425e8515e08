//! What a Node says about nodegraft on its machine. Its text is not to be trusted.

use cluster::Node;
use cluster::machine_info::{AGENT_VERSION, HOSTNAME};
use cluster::node_report::{NodeReport, REPORT};
use jiff::{SignedDuration, Timestamp};
use model::group::{NODE_STATE, NodeState};
use model::rollout::{PROGRESS, REQUEST, RolloutProgress};

use crate::terminal::printable_line;

/// The daemon confirms its condition every ten minutes.
const DAEMON_SILENT_AFTER: SignedDuration = SignedDuration::from_mins(13);

pub fn request(node: &Node) -> Option<&str> {
    node.annotations.get(REQUEST).map(String::as_str)
}

pub fn progress(node: &Node) -> Option<RolloutProgress> {
    RolloutProgress::parse(node.annotations.get(PROGRESS)?)
}

/// The phase of a request that the node is still at work on.
pub fn unfinished(node: &Node) -> Option<RolloutProgress> {
    progress(node).filter(|progress| !progress.phase.is_outcome())
}

pub fn state(node: &Node) -> Option<NodeState> {
    NodeState::parse(node.annotations.get(NODE_STATE)?)
}

pub fn report(node: &Node) -> Option<NodeReport> {
    NodeReport::parse(node.annotations.get(REPORT)?)
}

pub fn printable_hostname(node: &Node) -> Option<String> {
    let said = node.annotations.get(HOSTNAME).or(node.labels.get(HOSTNAME));
    said.map(|hostname| printable_line(hostname))
}

pub fn has_nodegraft(node: &Node) -> bool {
    node.condition.is_some() || is_annotated_by_daemon(node)
}

/// Such a node reads only a bare version, drains without asking, and cannot be called off.
pub fn is_release_0_1(node: &Node) -> bool {
    node.condition.is_some() && !is_annotated_by_daemon(node)
}

fn is_annotated_by_daemon(node: &Node) -> bool {
    [NODE_STATE, AGENT_VERSION].iter().any(|key| node.annotations.contains_key(*key))
}

/// Why nothing that the Node says can be relied on.
pub struct Silence {
    pub cause: &'static str,
    /// By the node's clock.
    pub since: Option<Timestamp>,
}

/// When its kubelet last spoke. `lease` is when that last renewed its Lease.
pub fn last_seen(node: &Node, lease: Option<Timestamp>) -> Option<Timestamp> {
    lease.max(node.status_time)
}

/// Only times of the node's own clock are compared, so no other clock has to be right.
pub fn silence(node: &Node, lease: Option<Timestamp>) -> Option<Silence> {
    let kubelet = last_seen(node, lease);
    if !node.reporting {
        return Some(Silence { cause: "it is offline", since: kubelet });
    }
    let &(_, confirmed) = node.condition.as_ref()?;
    // A daemon of release 0.1 leaves the report of a later one in place.
    let stopped = report(node).and_then(|report| report.stopped).filter(|at| *at >= confirmed);
    if stopped.is_some() {
        return Some(Silence { cause: "nodegraft's daemon is stopped", since: stopped });
    }
    (kubelet?.duration_since(confirmed) > DAEMON_SILENT_AFTER)
        .then_some(Silence { cause: "nodegraft's daemon is silent", since: Some(confirmed) })
}

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.cause)?;
        self.since.map_or(Ok(()), |since| write!(f, ", last seen {since:.0}"))
    }
}
