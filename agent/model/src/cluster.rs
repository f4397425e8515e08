//! What a node knows about its cluster.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Minor;

/// How to reach the cluster, from the configuration or from EKS.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    pub endpoint: String,
    /// One or more certificates in PEM.
    pub ca: String,
    pub service_cidr: IpNet,
    /// Where EKS expects hybrid nodes. Empty when EKS was not asked.
    pub node_networks: Vec<IpNet>,
    /// Where EKS expects their pods.
    pub pod_networks: Vec<IpNet>,
    /// The endpoint's addresses, if the node can reach them only through the overlay.
    pub tunnelled: Vec<Ipv4Addr>,
    /// The public addresses of the endpoint's name, if those do not answer the node. Its connections
    /// to them are redirected to the `tunnelled` ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redirected: Vec<Ipv4Addr>,
}

/// A cluster whose API server has accepted the node's identity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    pub region: String,
    pub version: Minor,
    pub connection: Connection,
    /// `None` on EKS.
    #[serde(rename = "own_ways", skip_serializing_if = "Option::is_none")]
    pub kubeadm: Option<KubeadmSettings>,
}

/// What a cluster that is not EKS expects of its kubelets, under the names in its `kubelet-config`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KubeadmSettings {
    #[serde(rename = "clusterDNS")]
    pub dns: Vec<IpAddr>,
    #[serde(rename = "clusterDomain")]
    pub domain: Option<String>,
    /// Something approves the CSRs for serving certificates. Otherwise kubelet signs its own.
    #[serde(rename = "serverTLSBootstrap")]
    pub server_tls_bootstrap: bool,
    #[serde(rename = "staticPodPath", skip_serializing_if = "Option::is_none")]
    pub static_pod_path: Option<String>,
}

/// The Service and pod CIDRs in kubeadm's `ClusterConfiguration`.
pub fn kubeadm_cidrs(text: &str) -> [Vec<IpNet>; 2] {
    let document: serde_json::Value = serde_yaml::from_str(text).unwrap_or_default();
    ["serviceSubnet", "podSubnet"].map(|key| {
        let list = document["networking"][key].as_str().unwrap_or_default();
        list.split(',').flat_map(|cidr| cidr.trim().parse()).collect()
    })
}

/// The API server's URL in the kubeconfig of `cluster-info`.
pub fn cluster_info_server(kubeconfig: &str) -> Option<String> {
    let document: serde_json::Value = serde_yaml::from_str(kubeconfig).ok()?;
    Some(document["clusters"][0]["cluster"]["server"].as_str()?.to_owned())
}

/// The CA in the kubeconfig of `cluster-info`, in PEM.
pub fn cluster_info_ca(kubeconfig: &str) -> Option<String> {
    let document: serde_json::Value = serde_yaml::from_str(kubeconfig).ok()?;
    let packed = document["clusters"][0]["cluster"]["certificate-authority-data"].as_str()?;
    decode_ca(packed)
}

/// Decodes the base64 around a cluster's CA certificates. `None` if it holds no PEM certificate.
pub(crate) fn decode_ca(text: &str) -> Option<String> {
    let packed: String = text.split_whitespace().collect();
    let bytes = base64::engine::general_purpose::STANDARD.decode(packed).ok()?;
    let pem = crate::text::decode(&bytes).replace('\r', "");
    if pem.contains("-----BEGIN CERTIFICATE-----") { Some(pem) } else { None }
}

impl KubeadmSettings {
    pub fn parse(text: &str) -> Self {
        serde_yaml::from_str(text).unwrap_or_default()
    }
}

pub fn sorted_ipv4(addresses: &[IpAddr]) -> Vec<Ipv4Addr> {
    let v4 = addresses.iter().filter_map(|address| match address {
        IpAddr::V4(v4) => Some(*v4),
        IpAddr::V6(_) => None,
    });
    BTreeSet::from_iter(v4).into_iter().collect()
}

/// The sorted addresses of an endpoint that has none on the internet. Empty for any other.
pub fn only_private(addresses: &[IpAddr]) -> Vec<Ipv4Addr> {
    let is_shared = |address: &Ipv4Addr| matches!(address.octets(), [100, 64..128, ..]);
    let all = sorted_ipv4(addresses);
    let private = all.iter().all(|address| address.is_private() || is_shared(address));
    if private { all } else { Vec::new() }
}

impl Connection {
    pub fn host_and_port(&self) -> (String, u16) {
        let url = url::Url::parse(&self.endpoint).ok();
        let host = url.as_ref().and_then(url::Url::host_str).unwrap_or_default().to_owned();
        (host, url.and_then(|url| url.port()).unwrap_or(443))
    }

    /// What the endpoint's name resolved to when the tunnel was set up for it. Empty if it was not.
    pub fn resolved(&self) -> &[Ipv4Addr] {
        if self.redirected.is_empty() { &self.tunnelled } else { &self.redirected }
    }

    /// The `kubernetes` Service has the first address.
    pub fn api_service_address(&self) -> IpAddr {
        match self.service_cidr.network() {
            IpAddr::V4(network) => Ipv4Addr::from_bits(network.to_bits() | 1).into(),
            IpAddr::V6(network) => Ipv6Addr::from_bits(network.to_bits() | 1).into(),
        }
    }

    /// EKS puts the cluster's DNS service at host number 10 of the Service CIDR.
    pub fn dns_address(&self) -> IpAddr {
        match self.service_cidr.addr() {
            IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() & !0xff | 10).into(),
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !0xffff | 10).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_public_address_makes_an_endpoint_public() {
        let count = |text: &str| {
            let addresses: Vec<_> =
                text.split(' ').map(|address| address.parse().unwrap()).collect();
            super::only_private(&addresses).len()
        };
        assert_eq!(count("10.0.0.1 100.64.0.1 10.0.0.1 2001:db8::1"), 2);
        assert_eq!(count("10.0.0.1 198.51.100.1"), 0);
        assert_eq!(count("100.128.0.1"), 0);
    }
}
