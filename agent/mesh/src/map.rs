//! Who is in the overlay, and which addresses each may use.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::features::Features;
use crate::nat::Nat;

pub const MAX_ENDPOINTS: usize = 16;
pub const MAX_HOSTNAME: usize = 255;
/// As many as a list may have. It must fit in one frame.
pub const MAX_HUBS: usize = 16;

/// A WireGuard public key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key(pub [u8; 32]);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for Key {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Node,
    Hub,
}

/// What the hub has assigned to a peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub role: Role,
    pub key: Key,
    pub address: Ipv4Addr,
    #[serde(rename = "pod_range")]
    pub pod_cidr: Option<Ipv4Net>,
}

/// One of the cluster's hubs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListedHub {
    pub name: String,
    /// The `host:port` that it advertises.
    pub address: Option<String>,
}

/// Where a peer says that it can be reached.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidates {
    pub endpoints: Vec<SocketAddr>,
    #[serde(default)]
    pub nat: Nat,
    /// For people only. Any node can claim any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(default, skip_serializing_if = "Features::is_empty")]
    pub features: Features,
}

/// One peer in the map that a hub sends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapEntry {
    #[serde(flatten)]
    pub member: Member,
    #[serde(flatten)]
    pub candidates: Candidates,
    /// It is connected to the hub that sent this, which can therefore relay to it.
    pub online: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// The subnets that node addresses and pod CIDRs come from.
    #[serde(rename = "ranges")]
    pub cidrs: Vec<Ipv4Net>,
    /// What the hubs forward to.
    pub gateway_networks: Vec<Ipv4Net>,
}

fn within(networks: &[Ipv4Net], address: Ipv4Addr) -> bool {
    networks.iter().any(|network| network.contains(&address))
}

impl Network {
    pub fn is_behind_gateway(&self, address: Ipv4Addr) -> bool {
        let special = address.is_link_local()
            || address.is_loopback()
            || address.is_multicast()
            || address.is_broadcast();
        !special && within(&self.gateway_networks, address) && !within(&self.cidrs, address)
    }

    /// Whether `member` may send from, and receive for, this address.
    pub fn belongs_to(&self, member: &Member, address: Ipv4Addr) -> bool {
        match member.role {
            Role::Node => address == member.address || within(member.pod_cidr.as_slice(), address),
            Role::Hub => address == member.address || self.is_behind_gateway(address),
        }
    }

    /// An endpoint inside the overlay would lead the tunnel through itself.
    pub fn allows_endpoint(&self, endpoint: SocketAddr) -> bool {
        let ip = endpoint.ip();
        let local = match ip {
            IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || within(&self.cidrs, v4),
            IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
        };
        !(local
            || ip.is_loopback()
            || ip.is_unspecified()
            || ip.is_multicast()
            || endpoint.port() == 0)
    }

    /// The first of our CIDRs that would hide, or be hidden by, a local network. A wider route
    /// through a router is no overlap, since ours is the more exact.
    pub fn overlap(&self, local: Ipv4Net, on_link: bool) -> Option<Ipv4Net> {
        self.cidrs
            .iter()
            .copied()
            .find(|cidr| cidr.contains(&local) || (on_link && local.contains(cidr)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network() -> Network {
        let list = |text: &str| text.split(' ').map(|net| net.parse().unwrap()).collect();
        Network { cidrs: list("10.1.0.0/16 10.2.0.0/16"), gateway_networks: list("0.0.0.0/0") }
    }

    #[test]
    fn each_address_has_one_owner() {
        let node = Member {
            name: "a".into(),
            role: Role::Node,
            key: Key([1; 32]),
            address: Ipv4Addr::new(10, 1, 0, 5),
            pod_cidr: "10.2.7.0/24".parse().ok(),
        };
        let hub = Member { role: Role::Hub, address: Ipv4Addr::new(10, 1, 0, 1), ..node.clone() };
        for (address, owners) in [
            ("10.1.0.5", (true, false)),
            ("10.2.7.9", (true, false)),
            ("10.2.8.9", (false, false)),
            ("172.31.0.1", (false, true)),
            ("169.254.1.1", (false, false)),
        ] {
            let owns = |member| network().belongs_to(member, address.parse().unwrap());
            assert_eq!((owns(&node), owns(&hub)), owners, "{address}");
        }
    }

    #[test]
    fn a_wide_route_overlaps_only_when_it_is_on_the_link() {
        let overlaps =
            |local: &str, on_link| network().overlap(local.parse().unwrap(), on_link).is_some();
        assert!(overlaps("10.0.0.0/8", true) && !overlaps("10.0.0.0/8", false));
        assert!(overlaps("10.2.3.0/24", false) && !overlaps("10.3.0.0/24", true));
    }
}
