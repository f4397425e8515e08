//! Whether the policies allow one connection, and which of them decide that.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::Serialize;

use crate::name::{Name, in_namespace};
use crate::pod::{Labels, Pod, Protocol};
use crate::policy::{Allow, Direction, Policy, Ports};
use crate::selector::PeerSelector;

/// One end of a connection.
#[derive(Debug, Clone, Copy)]
pub struct Party<'a> {
    pub address: Ipv4Addr,
    /// `None` for anything but a pod that policies can select.
    pub pod: Option<(&'a Name, &'a Pod)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Flow<'a> {
    pub source: Party<'a>,
    pub destination: Party<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

/// For one direction.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Decision {
    /// The policies that select the pod at that end.
    pub isolated_by: Vec<Name>,
    /// Those among them that allow the connection.
    pub allowed_by: Vec<Name>,
    /// No policy selects the pod in either direction, and its node's class closes such pods.
    pub is_closed_by_default: bool,
}

impl Decision {
    pub fn is_allowed(&self) -> bool {
        !self.is_closed_by_default && (self.isolated_by.is_empty() || !self.allowed_by.is_empty())
    }
}

#[derive(Default)]
pub struct PolicySet {
    pub namespaces: BTreeMap<String, Labels>,
    pub policies: BTreeMap<Name, Policy>,
    pub default_deny_nodes: BTreeSet<String>,
}

impl PolicySet {
    pub fn decide(&self, flow: &Flow, direction: Direction) -> Decision {
        let (subject, peer) = match direction {
            Direction::Ingress => (flow.destination, flow.source),
            Direction::Egress => (flow.source, flow.destination),
        };
        let mut decision = Decision::default();
        let Some((name, pod)) = subject.pod else { return decision };
        decision.is_closed_by_default = self.default_deny_nodes.contains(&pod.node);
        let policies = in_namespace(&self.policies, name.namespace());
        for (name, policy) in policies.filter(|(_, policy)| policy.subjects.matches(&pod.labels)) {
            decision.is_closed_by_default = false;
            if let Some(allowed) = policy.isolation.allowed.get(&direction) {
                decision.isolated_by.push(name.clone());
                if allowed.iter().any(|allow| self.admits(allow, peer) && has_port(allow, flow)) {
                    decision.allowed_by.push(name.clone());
                }
            }
        }
        decision
    }

    fn admits(&self, allow: &Allow<PeerSelector>, peer: Party) -> bool {
        let is_selected = |selector: &PeerSelector| {
            peer.pod.is_some_and(|(name, pod)| {
                let namespace = name.namespace();
                selector.matches(namespace, self.namespaces.get(namespace), &pod.labels)
            })
        };
        let addresses = allow.addresses.as_ref();
        allow.pods.as_ref().is_none_or(is_selected)
            && addresses.is_none_or(|all| all.iter().any(|range| range.contains(&peer.address)))
    }
}

fn has_port(allow: &Allow<PeerSelector>, flow: &Flow) -> bool {
    match &allow.ports {
        Ports::Any => true,
        Ports::Numbers(protocol, ranges) => {
            *protocol == flow.protocol && ranges.iter().any(|range| range.contains(&flow.port))
        }
        Ports::Named(name) => {
            let mut numbers =
                flow.destination.pod.iter().flat_map(|(_, pod)| pod.ports.numbers(name));
            name.protocol == flow.protocol && numbers.any(|number| number == flow.port)
        }
    }
}
