//! `--cancel`: calls off what a command has asked of the nodes.

use cluster::Node;
use cluster::admin::Admin;
use futures::future::join_all;
use model::rollout::{Request, Turn};
use model::{Problem, Result};

use super::follow::{CallOff, Follower};
use super::interrupts::Interrupts;
use super::report::{NodeUpgrade, UpgradeReport, UpgradeResult};
use super::selection::Selection;
use crate::node_facts;

/// Gives the report, and whether the command has succeeded.
pub async fn cancel(
    admin: &Admin,
    selection: Selection<'_>,
    interrupts: &Interrupts,
) -> Result<(UpgradeReport, Result<()>)> {
    let nodes = selection.nodes(admin, "call off").await?;
    let rows = nodes.iter().map(async |node| {
        if let Some(Turn { group, .. }) = turn_of(node) {
            let message = format!("it has its turn in the NodeGroup {group}, which goes on");
            return NodeUpgrade::of(node, UpgradeResult::Skipped, message);
        }
        if node_facts::request(node).is_none() && node_facts::unfinished(node).is_none() {
            return NodeUpgrade::of(node, UpgradeResult::Unchanged, "it has no request");
        }
        let mut follower = Follower::of_current_request(admin, node);
        follower.call_off(CallOff::Cancel);
        follower.follow(interrupts).await
    });
    let report = UpgradeReport::sorted(join_all(rows).await);
    let verdict = verdict(&report, &nodes);
    Ok((report, verdict))
}

fn turn_of(node: &Node) -> Option<Turn> {
    match Request::parse(node_facts::request(node)?) {
        Ok(Request::Turn(turn)) => Some(turn),
        _ => None,
    }
}

fn verdict(report: &UpgradeReport, nodes: &[Node]) -> Result<()> {
    if let Some(problem) = report.unknown_outcome() {
        return Err(problem);
    }
    if let Some(NodeUpgrade { name, message, .. }) = report.first(UpgradeResult::Failed) {
        let fix = format!("See `nodegraft nodes {name}`.");
        return Err(Problem::new(format!("the node {name} has failed"), message, fix));
    }
    match nodes.iter().find_map(|node| Some((&node.name, turn_of(node)?.group))) {
        Some((name, group)) => Err(Problem::new(
            format!("cannot call off the node {name}"),
            format!("it has its turn in the NodeGroup {group}"),
            format!(
                "Pause the group with `kubectl patch nodegroup {group} --type merge -p '{{\"spec\":{{\"paused\":true}}}}'`. To end this turn too, add the node to its spec.skipNodes."
            ),
        )),
        None => Ok(()),
    }
}
