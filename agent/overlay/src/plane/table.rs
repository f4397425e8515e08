//! The peers, by each of the ways in which a packet names one. A table never changes; it is replaced.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use mesh::map::{Member, Network, Role};
use mesh::path::Endpoint;
use mesh::probe::{Sender, sender_of};

use super::peer::Peer;
use crate::wire::Outbox;

pub struct Entry {
    pub member: Member,
    pub endpoints: Vec<SocketAddr>,
    pub relay: Option<Relay>,
}

#[derive(Clone)]
pub struct Relay {
    pub outbox: Arc<Outbox>,
    /// The address that goes in each frame.
    pub label: Ipv4Addr,
}

#[derive(Default)]
pub struct Table {
    /// By overlay address, and by the first address of each pod range.
    routes: BTreeMap<Ipv4Addr, Arc<Peer>>,
    by_index: BTreeMap<u32, Arc<Peer>>,
    by_sender: BTreeMap<Sender, Arc<Peer>>,
    /// Those that are connected come first.
    hubs: Vec<Arc<Peer>>,
    local: Vec<IpNet>,
    /// A hub's own addresses, which it does not open to the overlay unless they are listed singly.
    closed: Vec<Ipv4Addr>,
}

impl Table {
    pub fn rebuilt(&self, entries: Vec<Entry>, own: &Member, network: &Network) -> Self {
        let local: Vec<IpNet> =
            host::interfaces::networks().into_iter().map(|(_, net)| net).collect();
        let hosts = local.iter().flat_map(|net| [net.addr(), net.broadcast()]);
        let closed = hosts.filter_map(|host| match host {
            IpAddr::V4(host)
                if own.role == Role::Hub && !network.gateway_networks.contains(&host.into()) =>
            {
                Some(host)
            }
            _ => None,
        });
        let mut table = Self { closed: closed.collect(), local, ..Self::default() };
        for Entry { member, endpoints, relay } in
            entries.into_iter().filter(|entry| entry.member.key != own.key)
        {
            let kept =
                self.by_address(member.address).filter(|peer| peer.member == member).cloned();
            let peer = kept.unwrap_or_else(|| {
                let indices = std::iter::repeat_with(|| fastrand::u32(..1 << 24));
                let mut free = indices.filter(|index| {
                    !self.by_index.contains_key(index) && !table.by_index.contains_key(index)
                });
                Arc::new(Peer::new(member, free.next().unwrap_or_default()))
            });
            let allowed =
                endpoints.into_iter().filter(|&endpoint| network.allows_endpoint(endpoint));
            let online = relay.is_some();
            peer.update(allowed.map(|address| table.endpoint(address)).collect(), relay);
            for first in peer
                .member
                .pod_range
                .map(|range| range.network())
                .into_iter()
                .chain([peer.member.address])
            {
                table.routes.insert(first, peer.clone());
            }
            if peer.member.role == Role::Hub {
                table.hubs.insert(if online { 0 } else { table.hubs.len() }, peer.clone());
            }
            table.by_sender.insert(sender_of(&peer.member.key), peer.clone());
            table.by_index.insert(peer.index, peer);
        }
        table
    }

    pub fn endpoint(&self, address: SocketAddr) -> Endpoint {
        Endpoint { address, lan: self.local.iter().any(|net| net.contains(&address.ip())) }
    }

    pub fn peers(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.by_index.values()
    }

    pub fn by_address(&self, address: Ipv4Addr) -> Option<&Arc<Peer>> {
        self.routes.get(&address).filter(|peer| peer.member.address == address)
    }

    pub fn by_index(&self, index: u32) -> Option<&Arc<Peer>> {
        self.by_index.get(&index)
    }

    pub fn by_sender(&self, sender: Sender) -> Option<&Arc<Peer>> {
        self.by_sender.get(&sender)
    }

    pub fn is_closed(&self, address: Ipv4Addr) -> bool {
        self.closed.contains(&address)
    }

    pub fn route(
        &self,
        network: &Network,
        destination: Ipv4Addr,
        gateway: Ipv4Addr,
    ) -> Option<&Arc<Peer>> {
        if network.is_behind_gateway(destination) {
            return self.by_address(gateway).filter(|hub| hub.is_online()).or(self.hubs.first());
        }
        let (_, nearest) = self.routes.range(..=destination).next_back()?;
        network.belongs_to(&nearest.member, destination).then_some(nearest)
    }
}
