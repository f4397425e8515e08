//! The parts of a Pod that policies depend on.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use kube::core::{ApiResource, Object};
use model::firewall::allow::Transport;
use serde::{Deserialize, Serialize};

/// A static pod's runtime knows it by this annotation's value, and not by its mirror pod's UID.
const MIRROR: &str = "kubernetes.io/config.mirror";

pub type Labels = BTreeMap<String, String>;

/// A Pod as the API sends it. The fields that are left out, such as its environment, are never kept.
pub type ApiPod = Object<ApiSpec, ApiStatus>;

pub fn api_resource() -> ApiResource {
    ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&())
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiSpec {
    pub node_name: String,
    pub host_network: bool,
    containers: Vec<ApiContainer>,
    init_containers: Vec<ApiContainer>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ApiContainer {
    ports: Vec<ApiPort>,
    restart_policy: String,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ApiPort {
    name: Option<String>,
    protocol: Option<String>,
    container_port: u16,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct ApiStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<ApiAddress>,
    #[serde(rename = "hostIP")]
    pub node_address: String,
}

#[derive(Debug, Clone, Deserialize)]
struct ApiAddress {
    ip: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// In either case. Kubernetes takes a missing one for TCP.
    pub fn parse(name: Option<&str>) -> Option<Self> {
        match name.unwrap_or("tcp").to_ascii_lowercase().as_str() {
            "tcp" => Some(Self::Tcp),
            "udp" => Some(Self::Udp),
            "sctp" => Some(Self::Sctp),
            _ => None,
        }
    }
}

impl From<Transport> for Protocol {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Tcp => Self::Tcp,
            Transport::Udp => Self::Udp,
            Transport::Sctp => Self::Sctp,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// It means another number on each destination pod.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortName {
    pub protocol: Protocol,
    pub name: String,
}

/// A pod's ports that have a name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedPorts(Vec<(PortName, u16)>);

impl NamedPorts {
    /// Two containers may use one name.
    pub fn numbers<'a>(&'a self, wanted: &'a PortName) -> impl Iterator<Item = u16> + 'a {
        self.0.iter().filter(move |(name, _)| name == wanted).map(|&(_, number)| number)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pod {
    /// As the container runtime knows it.
    pub uid: String,
    pub node: String,
    pub labels: Labels,
    /// From its status, which kubelet writes only after the pod has started.
    pub address: Option<Ipv4Addr>,
    pub ports: NamedPorts,
}

impl Pod {
    /// `None` for one that no policy selects or admits: it is unscheduled, has finished, or is on
    /// its node's network.
    pub fn of(pod: ApiPod) -> Option<Self> {
        let ApiPod { metadata, spec, status, .. } = pod;
        let status = status.unwrap_or_default();
        let has_finished = matches!(status.phase.as_str(), "Succeeded" | "Failed");
        if spec.node_name.is_empty() || spec.host_network || has_finished {
            return None;
        }
        let sidecars = spec.init_containers.into_iter().filter(|c| c.restart_policy == "Always");
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|c| c.ports);
        let named = ports.filter_map(|port| {
            let protocol = Protocol::parse(port.protocol.as_deref())?;
            Some((PortName { protocol, name: port.name? }, port.container_port))
        });
        let static_uid = metadata.annotations.unwrap_or_default().remove(MIRROR);
        Some(Self {
            uid: static_uid.or(metadata.uid)?,
            node: spec.node_name,
            labels: metadata.labels.unwrap_or_default(),
            address: status.addresses.iter().find_map(|address| address.ip.parse().ok()),
            ports: NamedPorts(named.collect()),
        })
    }
}
