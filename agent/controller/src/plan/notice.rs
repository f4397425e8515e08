//! The one change that the controller makes to a Node.

use crate::node::Node;

/// It holds only if the Node still has that resource version.
#[derive(Debug, PartialEq, Eq)]
pub struct NoticeChange {
    pub node: String,
    pub resource_version: String,
    /// `None` removes the notice.
    pub annotation: Option<String>,
}

impl NoticeChange {
    pub(super) fn of(node: &Node, annotation: Option<String>) -> Self {
        let resource_version = node.resource_version.clone();
        Self { node: node.name.clone(), resource_version, annotation }
    }
}
