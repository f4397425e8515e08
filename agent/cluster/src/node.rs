//! The parts of a Node object that nodegraft uses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use model::Version;
use model::config::Taint;
use model::health::{CONDITION, Condition};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub provider_id: String,
    pub cordoned: bool,
    pub address: Option<IpAddr>,
    /// Only ours.
    pub annotations: BTreeMap<String, String>,
    /// Our condition, and when it was last confirmed.
    pub condition: Option<(Condition, Timestamp)>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub readiness: Readiness,
    /// The cluster has not yet given up on hearing from its kubelet.
    pub reporting: bool,
    /// When a kubelet last wrote the status, by its own clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status_time: Option<Timestamp>,
    pub info: core::NodeSystemInfo,
    pub capacity: BTreeMap<String, String>,
    pub allocatable: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    Ready,
    /// kubelet's only problem is that no pod network is configured.
    LacksNetwork,
    NotReady(String),
}

impl Readiness {
    fn of(status: &str, message: &str) -> Self {
        // Several problems come as a list in brackets.
        let only_network = message.starts_with("container runtime network not ready");
        match status {
            "True" => Self::Ready,
            "False" if only_network => Self::LacksNetwork,
            _ => Self::NotReady(message.to_owned()),
        }
    }
}

impl Node {
    pub fn kubelet(&self) -> Option<Version> {
        Version::find(&self.info.kubelet_version)
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let status = node.status.unwrap_or_default();
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let amounts = |amounts: Option<BTreeMap<String, Quantity>>| {
            amounts.into_iter().flatten().map(|(name, amount)| (name, amount.0)).collect()
        };
        let ours =
            status.conditions.iter().flatten().find(|condition| condition.type_ == CONDITION);
        let internal =
            status.addresses.iter().flatten().find(|address| address.type_ == "InternalIP");
        let spec = node.spec.unwrap_or_default();
        let taints = spec.taints.into_iter().flatten();
        let annotations = node.metadata.annotations.into_iter().flatten();
        Self {
            name: node.metadata.name.unwrap_or_default(),
            provider_id: spec.provider_id.unwrap_or_default(),
            cordoned: spec.unschedulable == Some(true),
            address: internal.and_then(|internal| internal.address.parse().ok()),
            annotations: annotations.filter(|(key, _)| key.starts_with("nodegraft.io/")).collect(),
            condition: ours.cloned().map(|ours| {
                let reason = ours.reason.unwrap_or_default();
                let message = ours.message.unwrap_or_default();
                let confirmed = ours.last_heartbeat_time.map(|time| time.0).unwrap_or_default();
                (Condition { status: ours.status, reason, message }, confirmed)
            }),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints
                .map(|taint| Taint {
                    key: taint.key,
                    value: taint.value.unwrap_or_default(),
                    effect: taint.effect,
                })
                .collect(),
            reporting: ready.is_some_and(|ready| ready.status != "Unknown"),
            status_time: ready.and_then(|ready| Some(ready.last_heartbeat_time.as_ref()?.0)),
            readiness: match ready {
                Some(ready) => {
                    Readiness::of(&ready.status, ready.message.as_deref().unwrap_or_default())
                }
                None => Readiness::NotReady("kubelet has not reported yet".into()),
            },
            info: status.node_info.unwrap_or_default(),
            capacity: amounts(status.capacity),
            allocatable: amounts(status.allocatable),
        }
    }
}
