//! The table that judges each new connection.
//!
//! It does so at postrouting, after a Service's DNAT and before any masquerade. Packets pass that hook
//! whether they are routed, bridged or forwarded by IPVS. A connection needs both its source's egress
//! and its destination's ingress, so each has a base chain of its own.

use std::collections::{BTreeMap, BTreeSet};

use model::paths::POD_BRIDGE;

use super::endpoint::Endpoint;
use super::syntax::{self, base_chain, braced, chain};
use crate::Name;
use crate::policy::{Allow, Direction, Ports};
use crate::rules::{Access, GroupId, GroupMember, Rules};

const BEFORE_CONNTRACK: i32 = -300;
const BEFORE_SNAT: i32 = 90;
/// IPVS takes what is for a ClusterIP out of the input hook at 98.
const AFTER_IPVS: i32 = 110;
const KNOWN_CONNECTIONS: &str = "ct state established,related accept";

/// The NFLOG group that gets each packet which is denied in that direction.
pub fn log_group(direction: Direction) -> u16 {
    match direction {
        Direction::Ingress => 41641,
        Direction::Egress => 41642,
    }
}

#[derive(Default)]
pub struct Table {
    pub body: String,
    pub sets: BTreeMap<String, BTreeSet<GroupMember>>,
}

pub fn table(rules: &Rules, endpoints: &[Endpoint]) -> Table {
    if !rules.restrict_anything() {
        return Table::default();
    }
    let mut builder = Builder { rules, endpoints, table: Table::default(), sets: BTreeMap::new() };
    let egress = builder.chains_of(Direction::Egress);
    let ingress = builder.chains_of(Direction::Ingress);
    let mut table = builder.table;

    let known = braced(endpoints.iter().map(|endpoint| endpoint.address.to_string()));
    let unless_known = known.map_or_else(String::new, |known| format!(" ip saddr != {known}"));
    let unknown_source = format!("iifname \"{POD_BRIDGE}\"{unless_known} drop");
    table.body += &base_chain("unknown-pods", "prerouting", BEFORE_CONNTRACK, [unknown_source]);

    let from_pods = || [KNOWN_CONNECTIONS.to_owned()].into_iter().chain(egress.clone());
    table.body += &base_chain("from-pods", "postrouting", BEFORE_SNAT, from_pods());
    table.body += &base_chain("from-pods-to-host", "input", AFTER_IPVS, from_pods());

    // A node always reaches its own pods, as kubelet's probes must.
    let mut to_pods = vec![KNOWN_CONNECTIONS.to_owned(), "fib saddr type local accept".to_owned()];
    to_pods.extend(ingress);
    to_pods.push(format!("oifname \"{POD_BRIDGE}\" fib daddr type unicast goto deny-ingress"));
    table.body += &base_chain("to-pods", "postrouting", BEFORE_SNAT + 1, to_pods);
    table
}

struct Builder<'a> {
    rules: &'a Rules,
    endpoints: &'a [Endpoint<'a>],
    table: Table,
    /// The name of each group's set, once it is declared.
    sets: BTreeMap<&'a GroupId, String>,
}

/// The fields of a packet that hold the local pod's address and its peer's.
fn own_and_peer(direction: Direction) -> (&'static str, &'static str) {
    match direction {
        Direction::Ingress => ("ip daddr", "ip saddr"),
        Direction::Egress => ("ip saddr", "ip daddr"),
    }
}

impl<'a> Builder<'a> {
    /// Gives the rule that leads each pod's packets to its chain.
    fn chains_of(&mut self, direction: Direction) -> Option<String> {
        let (own, peer) = own_and_peer(direction);
        let deny = format!("deny-{direction}");
        let log = format!("log group {} drop", log_group(direction));
        self.table.body += &chain(&deny, ["ct state invalid drop", &log]);

        let mut policy_chains = BTreeMap::new();
        let mut verdicts = Vec::new();
        for &Endpoint { pod, address, .. } in self.endpoints {
            let Access::Isolated(policies) = self.rules.access(pod, address, direction) else {
                verdicts.push(format!("{address} : accept"));
                continue;
            };
            // A pod reaches itself, also through a Service.
            let mut lines = vec![format!("{peer} {address} accept")];
            for policy in policies {
                let number = policy_chains.len();
                let name = policy_chains
                    .entry(policy)
                    .or_insert_with(|| self.policy_chain(policy, direction, number));
                lines.push(format!("jump {name}"));
            }
            lines.push(format!("goto {deny}"));
            let name = format!("pod-{direction}-{address}");
            self.table.body += &chain(&name, lines);
            verdicts.push(format!("{address} : goto {name}"));
        }
        braced(verdicts).map(|verdicts| format!("{own} vmap {verdicts}"))
    }

    /// Gives its name.
    fn policy_chain(&mut self, policy: &Name, direction: Direction, number: usize) -> String {
        let isolation = self.rules.policies.get(policy);
        let allowed = isolation.and_then(|isolation| isolation.allowed.get(&direction));
        let allowed = allowed.into_iter().flatten();
        let lines = Vec::from_iter(allowed.filter_map(|allow| self.rule(allow, direction)));
        let name = format!("allow-{direction}-{number}");
        self.table.body += &chain(&name, lines);
        name
    }

    /// `None` if no packet can match.
    fn rule(&mut self, allow: &'a Allow<GroupId>, direction: Direction) -> Option<String> {
        let (_, peer) = own_and_peer(direction);
        let mut words = Vec::new();
        let mut group_key = peer.to_owned();
        let mut group_type = "ipv4_addr";
        match (&allow.ports, direction) {
            (Ports::Any, _) => {}
            (Ports::Numbers(protocol, ranges), _) => {
                words.push(format!("{protocol} dport {}", syntax::ranges(ranges)?));
            }
            (Ports::Named(name), Direction::Ingress) => {
                let mut members = BTreeSet::new();
                for endpoint in self.endpoints {
                    let pod = self.rules.pod(endpoint.pod).into_iter();
                    let numbers = pod.flat_map(|pod| pod.ports.numbers(name));
                    members.extend(numbers.map(|port| GroupMember(endpoint.address, Some(port))));
                }
                let members = braced(members.iter().map(syntax::member))?;
                words.push(format!("ip daddr . {} dport {members}", name.protocol));
            }
            (Ports::Named(name), Direction::Egress) => {
                allow.pods.as_ref()?;
                group_key += &format!(" . {} dport", name.protocol);
                group_type = "ipv4_addr . inet_service";
            }
        }
        if let Some(addresses) = &allow.addresses {
            words.push(format!("{peer} {}", syntax::ranges(addresses)?));
        }
        if let Some(group) = &allow.pods {
            words.push(format!("{group_key} @{}", self.set(group, group_type)));
        }
        words.push("accept".into());
        Some(words.join(" "))
    }

    /// Declares the group's set unless that is done, and gives its name.
    fn set(&mut self, group: &'a GroupId, key_type: &str) -> &str {
        let name = format!("peers-{}", self.sets.len());
        self.sets.entry(group).or_insert_with(|| {
            self.table.body += &format!("  set {name} {{ type {key_type}; }}\n");
            let members = self.rules.groups.get(group).cloned().unwrap_or_default();
            self.table.sets.insert(name.clone(), members);
            name
        })
    }
}
