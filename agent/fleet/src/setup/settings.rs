//! What `setup` has decided and changed. The stack keeps it, so that any workstation can go on.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;
use model::os::Arch;
use model::{Digest, Problem, Result};
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// By architecture.
pub type StoredBinaries = BTreeMap<String, StoredBinary>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub format: u32,
    /// Of the nodegraft that has saved them.
    pub version: String,
    /// It tells the cluster from a later one of the same name.
    pub endpoint: String,
    pub vpc: String,
    pub node_cidrs: Vec<Ipv4Net>,
    pub pod_cidrs: Vec<Ipv4Net>,
    /// `None` for a routed cluster.
    pub hubs: Option<HubSettings>,
    /// Those of cloud nodes, besides the cluster's own.
    pub node_security_groups: Vec<String>,
    pub opens_cloud_nodes: bool,
    pub binaries: StoredBinaries,
    pub changes: Changes,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HubSettings {
    /// One for each hub.
    pub subnets: [String; 2],
    /// Empty unless a flag has named them. They are then derived at each run.
    pub route_tables: Vec<String>,
    /// Likewise.
    pub gateway_networks: Vec<Ipv4Net>,
    pub site_cidrs: Vec<Ipv4Net>,
    pub instance_type: String,
    pub image: Image,
    pub passthrough: bool,
    /// They serve their metrics to the VPC and the overlay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metrics: bool,
    /// Raised to replace both hubs with nothing else changed.
    pub generation: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub id: String,
    /// It is Amazon Linux 2023, and not one that `--ami` has named.
    pub is_default: bool,
}

/// What lies outside the stack, for `--remove` to undo. Each is saved before it is made.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    pub remote_networks: BTreeSet<Ipv4Net>,
    /// Those of them to which EKS then opens the API server. It never closes that.
    pub api_rules: BTreeSet<Ipv4Net>,
    /// Each that the hubs have ever maintained.
    pub route_tables: BTreeSet<String>,
    pub snat_exclusions: BTreeSet<Ipv4Net>,
    /// By the principal's ARN.
    pub administrators: BTreeMap<String, Grant>,
}

/// What a principal had before it was made an administrator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub had_entry: bool,
    /// Those in which it was one already.
    pub namespaces: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBinary {
    pub digest: Digest,
    pub version: String,
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let unreadable = |cause: String, fix: &str| {
            Problem::new("cannot read the settings that the stack has saved", cause, fix)
        };
        let damaged = |error: serde_json::Error| {
            unreadable(error.to_string(), "Put back the Metadata of the stack's resource Bucket.")
        };
        let saved: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        match saved["format"].as_u64() {
            Some(format) if format > FORMAT.into() => Err(unreadable(
                format!("they have format {format}, and this nodegraft knows {FORMAT}"),
                "Use a newer nodegraft.",
            )),
            _ => serde_json::from_value(saved).map_err(damaged),
        }
    }

    pub fn cidrs(&self) -> Vec<Ipv4Net> {
        [&self.node_cidrs[..], &self.pod_cidrs].concat()
    }
}

/// Where the bucket has a binary.
pub fn object_key(arch: Arch, digest: &Digest) -> String {
    format!("binaries/{arch}/{}", digest.as_str())
}
