//! The self-test, which does on the machine what pods do. This is what it makes of the results.

mod addons;
mod calls;
mod comparison;
mod container;
pub mod not_started;
mod resolvers;
mod schedule;

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

pub use self::addons::{Addons, INSTALL_CNI, KubeProxy, ServiceCall};
pub use self::calls::{CallFailure, Destination, PodCall, PodPath, Trace};
pub use self::comparison::SelfTestBaseline;
pub use self::container::{CONTAINER_NAME, CONTAINERD_NAMESPACE, container_spec};
pub use self::resolvers::{check_name_servers, pods_name_servers};
pub use self::schedule::{Part, Run, Schedule};
use crate::cluster::Cluster;
use crate::config::Kubelet;
use crate::facts::Facts;
use crate::kubelet;

pub const CONTAINER: &str = "container";
pub const RESOLV_CONF: &str = "resolv-conf";
pub const SERVICES: &str = "services";
pub const CLUSTER_DNS: &str = "cluster-dns";
pub const POD_NETWORK: &str = "pod-network";
pub const POD_SERVICES: &str = "pod-services";
pub const POD_CLUSTER_DNS: &str = "pod-cluster-dns";
pub const POD_DEFAULT_DNS: &str = "pod-default-dns";

/// No pod of a cluster can have it, because a namespace has no dots.
pub const POD_NAMESPACE: &str = "nodegraft.io";

/// The built-in network gives it to no pod.
pub fn reserved_address(pod_cidr: Ipv4Net) -> Option<Ipv4Addr> {
    pod_cidr.hosts().next_back()
}

/// Where kubelet sends pods for their names.
#[derive(PartialEq, Eq)]
pub struct PodDns {
    /// Under `dnsPolicy: ClusterFirst`.
    pub cluster_server: Option<Ipv4Addr>,
    /// A name that every cluster's DNS has.
    pub cluster_name: String,
    /// Under `dnsPolicy: Default`. Empty if kubelet reads no file.
    pub resolv_conf: String,
}

impl PodDns {
    pub fn of(facts: &Facts, cluster: &Cluster, kubelet: &Kubelet) -> Self {
        let (servers, resolv_conf) = kubelet::resolvers(facts, cluster, kubelet);
        let of_cluster = cluster.kubeadm.as_ref().and_then(|kubeadm| kubeadm.domain.clone());
        let domain = kubelet.setting("cluster-domain", "clusterDomain").or(of_cluster);
        let domain = domain.as_deref().unwrap_or("cluster.local").trim_end_matches('.');
        Self {
            cluster_server: servers.first().copied(),
            cluster_name: format!("kubernetes.default.svc.{domain}"),
            resolv_conf,
        }
    }
}
