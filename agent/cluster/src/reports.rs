//! What a node tells the cluster about itself: its condition, and Events.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use model::Result;
use model::health::{CONDITION, Condition, Event};
use serde_json::json;

use crate::node_client::NodeClient;

impl NodeClient {
    /// `is_transition` says that its status is not the one that the Node has.
    pub async fn set_condition(&self, condition: &Condition, is_transition: bool) -> Result<()> {
        let mut entry = json!(condition);
        let now = json!(Time(Timestamp::now()));
        entry["type"] = CONDITION.into();
        if is_transition {
            entry["lastTransitionTime"] = now.clone();
        }
        entry["lastHeartbeatTime"] = now;
        // A strategic patch merges conditions by their type, so kubelet's stay.
        let patch = Patch::Strategic(json!({"status": {"conditions": [entry]}}));
        let nodes = self.nodes();
        let options = PatchParams::default();
        self.call(&[404], || nodes.patch_status(&self.node_name, &options, &patch)).await.map(drop)
    }

    /// The Event is named after its time, so sending it twice leaves one.
    pub async fn post(&self, event: &Event) -> Result<()> {
        let node = Some(self.node_name.clone());
        let object = core::Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{:x}", self.node_name, event.at.as_nanosecond())),
                ..ObjectMeta::default()
            },
            // `kubectl describe node` looks for the name in place of the UID, as kubelet writes it.
            involved_object: core::ObjectReference {
                kind: Some("Node".into()),
                name: node.clone(),
                uid: node.clone(),
                ..core::ObjectReference::default()
            },
            type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(event.reason.clone()),
            message: Some(event.message.clone()),
            source: Some(core::EventSource { component: Some("nodegraft".into()), host: node }),
            first_timestamp: Some(Time(event.at)),
            last_timestamp: Some(Time(event.at)),
            count: Some(1),
            ..core::Event::default()
        };
        let events = kube::Api::<core::Event>::namespaced(self.client.clone(), "default");
        let options = PostParams::default();
        self.call(&[409], || events.create(&options, &object)).await.map(drop)
    }
}
