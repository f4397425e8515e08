//! The peers, by each name that a packet may have for one. A table never changes; it is replaced.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use mesh::features::Features;
use mesh::map::{Member, Network, Role};
use mesh::path::Endpoint;
use mesh::probe::{KeyPrefix, key_prefix};

use super::context::Context;
use super::egress::Relay;
use super::peer::TunnelPeer;

/// A peer, and how it may be reached.
pub struct PeerConfig {
    pub member: Member,
    pub endpoints: Vec<SocketAddr>,
    pub features: Features,
    pub relay: Option<Relay>,
}

/// What a table is built from.
#[derive(Default)]
pub struct TableConfig {
    pub network: Network,
    pub peers: BTreeMap<Ipv4Addr, PeerConfig>,
    /// This machine's addresses, with their prefix lengths.
    pub local_networks: Vec<IpNet>,
}

#[derive(Default)]
pub struct Table {
    pub network: Network,
    /// By overlay address, and by the first address of each pod CIDR.
    routes: BTreeMap<Ipv4Addr, Arc<TunnelPeer>>,
    by_index: BTreeMap<u32, Arc<TunnelPeer>>,
    by_key: BTreeMap<KeyPrefix, Arc<TunnelPeer>>,
    /// Those that are connected come first.
    hubs: Vec<Arc<TunnelPeer>>,
    local_networks: Vec<IpNet>,
    closed: Vec<Ipv4Addr>,
}

/// A hub does not open its own addresses to the overlay, unless they are listed singly.
fn closed_addresses(context: &Context, config: &TableConfig) -> Vec<Ipv4Addr> {
    if context.own.role != Role::Hub {
        return Vec::new();
    }
    let own =
        config.local_networks.iter().flat_map(|network| [network.addr(), network.broadcast()]);
    let unlisted = own.filter_map(|address| match address {
        IpAddr::V4(v4) if !config.network.gateway_networks.contains(&v4.into()) => Some(v4),
        _ => None,
    });
    unlisted.collect()
}

impl Table {
    /// A peer whose assignment is unchanged keeps its tunnel.
    pub fn rebuilt(&self, context: &Context, config: &TableConfig) -> Self {
        let mut table = Self {
            network: config.network.clone(),
            closed: closed_addresses(context, config),
            local_networks: config.local_networks.clone(),
            ..Self::default()
        };
        for wanted in config.peers.values() {
            let member = &wanted.member;
            if member.key == context.own.key {
                continue;
            }
            let peer = match self.by_address(member.address) {
                Some(kept) if kept.member == *member => kept.clone(),
                _ => {
                    Arc::new(TunnelPeer::new(context, member.clone(), unused_index([self, &table])))
                }
            };
            table.update(context, &peer, wanted);
            table.insert(peer);
        }
        table
    }

    /// Says whether that has worked. It does for a node that the table has with this assignment.
    pub fn update_in_place(&self, context: &Context, wanted: &PeerConfig) -> bool {
        let is_same = |peer: &&Arc<TunnelPeer>| peer.member == wanted.member;
        let kept = self.by_address(wanted.member.address).filter(is_same);
        // The order of the hubs depends on their relays.
        let node = kept.filter(|peer| peer.member.role == Role::Node);
        node.inspect(|peer| self.update(context, peer, wanted)).is_some()
    }

    fn update(
        &self,
        context: &Context,
        peer: &TunnelPeer,
        PeerConfig { endpoints, features, relay, .. }: &PeerConfig,
    ) {
        let allowed = endpoints.iter().filter(|&&to| self.network.allows_endpoint(to));
        let endpoints = allowed.map(|&address| self.endpoint(address)).collect();
        peer.update(context.now(), endpoints, *features, relay.clone());
    }

    fn insert(&mut self, peer: Arc<TunnelPeer>) {
        if let Some(pods) = peer.member.pod_cidr {
            self.routes.insert(pods.network(), peer.clone());
        }
        self.routes.insert(peer.member.address, peer.clone());
        if peer.member.role == Role::Hub {
            let position = if peer.has_relay() { 0 } else { self.hubs.len() };
            self.hubs.insert(position, peer.clone());
        }
        self.by_key.insert(key_prefix(&peer.member.key), peer.clone());
        self.by_index.insert(peer.index, peer);
    }

    pub fn endpoint(&self, address: SocketAddr) -> Endpoint {
        let lan = self.local_networks.iter().any(|network| network.contains(&address.ip()));
        Endpoint { address, lan }
    }

    pub fn peers(&self) -> impl Iterator<Item = &Arc<TunnelPeer>> {
        self.by_index.values()
    }

    pub fn by_address(&self, address: Ipv4Addr) -> Option<&Arc<TunnelPeer>> {
        self.routes.get(&address).filter(|peer| peer.member.address == address)
    }

    pub fn by_index(&self, index: u32) -> Option<&Arc<TunnelPeer>> {
        self.by_index.get(&index)
    }

    pub fn by_key(&self, prefix: KeyPrefix) -> Option<&Arc<TunnelPeer>> {
        self.by_key.get(&prefix)
    }

    pub fn is_closed(&self, address: Ipv4Addr) -> bool {
        self.closed.contains(&address)
    }

    pub fn route(&self, context: &Context, destination: Ipv4Addr) -> Option<&Arc<TunnelPeer>> {
        if self.network.is_behind_gateway(destination) {
            let gateway = self.by_address(context.gateway()).filter(|hub| hub.has_relay());
            return gateway.or(self.hubs.first());
        }
        let nearest = self.routes.range(..=destination).next_back().map(|(_, peer)| peer);
        nearest.filter(|peer| self.network.belongs_to(&peer.member, destination))
    }
}

fn unused_index(tables: [&Table; 2]) -> u32 {
    loop {
        let index = fastrand::u32(..1 << 24);
        if tables.iter().all(|table| !table.by_index.contains_key(&index)) {
            return index;
        }
    }
}
