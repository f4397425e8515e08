//! What a node knows about its cluster.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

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
}

/// A cluster whose API server has accepted the node's identity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    pub region: String,
    pub version: Minor,
    pub connection: Connection,
}

impl Connection {
    /// EKS puts the cluster's DNS service at host number 10 of the service range.
    pub fn dns_address(&self) -> IpAddr {
        match self.service_cidr.addr() {
            IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() & !0xff | 10).into(),
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !0xffff | 10).into(),
        }
    }
}
