//! A NetworkPolicy, as a flat list of what it allows in each direction. A part that cannot be
//! understood allows nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::{
    IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

use crate::pod::{PortName, Protocol};
use crate::selector::{Namespaces, PeerSelector, Requirements};

/// The most rules and ranges that one direction of a policy may expand to. Each peer is paired with
/// each port, so a small policy could otherwise fill the memory of the hub and of every node.
pub const MAX_SIZE: usize = 20_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Egress,
    Ingress,
}

impl Direction {
    /// In the order in which a connection meets them.
    pub const ALL: [Self; 2] = [Self::Egress, Self::Ingress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ports {
    /// Of every protocol.
    Any,
    Numbers(Protocol, Vec<RangeInclusive<u16>>),
    Named(PortName),
}

/// It allows a connection that meets all of its conditions. `G` stands for a group of pods.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allow<G> {
    pub pods: Option<G>,
    /// In order, and with no overlap.
    pub addresses: Option<Vec<RangeInclusive<Ipv4Addr>>>,
    pub ports: Ports,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Isolation<G> {
    /// It has an entry for each direction in which the policy isolates its pods.
    pub allowed: BTreeMap<Direction, Vec<Allow<G>>>,
    /// It is past a limit, and so allows less than it says.
    pub is_oversized: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Policy {
    /// Among the pods of its own namespace.
    pub subjects: Requirements,
    pub isolation: Isolation<PeerSelector>,
}

/// One entry of `ingress` or `egress`.
struct Rule<'a> {
    peers: &'a [NetworkPolicyPeer],
    ports: &'a [NetworkPolicyPort],
}

impl Policy {
    pub fn of(policy: &NetworkPolicy) -> Self {
        let namespace = policy.metadata.namespace.as_deref().unwrap_or_default();
        let spec = policy.spec.clone().unwrap_or_default();
        let ingress = spec.ingress.iter().flatten().map(|rule| Rule {
            peers: rule.from.as_deref().unwrap_or_default(),
            ports: rule.ports.as_deref().unwrap_or_default(),
        });
        let egress = spec.egress.iter().flatten().map(|rule| Rule {
            peers: rule.to.as_deref().unwrap_or_default(),
            ports: rule.ports.as_deref().unwrap_or_default(),
        });
        let subjects = Requirements::of(spec.pod_selector.as_ref());

        let mut isolation = Isolation { allowed: BTreeMap::new(), is_oversized: false };
        for (direction, policy_type, rules) in [
            (Direction::Ingress, "Ingress", Vec::from_iter(ingress)),
            (Direction::Egress, "Egress", Vec::from_iter(egress)),
        ] {
            let is_isolated = match spec.policy_types.as_deref() {
                None | Some([]) => direction == Direction::Ingress || !rules.is_empty(),
                Some(types) => types.iter().any(|listed| listed == policy_type),
            };
            if is_isolated {
                let rules = if subjects.is_some() { &rules[..] } else { &[] };
                let allowed = expand(rules, direction, namespace);
                isolation.is_oversized |= allowed.is_none();
                isolation.allowed.insert(direction, allowed.unwrap_or_default());
            }
        }
        Self { subjects: subjects.unwrap_or_default(), isolation }
    }
}

impl<G> Allow<G> {
    fn size(&self) -> usize {
        let port_ranges = match &self.ports {
            Ports::Numbers(_, ranges) => ranges.len(),
            Ports::Any | Ports::Named(_) => 0,
        };
        1 + port_ranges + self.addresses.as_ref().map_or(0, Vec::len)
    }
}

impl<G> Isolation<G> {
    pub fn groups(&self) -> impl Iterator<Item = &G> {
        self.allowed.values().flatten().filter_map(|allow| allow.pods.as_ref())
    }

    /// It stops at the first group for which `convert` gives `None`.
    pub(crate) fn map_groups<H>(
        &self,
        mut convert: impl FnMut(&G) -> Option<H>,
    ) -> Option<Isolation<H>> {
        let mut allowed = BTreeMap::new();
        for (&direction, allows) in &self.allowed {
            let converted = allows.iter().map(|Allow { pods, addresses, ports }| {
                let pods = match pods {
                    Some(group) => Some(convert(group)?),
                    None => None,
                };
                Some(Allow { pods, addresses: addresses.clone(), ports: ports.clone() })
            });
            allowed.insert(direction, converted.collect::<Option<_>>()?);
        }
        Some(Isolation { allowed, is_oversized: self.is_oversized })
    }

    /// It isolates in the same directions, and allows nothing.
    pub(crate) fn oversized<H>(&self) -> Isolation<H> {
        let allowed = self.allowed.keys().map(|&direction| (direction, Vec::new())).collect();
        Isolation { allowed, is_oversized: true }
    }
}

/// `None` past [`MAX_SIZE`].
fn expand(
    rules: &[Rule],
    direction: Direction,
    namespace: &str,
) -> Option<Vec<Allow<PeerSelector>>> {
    let mut allowed = Vec::new();
    let mut size = 0;
    for rule in rules {
        let ports = ports(rule.ports);
        for peer in peers(rule.peers, namespace) {
            for ports in &ports {
                let mut allow = Allow { ports: ports.clone(), ..peer.clone() };
                // The destination resolves a name, and only the hub knows other nodes' pods.
                if let (Direction::Egress, Ports::Named(name)) = (direction, ports) {
                    let pods = allow.pods.get_or_insert_with(PeerSelector::every_pod);
                    pods.port = Some(name.clone());
                }
                size += allow.size();
                if size > MAX_SIZE {
                    return None;
                }
                allowed.push(allow);
            }
        }
    }
    Some(allowed)
}

/// Each on any port.
fn peers(peers: &[NetworkPolicyPeer], namespace: &str) -> Vec<Allow<PeerSelector>> {
    let anyone = Allow { pods: None, addresses: None, ports: Ports::Any };
    if peers.is_empty() {
        return vec![anyone];
    }
    let selectors = BTreeSet::from_iter(peers.iter().filter_map(|peer| selector(peer, namespace)));
    let mut allowed: Vec<_> =
        selectors.into_iter().map(|pods| Allow { pods: Some(pods), ..anyone.clone() }).collect();

    let blocks = peers.iter().filter_map(|peer| addresses_of(peer.ip_block.as_ref()?));
    let merged = RangeInclusiveSet::from_iter(blocks.flatten());
    if !merged.is_empty() {
        let ranges = merged.iter().map(|range| (*range.start()).into()..=(*range.end()).into());
        allowed.push(Allow { addresses: Some(ranges.collect()), ..anyone });
    }
    allowed
}

fn selector(peer: &NetworkPolicyPeer, own_namespace: &str) -> Option<PeerSelector> {
    let namespaces = match (&peer.namespace_selector, &peer.pod_selector) {
        (None, None) => return None,
        (None, Some(_)) => Namespaces::Named(own_namespace.into()),
        (Some(selector), _) => Namespaces::Matching(Requirements::of(Some(selector))?),
    };
    Some(PeerSelector {
        namespaces,
        pods: Requirements::of(peer.pod_selector.as_ref())?,
        port: None,
    })
}

/// `None` for an IPv6 block too, since pods have no such address.
fn addresses_of(block: &IPBlock) -> Option<RangeInclusiveSet<u32>> {
    let range = |cidr: &String| {
        let cidr: Ipv4Net = cidr.parse().ok()?;
        Some(cidr.network().to_bits()..=cidr.broadcast().to_bits())
    };
    let mut addresses = RangeInclusiveSet::from([range(&block.cidr)?]);
    for exception in block.except.iter().flatten() {
        addresses.remove(range(exception)?);
    }
    Some(addresses)
}

fn ports(ports: &[NetworkPolicyPort]) -> Vec<Ports> {
    if ports.is_empty() {
        return vec![Ports::Any];
    }
    let mut numbers: BTreeMap<Protocol, RangeInclusiveSet<u16>> = BTreeMap::new();
    let mut names = BTreeSet::new();
    for port in ports {
        let Some(protocol) = Protocol::parse(port.protocol.as_deref()) else { continue };
        let (first, last) = match &port.port {
            None => (0, u16::MAX.into()),
            Some(IntOrString::Int(first)) => (*first, port.end_port.unwrap_or(*first)),
            Some(IntOrString::String(name)) => {
                names.insert(PortName { protocol, name: name.clone() });
                continue;
            }
        };
        if let (Ok(first), Ok(last)) = (u16::try_from(first), u16::try_from(last))
            && first <= last
        {
            numbers.entry(protocol).or_default().insert(first..=last);
        }
    }
    let numbers = numbers
        .into_iter()
        .map(|(protocol, ranges)| Ports::Numbers(protocol, ranges.into_iter().collect()));
    numbers.chain(names.into_iter().map(Ports::Named)).collect()
}
