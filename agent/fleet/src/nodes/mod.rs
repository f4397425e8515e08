//! `nodegraft nodes`: the fleet as its Nodes describe it.

mod details;
mod summary;

use cluster::admin::Admin;
use cluster::{Node, node_names};
use model::{Problem, Result};
use serde::Serialize;

pub use self::details::{NodeDetails, PeerPath};
pub use self::summary::{NodeStatus, NodeSummary, RolloutSummary};
use crate::node_facts;

#[derive(Serialize)]
pub struct NodeList {
    pub nodes: Vec<NodeSummary>,
}

/// The Nodes with these labels that nodegraft runs on.
pub async fn list(admin: &Admin, selector: &str) -> Result<NodeList> {
    let (nodes, leases) = tokio::join!(admin.nodes(selector), admin.lease_times());
    let ours = nodes?.into_iter().filter(node_facts::has_nodegraft);
    let nodes = ours.map(|node| NodeSummary::of(&node, leases.get(&node.name).copied()));
    Ok(NodeList { nodes: nodes.collect() })
}

/// The one with this name or host name, with its details.
pub async fn describe(admin: &Admin, name: &str) -> Result<NodeList> {
    let (nodes, leases) = tokio::join!(admin.nodes(""), admin.lease_times());
    let nodes = nodes?;
    let node = find(&nodes, name)?;
    let summary = NodeSummary::of(node, leases.get(&node.name).copied());
    let details = Some(NodeDetails::of(node, &nodes));
    Ok(NodeList { nodes: vec![NodeSummary { details, ..summary }] })
}

fn find<'a>(nodes: &'a [Node], name: &str) -> Result<&'a Node> {
    let cause = match node_names::find(nodes, name)? {
        Some(node) if node_facts::has_nodegraft(node) => return Ok(node),
        Some(_) => "nodegraft's daemon has never reported from it",
        None => "no Node has that name or host name",
    };
    let fix = "`nodegraft nodes` lists the names.";
    Err(Problem::new(format!("cannot show the node {name:?}"), cause, fix))
}
