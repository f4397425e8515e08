//! What a node can still reach, and which endpoints are therefore the best to call.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use netpol::pod::Protocol;
use serde::{Deserialize, Serialize};

use crate::catalog::{Endpoint, Port, State};

/// A node's running pods and its own address, each with the ports that it listens on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub listeners: BTreeMap<Ipv4Addr, BTreeSet<(Protocol, u16)>>,
}

/// What is known of a node that can be reached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Contact {
    Reported(Report),
    /// It is connected to a hub, so its pods are likely to be as the cluster last had them.
    Online,
    /// Only its tunnel answers. It may have booted without its pods.
    Tunnel,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reach {
    /// This node's address and its pod CIDR.
    pub own: Vec<Ipv4Net>,
    /// By the address and the pod CIDR of each node, this one too.
    pub contacts: BTreeMap<Ipv4Net, Contact>,
    pub overlay_cidrs: Vec<Ipv4Net>,
    pub gateway_networks: Vec<Ipv4Net>,
    /// The networks that the machine is attached to.
    pub lans: Vec<Ipv4Net>,
    pub has_hub: bool,
}

/// The best comes first. Only the endpoints of the best rank that a Service has get its calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Ready,
    ReadyUnconfirmed,
    /// Readiness cannot be asked again, and may date from an earlier cut.
    Unready,
    UnreadyUnconfirmed,
    Terminating,
    /// Its pod runs and shows no such socket. It refuses a call as the Service would, unless its
    /// sockets are hidden in a VM or behind a sidecar.
    NotListening,
}

pub(crate) fn within(networks: &[Ipv4Net], address: Ipv4Addr) -> bool {
    networks.iter().any(|network| network.contains(&address))
}

impl Reach {
    pub fn is_own(&self, address: Ipv4Addr) -> bool {
        within(&self.own, address)
    }

    /// For a call to any of the `ports`, or to the address if there are none. `None` if out of reach.
    pub fn rank(&self, endpoint: &Endpoint, ports: &[Port]) -> Option<Rank> {
        let Endpoint { address, state, .. } = *endpoint;
        if !within(&self.overlay_cidrs, address) {
            let is_reached = self.reaches_outside(endpoint);
            return (is_reached && state == State::Ready).then_some(Rank::Ready);
        }
        let (block, contact) = self.contacts.range(..=Ipv4Net::from(address)).next_back()?;
        if !block.contains(&address) {
            return None;
        }
        if let Contact::Reported(report) = contact {
            let open = report.listeners.get(&address)?;
            let is_open = |port: &Port| open.contains(&(port.protocol, port.number));
            if !ports.is_empty() && !ports.iter().any(is_open) {
                return Some(Rank::NotListening);
            }
        }
        Some(match (state, contact) {
            (State::Ready, Contact::Tunnel) => Rank::ReadyUnconfirmed,
            (State::Ready, _) => Rank::Ready,
            (State::Unready, Contact::Reported(_)) => Rank::Unready,
            (State::Unready, _) => Rank::UnreadyUnconfirmed,
            (State::Terminating, _) => Rank::Terminating,
        })
    }

    /// An endpoint with no node was written by hand, and may well be a machine of the site.
    fn reaches_outside(&self, endpoint: &Endpoint) -> bool {
        let is_nearby = endpoint.node.is_none() || within(&self.lans, endpoint.address);
        self.has_hub || (is_nearby && !within(&self.gateway_networks, endpoint.address))
    }
}

/// Those of the best rank, and that rank.
pub(crate) fn best<T: Ord>(
    ranked: impl IntoIterator<Item = (Rank, T)>,
) -> Option<(Rank, BTreeSet<T>)> {
    let mut by_rank: BTreeMap<Rank, BTreeSet<T>> = BTreeMap::new();
    for (rank, candidate) in ranked {
        by_rank.entry(rank).or_default().insert(candidate);
    }
    by_rank.pop_first()
}
