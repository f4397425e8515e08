//! What a plan is made from.

use std::collections::BTreeMap;

use cluster::node_groups::NodeGroup;
use model::Minor;

use crate::node::Node;

/// The cluster as the controller knows it. Groups and Nodes are by name.
#[derive(Debug, Default)]
pub struct Cluster {
    pub groups: BTreeMap<String, NodeGroup>,
    pub nodes: BTreeMap<String, Node>,
    /// The API server's. It must be known if a group names a version.
    pub version: Option<Minor>,
}
