//! A node's configuration, once it has been read and validated.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::flags::Flag;
use super::labels::{Taint, ZONE};
use super::overlay::Traversal;
use super::overrides::Overrides;
use crate::autonomy::Autonomy;
use crate::facts::Facts;
use crate::firewall::allow::AllowRule;
use crate::node_class::ClassFields;
use crate::nvidia::Nvidia;
use crate::pool::{self, AllocationRequest, Capacity, Pool};
use crate::proxy::Proxy;
use crate::runtime::Source;
use crate::runtime::registries::Registries;
use crate::skips::Skips;
use crate::{Digest, Secret, VersionRequest, paths};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub cluster: ClusterSettings,
    pub provider: Provider,
    pub credentials_file: bool,
    pub kubelet: Kubelet,
    pub containerd: Containerd,
    /// With the region, the zone and the labels among kubelet's flags folded in.
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Only for the Node's registration. A controller removes them later.
    pub startup_taints: Vec<Taint>,
    pub pool: Option<Pool>,
    /// Without those that `spec.ignoreFields` names.
    pub class_fields: ClassFields,
    pub states_ignored_fields: bool,
    pub firewall: HostFirewall,
    /// Each `host:port`. With none, the node is on a routed network.
    pub hubs: Vec<String>,
    /// The overlay's UDP port.
    pub port: u16,
    pub traversal: Traversal,
    /// `None` where the GPUs are left alone.
    pub nvidia: Option<Nvidia>,
    pub proxy: Option<Proxy>,
    pub artifacts: Artifacts,
    /// For the first join. Without one, the newest patch of the cluster's version.
    pub kubernetes_version: Option<VersionRequest>,
    pub skips: Skips,
    pub repair: RepairMode,
    /// Where to serve metrics, if anywhere.
    pub metrics: Option<MetricsListen>,
    /// The document as `init` saves it. Only the flags that contradict it are merged into it.
    pub text: Secret,
    /// The flags that `init` saves separately. With `None`, any flags are in the text.
    pub flags: Option<Overrides>,
    pub management: Management,
    /// `None` unless it is enabled.
    pub autonomy: Option<Autonomy>,
    /// The settings of a NodeGroup, which lie under the text and the flags.
    pub group: Option<GroupSettings>,
}

impl Config {
    /// Whether the two would be saved alike.
    pub fn same_source(&self, other: &Self) -> bool {
        self.text == other.text && self.flags == other.flags && self.group == other.group
    }

    /// Whether the other one can be applied without a call to AWS, the cluster or a hub.
    pub fn same_cluster_access(&self, other: &Self) -> bool {
        self.cluster == other.cluster
            && self.provider == other.provider
            && self.credentials_file == other.credentials_file
            && self.hubs == other.hubs
            && self.proxy == other.proxy
            && self.port == other.port
            && self.pool == other.pool
            && self.labels.get(pool::LABEL) == other.labels.get(pool::LABEL)
    }

    /// What the node tells the hub when it enrols.
    pub fn allocation_request(&self, facts: &Facts) -> AllocationRequest {
        // The label alone would attract the pool's pods, so the hub's rules for it apply.
        let by_label = || {
            let name = self.labels.get(pool::LABEL).filter(|name| pool::is_name(name))?.clone();
            Some(Pool { name, ..Pool::default() })
        };
        AllocationRequest {
            zone: self.labels.get(ZONE).cloned(),
            capacity: Capacity { cpu_millis: facts.cpus * 1000, memory_bytes: facts.memory_bytes },
            pool: self.pool.clone().or_else(by_label),
        }
    }

    /// The file through which other processes get the node's AWS credentials, if any needs one.
    pub fn aws_config_path(&self) -> Option<&str> {
        match &self.provider {
            Provider::RolesAnywhere { aws_config_path, .. } => Some(aws_config_path),
            Provider::Ssm(_) => self.kubelet.image_provider.as_ref().map(|_| paths::AWS_CONFIG),
            Provider::Token(_) => None,
        }
    }

    /// Whether kubelet gets its client certificate from `nodegraft token`, which can make it wait for
    /// the device plugin. A kubelet that rotates the certificate itself runs no exec plugin.
    pub fn hands_out_certificate(&self) -> bool {
        self.provider.bootstrap().is_some()
            && self.nvidia.is_some_and(|nvidia| nvidia.device_plugin)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostFirewall {
    /// `None` where the key is missing.
    pub allow: Option<Vec<AllowRule>>,
    pub pods_reach_metadata: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetricsListen {
    Address(SocketAddr),
    /// On the node's overlay address, for callers that come through the overlay and for its own pods.
    Overlay {
        port: u16,
    },
}

/// Who may change a node's settings and software.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Management {
    /// Also a NodeGroup, and commands that ask through the Node.
    #[default]
    Cluster,
    Local,
}

/// A NodeGroup's `config`, which is not empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupSettings {
    pub group: String,
    /// JSON, with its keys in order.
    pub(super) text: String,
}

/// Where the node's software comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Artifacts {
    /// By AWS.
    Published,
    /// By the Kubernetes project.
    Upstream,
    /// The URL or absolute path of a manifest in AWS's layout.
    Manifest(String),
    /// The path of a file that `nodegraft bundle` has made.
    Bundle(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RepairMode {
    #[default]
    Auto,
    Report,
    Disabled,
}

impl fmt::Display for RepairMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSettings {
    pub name: String,
    /// Empty with a bootstrap token.
    pub region: String,
    pub endpoint: Option<String>,
    /// In PEM.
    pub ca: Option<String>,
    pub service_cidr: Option<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Provider {
    Ssm(Activation),
    RolesAnywhere { settings: RolesAnywhere, aws_config_path: String },
    Token(Bootstrap),
}

impl Provider {
    pub fn bootstrap(&self) -> Option<&Bootstrap> {
        if let Self::Token(bootstrap) = self { Some(bootstrap) } else { None }
    }
}

/// For a cluster that is not EKS.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bootstrap {
    pub token: Credential,
    /// Hashes of the CA's public key, as kubeadm prints them.
    pub ca_hashes: Vec<Digest>,
    /// Without one, the machine's host name at its first join.
    pub node_name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Activation {
    pub id: String,
    pub code: Credential,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credential {
    Given(Secret),
    /// Read only to register, so the file may go afterwards.
    File(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RolesAnywhere {
    pub node_name: String,
    /// The trust anchor's, which may differ from the cluster's.
    pub region: String,
    pub trust_anchor_arn: String,
    pub profile_arn: String,
    pub role_arn: String,
    pub certificate_path: String,
    pub private_key_path: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Kubelet {
    pub config: serde_json::Map<String, serde_json::Value>,
    pub flags: Vec<Flag>,
    /// The image credential provider for ECR, if it is not nodegraft.
    pub image_provider: Option<String>,
}

impl Kubelet {
    /// With the flags that a kubelet was really started with, to which drop-ins can add.
    #[must_use]
    pub fn started_with(&self, arguments: &[String]) -> Self {
        let flag = |(index, argument): (usize, &String)| {
            let flag = argument.strip_prefix("--")?;
            let next = || Some((flag, arguments.get(index + 1)?.as_str()));
            flag.split_once('=').or_else(next).map(|(name, value)| Flag::new(name, value))
        };
        let flags = arguments.iter().enumerate().filter_map(flag).collect();
        Self { flags, ..self.clone() }
    }

    /// Takes the top-level keys of a file in kubelet's `--config-dir`.
    pub fn add_drop_in(&mut self, text: &[u8]) {
        let keys: serde_json::Map<_, _> = serde_yaml::from_slice(text).unwrap_or_default();
        self.config.extend(keys);
    }

    pub fn port(&self) -> u16 {
        let stated = self.setting("port", "port").and_then(|port| port.parse().ok());
        stated.unwrap_or(paths::KUBELET_PORT)
    }

    /// The last value that the user gave a flag.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let flag = self.flags.iter().rfind(|flag| flag.name == name)?;
        Some(flag.value.as_deref().unwrap_or("true"))
    }

    /// A setting that exists both as a flag and as a configuration key. The flag wins.
    pub fn setting(&self, flag: &str, key: &str) -> Option<String> {
        let configured = || {
            let value = self.config.get(key)?;
            Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        self.flag(flag).map(str::to_owned).or_else(configured)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Containerd {
    pub source: Option<Source>,
    pub config: toml::Table,
    pub registries: Registries,
}
