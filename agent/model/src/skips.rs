//! The names that `--skip` takes. All but two are nodeadm's, and most name a check that nodegraft does not make.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A check or step that a node skips for as long as its configuration says so.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Skip {
    NodeIp,
    VersionSkew,
    /// Asking STS who the node is.
    AwsAuth,
    /// That the API server answers, and accepts the node.
    #[serde(rename = "admission")]
    ClusterAccess,
    /// Writing kubelet's and containerd's settings where they exist.
    Config,
    /// The checks of the machine before a first join.
    Preflight,
    SelfTest,
}

pub type Skips = BTreeSet<Skip>;

pub const SAVED: [(&str, Skip); 10] = [
    ("node-ip-validation", Skip::NodeIp),
    ("kubelet-version-skew-validation", Skip::VersionSkew),
    ("aws-auth-validation", Skip::AwsAuth),
    ("k8s-authentication-validation", Skip::ClusterAccess),
    ("k8s-endpoint-network-validation", Skip::ClusterAccess),
    ("api-server-endpoint-resolution-validation", Skip::ClusterAccess),
    ("cluster-access-validation", Skip::ClusterAccess),
    ("config", Skip::Config),
    ("preflight", Skip::Preflight),
    ("self-test", Skip::SelfTest),
];

pub const RUN: &str = "run";
pub const PODS: &str = "pod-validation";
pub const NODE: &str = "node-validation";
pub const DEREGISTRATION: &str = "deregistration";
pub const CONTAINERD_MAJOR: &str = "containerd-major-version-upgrade";

const WITHOUT_EFFECT: [&str; 13] = [
    "cni-validation",
    "credentials-validation",
    "iam-ra-api-network",
    "iam-ra-api-network-validation",
    "init-validation",
    "install-validation",
    "kubelet-cert-validation",
    "node-inactive-validation",
    "ntp-sync-validation",
    "preprocess",
    "proxy-validation",
    "ssm-api-network",
    "ssm-api-network-validation",
];

impl Skip {
    pub fn parse(name: &str) -> Option<Self> {
        SAVED.iter().find(|(known, _)| *known == name).map(|(_, skip)| *skip)
    }

    pub fn name(self) -> &'static str {
        SAVED.iter().find(|(_, skip)| *skip == self).map_or("", |(name, _)| name)
    }
}

/// Whether the name asks for what nodegraft does anyway.
pub fn has_no_effect(name: &str) -> bool {
    WITHOUT_EFFECT.contains(&name)
}
