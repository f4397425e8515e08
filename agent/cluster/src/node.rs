//! The parts of a Node object that nodegraft uses.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use model::config::Taint;

#[derive(Debug, Clone)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub readiness: Readiness,
    /// The cluster has not yet given up on hearing from its kubelet.
    pub reporting: bool,
    pub info: core::NodeSystemInfo,
    pub capacity: BTreeMap<String, String>,
    pub allocatable: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// kubelet's only complaint is that no pod network is configured.
    LacksNetwork,
    NotReady(String),
}

impl Readiness {
    fn of(status: &str, message: &str) -> Self {
        // Several complaints come as a list in brackets.
        let only_network = message.starts_with("container runtime network not ready");
        match status {
            "True" => Self::Ready,
            "False" if only_network => Self::LacksNetwork,
            _ => Self::NotReady(message.to_owned()),
        }
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let status = node.status.unwrap_or_default();
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let amounts = |amounts: Option<BTreeMap<String, Quantity>>| {
            amounts.into_iter().flatten().map(|(name, amount)| (name, amount.0)).collect()
        };
        let taints = node.spec.and_then(|spec| spec.taints).into_iter().flatten();
        Self {
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints
                .map(|taint| Taint {
                    key: taint.key,
                    value: taint.value.unwrap_or_default(),
                    effect: taint.effect,
                })
                .collect(),
            reporting: ready.is_some_and(|ready| ready.status != "Unknown"),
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
