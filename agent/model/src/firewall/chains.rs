//! Our chains in iptables' table `filter`. They come after the owner's rules and before the owner's
//! default, so they lift that default for the node's traffic and override no explicit rule.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::allow::PortRange;
use super::filter::{Condition, Direction, Packet, Rule, Table};
use super::lan::{self, LanInterface};
use crate::Digest;
use crate::paths::{INTERFACE, POD_BRIDGE};

const INPUT: &str = "NODEGRAFT-INPUT";
const FORWARD: &str = "NODEGRAFT-FORWARD";
const FROM_LAN: &str = "NODEGRAFT-FROM-LAN";
pub const NAMES: [&str; 3] = [INPUT, FORWARD, FROM_LAN];
const JUMPS: [(&str, &str); 2] = [("INPUT", INPUT), ("FORWARD", FORWARD)];

/// Those of Calico, Cilium, Flannel, kube-router, Antrea and the reference bridge.
pub(super) const CNI_INTERFACES: [&str; 8] = [
    "cali+",
    "vxlan.calico",
    "cilium_+",
    "lxc_health",
    "flannel+",
    "kube-bridge",
    "antrea-+",
    "cni0",
];
/// Docker's default one, and the names that it gives to those of other networks.
const DOCKER_BRIDGES: [&str; 2] = ["docker0", "br-+"];
const ANSWERS_AND_DNAT: &str = "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chains {
    pub has_overlay: bool,
    pub pods: PodNetwork,
    /// From anywhere. Without the overlay, only if nobody could otherwise reach kubelet, whose port is first.
    pub open_ports: Vec<PortRange>,
    pub lan_interfaces: Vec<LanInterface>,
    /// The machine forwards only for its pods' sake, and is to be no router between those interfaces.
    pub separates_lans: bool,
    /// A boot is to set the policy of `FORWARD` to `DROP`. Docker would, had we not switched forwarding on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_dockers_policy: bool,
    /// It counts only with another CNI. The firewall's service sees to the built-in network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub closes_metadata: bool,
    /// Their frames pass through iptables, although those of other bridges do not.
    pub filtered_bridges: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodNetwork {
    #[default]
    Builtin,
    /// The built-in one, whose pods the site's routers lead to.
    BuiltinWithoutSnat,
    /// Another CNI's, with its networks as far as they are known.
    Other(Vec<Ipv4Net>),
}

impl Chains {
    pub const PATH: &str = "/var/lib/nodegraft/iptables.json";
    pub const FORMAT: u32 = 1;

    /// What comes in by our interfaces is judged by the firewall's service.
    fn input(&self, filter: &Table) -> Vec<String> {
        let mut rules = Vec::new();
        if self.has_overlay {
            rules.extend([INTERFACE, POD_BRIDGE].map(|name| format!("-i {name} -j ACCEPT")));
        }
        if !self.has_overlay && !self.is_kubelet_shut_out(filter) {
            return rules;
        }
        for ports in &self.open_ports {
            rules.push(format!("-p {} --dport {} -j ACCEPT", ports.transport, ports.numbers(':')));
        }
        rules
    }

    /// An owner who lets some callers in has said which ones.
    fn is_kubelet_shut_out(&self, filter: &Table) -> bool {
        let mut owners = filter.clone();
        owners.remove_jumps_to(INPUT);
        let port = self.open_ports.first().map(|ports| ports.first);
        let call = Packet {
            direction: Direction::Input,
            input: None,
            output: None,
            sources: Vec::new(),
            port,
        };
        owners.drops(&call).is_some()
    }

    /// Rules that drop nothing may follow our jump, unless our chain would drop what they accept. Calico
    /// keeps its own last, and accepts only its pods' traffic there.
    fn is_placed(&self, filter: &Table, base: &str, ours: &str) -> bool {
        let (chain, default) = filter.default_position(base);
        let before_default = &filter.rules(chain)[..default];
        let Some(jump) = before_default.iter().position(|rule| rule.jumps_to(ours)) else {
            return false;
        };
        let may_drop_first = self.separates_lans && ours == FORWARD;
        let is_overridden = |rule: &Rule| {
            filter.may_drop(rule, 0) || (may_drop_first && !rule.text.contains("cali:"))
        };
        let later = before_default[jump..].iter();
        !later.filter(|rule| !NAMES.iter().any(|name| rule.jumps_to(name))).any(is_overridden)
    }

    fn forward(&self) -> Vec<String> {
        let mut accepted = Vec::new();
        let mut sources: &[Ipv4Net] = &[];
        if self.has_overlay {
            accepted.push(format!("-i {INTERFACE} {ANSWERS_AND_DNAT}"));
            accepted.push(format!("-o {INTERFACE} {ANSWERS_AND_DNAT}"));
        }
        match &self.pods {
            PodNetwork::Builtin => accepted.extend([
                format!("-i {POD_BRIDGE}"),
                format!("-i {INTERFACE} -o {POD_BRIDGE}"),
                format!("-o {POD_BRIDGE} {ANSWERS_AND_DNAT}"),
            ]),
            PodNetwork::BuiltinWithoutSnat => {
                accepted.extend([format!("-i {POD_BRIDGE}"), format!("-o {POD_BRIDGE}")]);
            }
            PodNetwork::Other(networks) => {
                for name in CNI_INTERFACES {
                    accepted.extend([format!("-i {name}"), format!("-o {name}")]);
                }
                accepted.extend(networks.iter().map(|network| format!("-d {network}")));
                sources = networks;
            }
        }
        let mut rules = Vec::from_iter(accepted.iter().map(|rule| format!("{rule} -j ACCEPT")));
        // A neighbour on the LAN can claim any source address.
        rules
            .extend(self.lan_interfaces.iter().map(|lan| format!("-i {} -g {FROM_LAN}", lan.name)));
        rules.extend(sources.iter().map(|network| format!("-s {network} -j ACCEPT")));
        rules
    }

    fn lan_separation(&self, filter: &Table) -> Vec<String> {
        if !self.separates_lans {
            return Vec::new();
        }
        let mut rules = vec![format!("{ANSWERS_AND_DNAT} -j RETURN")];
        // What a bridge only switches may pass through here too.
        let bridges = self.lan_interfaces.iter().filter(|lan| lan.is_bridge);
        rules.extend(bridges.map(|lan| format!("-i {0} -o {0} -j RETURN", lan.name)));
        // Docker leaves its containers' other ports to the policy, which it sets only if it finds
        // forwarding off. Its own rules have accepted the published ones by now.
        let lans = self.lan_interfaces.iter().map(|lan| lan.name.as_str());
        let closed =
            BTreeSet::from_iter(lans.chain(DOCKER_BRIDGES).chain(renamed_by_docker(filter)));
        rules.extend(closed.iter().map(|name| format!("-o {name} -j DROP")));
        rules
    }

    /// Each starts with a comment that stands for its rules, since iptables words those in its own way.
    fn with_comments(&self, filter: &Table) -> [(&'static str, String, Vec<String>); 3] {
        let separation = self.lan_separation(filter);
        [(INPUT, self.input(filter)), (FORWARD, self.forward()), (FROM_LAN, separation)]
            .map(|(name, rules)| (name, comment_for(&rules), rules))
    }

    /// The names of the chains that `filter` lacks, has with other rules, or jumps to at a wrong point.
    pub fn lacking_in(&self, filter: &Table) -> Vec<&'static str> {
        let mut lacking = Vec::new();
        for (name, comment, wanted) in self.with_comments(filter) {
            let rules = filter.rules(name);
            let is_whole = rules.len() == wanted.len() + 1 && rules[0].text.contains(&comment);
            let mut callers = JUMPS.into_iter().filter(|(_, ours)| *ours == name);
            if !is_whole || callers.any(|(base, _)| !self.is_placed(filter, base, name)) {
                lacking.push(name);
            }
        }
        lacking
    }

    /// For `iptables-restore --noflush`, when the table is as `filter` has it.
    pub fn script(&self, filter: &Table) -> String {
        let mut script = String::from("*filter\n");
        script.extend(NAMES.map(|name| format!(":{name} - [0:0]\n")));
        for (name, comment, rules) in self.with_comments(filter) {
            script += &format!("-A {name} -m comment --comment {comment}\n");
            script.extend(rules.iter().map(|rule| format!("-A {name} {rule}\n")));
        }
        let mut filter = filter.clone();
        for (base, ours) in JUMPS {
            if self.is_placed(&filter, base, ours) {
                continue;
            }
            for chain in filter.remove_jumps_to(ours) {
                script += &format!("-D {chain} -j {ours}\n");
            }
            let (chain, index) = filter.default_position(base);
            script += &if index == filter.rules(chain).len() {
                format!("-A {chain} -j {ours}\n")
            } else {
                format!("-I {chain} {} -j {ours}\n", index + 1)
            };
        }
        script + "COMMIT\n"
    }
}

pub(super) fn comment_for(rules: &[String]) -> String {
    format!("nodegraft-{}", &Digest::of(rules.join("\n")).as_str()[..12])
}

/// The bridges of Docker's that their owner has given names of their own.
fn renamed_by_docker(filter: &Table) -> impl Iterator<Item = &str> {
    let rules = filter.chains.values().flat_map(|chain| &chain.rules);
    let conditions = rules.filter(|rule| rule.jumps_to("DOCKER")).flat_map(|rule| &rule.conditions);
    let outputs = conditions.flat_map(|condition| match condition {
        Condition::Output(names) => names.as_slice(),
        _ => &[],
    });
    outputs.map(String::as_str).filter(|name| lan::is_plain(name) && !name.starts_with("br-"))
}
