//! Which of the nodes that have endpoints are likely to stay in reach when the WAN is cut.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::catalog::Catalog;

/// As many as a node asks for their reports.
pub const MAX_NEAREST: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    pub pod_cidr: Option<Ipv4Net>,
    /// One of its addresses lies in a network of this machine's. Many sites use the same ones.
    pub shares_lan: bool,
}

impl Node {
    pub fn blocks(&self) -> impl Iterator<Item = Ipv4Net> + use<> {
        self.pod_cidr.into_iter().chain([self.address.into()])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameLanAndZone,
    SameLanOrZone,
    Elsewhere,
}

/// The nearest comes first.
pub fn nearest<'a>(catalog: &Catalog, own: &str, peers: &'a [Node]) -> Vec<(Distance, &'a Node)> {
    let zone_of_node = catalog.endpoints().filter_map(|it| Some((it.node.as_deref()?, &it.zone)));
    let zones = BTreeMap::from_iter(zone_of_node);
    let own_zone = zones.get(own).and_then(|zone| zone.as_ref());
    let placed = |peer: &'a Node| {
        let zone = zones.get(peer.name.as_str())?.as_ref();
        let shares_zone = zone.zip(own_zone).map(|(zone, own)| zone == own);
        let distance = match (peer.shares_lan, shares_zone) {
            (true, Some(true)) => Distance::SameLanAndZone,
            (true, None) | (false, Some(true)) => Distance::SameLanOrZone,
            _ => Distance::Elsewhere,
        };
        Some((distance, peer))
    };
    let mut nearest = Vec::from_iter(peers.iter().filter_map(placed));
    nearest.sort_by_key(|(distance, peer)| (*distance, !peer.shares_lan));
    nearest.truncate(MAX_NEAREST);
    nearest
}
