//! A node's end of the overlay.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::cluster::Connection;

/// What root sets up for the overlay's service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel {
    pub address: Ipv4Addr,
    pub pod_cidr: Option<Ipv4Net>,
    pub cidrs: Vec<Ipv4Net>,
    pub gateway_networks: Vec<Ipv4Net>,
    pub mtu: u16,
    /// The machine's own connections to these Services come from its overlay address.
    pub services: Option<Ipv4Net>,
    /// And those to these API servers go through the tunnel.
    pub api_servers: Vec<SocketAddrV4>,
    pub redirects: Vec<Redirect>,
    pub snat: Snat,
}

/// Sends the machine's own connections to a public address of the API server to a private one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Redirect {
    pub public: SocketAddrV4,
    pub private: Ipv4Addr,
}

/// How pods reach what lies outside the overlay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Snat {
    #[default]
    Masquerade,
    /// The same, from random ports.
    Random,
    /// Under their own addresses.
    Disabled,
}

impl Tunnel {
    #[must_use]
    pub fn toward(self, cluster: &Connection) -> Self {
        let (_, port) = cluster.host_and_port();
        Self {
            services: match cluster.service_cidr {
                IpNet::V4(range) => Some(range.trunc()),
                IpNet::V6(_) => None,
            },
            api_servers: cluster
                .tunnelled
                .iter()
                .map(|&address| SocketAddrV4::new(address, port))
                .collect(),
            // A client tries each address of the name, and so fails over between the private ones.
            redirects: (cluster.redirected.iter().zip(cluster.tunnelled.iter().cycle()))
                .map(|(&public, &private)| Redirect {
                    public: SocketAddrV4::new(public, port),
                    private,
                })
                .collect(),
            ..self
        }
    }

    pub fn leads_to(&self, address: Ipv4Addr) -> bool {
        self.gateway_networks.iter().any(|network| network.contains(&address))
    }
}
