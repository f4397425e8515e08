//! The table that judges the pods' connections.
//!
//! It does so at postrouting, after a Service's DNAT and before any masquerade. Packets pass that hook
//! whether they are routed, bridged or forwarded by IPVS. A connection needs both its source's egress
//! and its destination's ingress, so each has a base chain of its own.

use std::collections::BTreeSet;

use model::Digest;
use model::paths::POD_BRIDGE;

use super::endpoint::Endpoint;
use super::known;
use super::port_index::PortIndex;
use super::syntax::{self, braced, twice};
use super::table::Table;
use crate::Name;
use crate::policy::{Allow, Direction, Ports};
use crate::rules::{Access, GroupId, GroupMember, Rules};

const BEFORE_CONNTRACK: (&str, i32) = ("prerouting", -300);
const EGRESS: (&str, i32) = ("postrouting", 90);
const INGRESS: (&str, i32) = ("postrouting", 91);
/// IPVS takes what is for a ClusterIP out of this hook at 98.
const TO_HOST: (&str, i32) = ("input", 110);

/// The NFLOG group that gets each packet which is denied in that direction.
pub fn log_group(direction: Direction) -> u16 {
    match direction {
        Direction::Ingress => 41641,
        Direction::Egress => 41642,
    }
}

/// Other protocols' requests are judged each time. They have no sequence numbers, so a pod that has
/// got another's address could otherwise go on with that one's flows.
fn after_known_connections(rules: impl IntoIterator<Item = String>) -> Vec<String> {
    known::accepting("tcp flags & syn == 0 ").into_iter().chain(rules).collect()
}

fn addresses<'a>(pods: impl IntoIterator<Item = &'a Endpoint<'a>>) -> Option<String> {
    braced(pods.into_iter().map(|pod| pod.address.to_string()))
}

/// The condition that one of the `pods` is not at that address.
fn none_of<'a>(field: &str, pods: impl IntoIterator<Item = &'a Endpoint<'a>>) -> String {
    addresses(pods).map_or_else(String::new, |addresses| format!(" {field} != {addresses}"))
}

pub fn table(rules: &Rules, pods: &[Endpoint]) -> Table {
    if !rules.restrict_anything() {
        return Table::default();
    }
    let mut builder = Builder { rules, pods, table: known::empty_table() };
    let egress = builder.chains_of(Direction::Egress);
    let ingress = builder.chains_of(Direction::Ingress);
    let mut table = builder.table;
    // The far end of such a connection may be one that the pod's rules for the other direction forbid.
    let no_pickup = |field, other_direction| {
        let is_isolated =
            |pod: &&Endpoint| rules.access(pod.pod, pod.address, other_direction) != Access::Open;
        let isolated = addresses(pods.iter().filter(is_isolated));
        isolated
            .map(|isolated| known::refusing_servers_pickup(&format!("{field} {isolated}")))
            .into_iter()
            .flatten()
    };

    let unknown_source = format!("iifname \"{POD_BRIDGE}\"{} drop", none_of("ip saddr", pods));
    table.add_base_chain("unknown-pods", BEFORE_CONNTRACK, [unknown_source]);

    // A map that is being replaced may match nothing.
    let unmapped = addresses(pods).map(|pods| format!("ip saddr {pods} drop"));
    let from_pods = after_known_connections(
        no_pickup("ip saddr", Direction::Ingress).chain(egress).chain(unmapped),
    );
    table.add_base_chain("from-pods", EGRESS, from_pods.clone());
    table.add_base_chain("from-pods-to-host", TO_HOST, from_pods);

    let mut to_pods = after_known_connections(no_pickup("ip daddr", Direction::Egress));
    // A node always reaches its own pods, as kubelet's probes must, and so does its self-test.
    to_pods.push("fib saddr type local accept".into());
    let self_test = addresses(pods.iter().filter(|endpoint| endpoint.pod.is_self_test()));
    to_pods.extend(self_test.map(|address| format!("ip saddr {address} accept")));
    to_pods.extend(ingress);
    to_pods.push(format!("oifname \"{POD_BRIDGE}\" fib daddr type unicast goto deny-ingress"));
    table.add_base_chain("to-pods", INGRESS, to_pods);
    table
}

/// It asks little of the kernel. The node's own packets do not pass the hook `forward`.
pub fn closed_table(rules: &Rules, pods: &[Endpoint]) -> Table {
    if !rules.restrict_anything() {
        return Table::default();
    }
    let mut table = known::empty_table();
    let open = |direction| {
        pods.iter().filter(move |pod| rules.access(pod.pod, pod.address, direction) == Access::Open)
    };
    let egress =
        format!("iifname \"{POD_BRIDGE}\"{} drop", none_of("ip saddr", open(Direction::Egress)));
    let ingress =
        format!("oifname \"{POD_BRIDGE}\"{} drop", none_of("ip daddr", open(Direction::Ingress)));
    table.add_base_chain(
        "closed",
        ("forward", 0),
        after_known_connections([egress.clone(), ingress]),
    );
    table.add_base_chain("closed-to-host", ("input", 0), after_known_connections([egress]));
    table
}

struct Builder<'a> {
    rules: &'a Rules,
    pods: &'a [Endpoint<'a>],
    table: Table,
}

/// The fields of a packet that hold the local pod's address and its peer's.
pub fn own_and_peer(direction: Direction) -> (&'static str, &'static str) {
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
        self.table.add_chain(&deny, ["ct state invalid drop".into(), log]);

        let mut verdicts = Vec::new();
        for &Endpoint { pod, address, .. } in self.pods {
            let Access::Isolated(policies) = self.rules.access(pod, address, direction) else {
                verdicts.push(format!("{} : accept", twice(address)));
                continue;
            };
            // A pod reaches itself, also through a Service.
            let mut lines = vec![format!("{peer} {address} accept")];
            lines.extend(self.jumps_to(policies, direction));
            lines.push(format!("goto {deny}"));
            let name = format!("pod-{direction}-{address}");
            self.table.add_chain(&name, lines);
            verdicts.push(format!("{} : goto {name}", twice(address)));
        }
        braced(verdicts).map(|verdicts| format!("{} vmap {verdicts}", twice(own)))
    }

    fn jumps_to(&mut self, policies: Vec<&'a Name>, direction: Direction) -> Vec<String> {
        let rules = self.rules;
        let index = PortIndex::new(policies, |policy| rules.allowed_by(policy, direction));
        let mut lines = Vec::new();
        for (protocol, ports) in &index.by_port {
            let jump = |(port, policies): (_, &Vec<_>)| {
                format!("{} : jump {}", twice(port), self.chain_for_all(policies, direction))
            };
            let key = twice(format!("{protocol} dport"));
            lines.extend(braced(ports.iter().map(jump)).map(|map| format!("{key} vmap {map}")));
        }
        for policy in index.others {
            lines.push(format!("jump {}", self.policy_chain(policy, direction)));
        }
        lines
    }

    /// Gives the name of a chain that goes through each of the policies.
    fn chain_for_all(&mut self, policies: &[&Name], direction: Direction) -> String {
        let chains =
            Vec::from_iter(policies.iter().map(|policy| self.policy_chain(policy, direction)));
        if let [only] = &chains[..] {
            return only.clone();
        }
        let name = format!("any-of-{}", &Digest::of(chains.concat()).as_str()[..32]);
        self.table.add_chain(&name, chains.iter().map(|chain| format!("jump {chain}")));
        name
    }

    /// Gives its name, which stays the same while other policies come and go.
    fn policy_chain(&mut self, policy: &Name, direction: Direction) -> String {
        let name = format!("allow-{direction}-{}", &Digest::of(policy.to_string()).as_str()[..32]);
        if !self.table.has_chain(&name) {
            let allowed = self.rules.allowed_by(policy, direction).iter();
            let lines = Vec::from_iter(allowed.filter_map(|allow| self.rule(allow, direction)));
            self.table.add_chain(&name, lines);
        }
        name
    }

    /// `None` if no packet can match.
    fn rule(&mut self, allow: &Allow<GroupId>, direction: Direction) -> Option<String> {
        let (_, peer) = own_and_peer(direction);
        let mut words = Vec::new();
        let mut group = allow.pods;
        match (&allow.ports, direction) {
            (Ports::Any, _) => {}
            (Ports::Numbers(protocol, ranges), _) => {
                words.push(format!("{protocol} dport {}", syntax::ranges(ranges)?));
            }
            (Ports::Named(name), Direction::Ingress) => {
                let mut members = BTreeSet::new();
                for endpoint in self.pods {
                    let pod = self.rules.pod(endpoint.pod).into_iter();
                    let numbers = pod.flat_map(|pod| pod.ports.numbers(name));
                    members.extend(numbers.map(|port| GroupMember(endpoint.address, Some(port))));
                }
                let members = braced(members.iter().map(syntax::member))?;
                words.push(format!("ip daddr . {} dport {members}", name.protocol));
            }
            (Ports::Named(name), Direction::Egress) => {
                let set = self.set("ports", "ipv4_addr . inet_service", group.take()?);
                words.push(format!("ip daddr . {} dport @{set}", name.protocol));
            }
        }
        if let Some(addresses) = &allow.addresses {
            words.push(format!("{peer} {}", syntax::ranges(addresses)?));
        }
        if let Some(group) = group {
            let set = self.set("peers", "ipv4_addr . ipv4_addr", group);
            words.push(format!("{} @{set}", twice(peer)));
        }
        words.push("accept".into());
        Some(words.join(" "))
    }

    /// Gives its name.
    fn set(&mut self, prefix: &str, key_type: &'static str, group: GroupId) -> String {
        let name = format!("{prefix}-{group}");
        if !self.table.has_set(&name) {
            let members = self.rules.groups.get(&group).cloned().unwrap_or_default();
            self.table.add_set(&name, key_type, members);
        }
        name
    }
}
