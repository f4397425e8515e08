//! A node's side of the requests that reach it through its Node.

use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::core::SelectorExt;
use model::Result;
use model::group::{NODE_STATE, NodeState};
use model::rollout::{PROGRESS, REQUEST, RolloutProgress};
use serde_json::{Value, json};

use crate::node_groups::NodeGroup;
use crate::{Node, NodeClient};

impl NodeGroup {
    /// Whether the controller has given this node the turn, for what the group wants now.
    pub fn gives_turn(&self, node: &Node, id: &str) -> bool {
        let revision = self.revision();
        let mut turns = self.status.turns.iter();
        turns.any(|turn| turn.node == node.name && turn.id == id && turn.revision == revision)
            && self.selector().is_ok_and(|selector| selector.matches(&node.labels))
    }
}

impl NodeClient {
    pub async fn group(&self, name: &str) -> Result<Option<NodeGroup>> {
        let groups = kube::Api::<NodeGroup>::all(self.client.clone());
        Ok(self.call(&[404], || groups.get(name)).await?.ok())
    }

    /// Gives the outcome of the annotation `request`, and removes that unless another has replaced it.
    pub async fn answer(
        &self,
        request: &str,
        outcome: &RolloutProgress,
        state: Option<&NodeState>,
    ) -> Result<()> {
        let nodes = self.nodes();
        let options = PatchParams::default();
        loop {
            let Ok(node) = self.call(&[404], || nodes.get(&self.node_name)).await? else {
                return Ok(());
            };
            let mut annotations = json!({PROGRESS: outcome.annotation()});
            if let Some(state) = state {
                annotations[NODE_STATE] = state.annotation().into();
            }
            if node.annotations().get(REQUEST).is_some_and(|now| now == request) {
                annotations[REQUEST] = Value::Null;
            }
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": node.resource_version(), "annotations": annotations},
            }));
            let patched = self.call(&[404, 409], || nodes.patch(&self.node_name, &options, &patch));
            if patched.await?.err() != Some(409) {
                return Ok(());
            }
        }
    }
}
