//! Which of the owner's rules stop what a node needs, and which rules would let it through.

use ipnet::Ipv4Net;

use super::filter::{Direction, Dropped, Packet, Table};
use crate::Problem;
use crate::paths::{INTERFACE, POD_BRIDGE};
use crate::tunnel::Tunnel;

#[derive(Debug)]
pub struct OwnersTable {
    pub tool: FilterTool,
    pub table: Table,
}

#[derive(Debug)]
pub enum FilterTool {
    /// It has our chains, or will have, and so only its explicit rules count.
    Iptables,
    /// The back end that the command `iptables` does not use.
    IptablesLegacy,
    Nftables {
        family: String,
        name: String,
    },
}

/// The traffic that a node cannot do without.
pub struct NodeTraffic<'a> {
    pub tunnel: Option<&'a Tunnel>,
    /// Of another CNI, as far as they are known.
    pub pod_networks: Vec<Ipv4Net>,
    pub kubelet_port: u16,
}

pub struct Obstacle {
    pub problem: Problem,
    /// The owner has written a rule for just this, as opposed to having a default.
    pub is_deliberate: bool,
    /// And not only calls to kubelet.
    pub blocks_pods: bool,
}

impl NodeTraffic<'_> {
    fn packets(&self) -> Vec<Packet> {
        let to_kubelet = Packet {
            direction: Direction::Input,
            input: self.tunnel.map(|_| INTERFACE),
            output: None,
            sources: self.tunnel.map(|tunnel| tunnel.gateway_networks.clone()).unwrap_or_default(),
            port: Some(self.kubelet_port),
        };
        let forwarded = |input, output, sources| Packet {
            direction: Direction::Forward,
            input,
            output,
            sources,
            port: None,
        };
        let Some((tunnel, pods)) = self.tunnel.and_then(|tunnel| Some((tunnel, tunnel.pod_cidr?)))
        else {
            return vec![to_kubelet, forwarded(None, None, self.pod_networks.clone())];
        };
        vec![
            to_kubelet,
            forwarded(Some(POD_BRIDGE), None, vec![pods]),
            forwarded(Some(INTERFACE), Some(POD_BRIDGE), tunnel.cidrs.clone()),
        ]
    }

    /// What the rules to add would match, in nft's words and in iptables'.
    fn matches(&self, direction: Direction) -> Vec<(String, String)> {
        let port = self.kubelet_port;
        let input = |name| (format!("iifname {name}"), format!("-i {name}"));
        match (direction, self.tunnel) {
            (Direction::Input, Some(_)) => vec![input(INTERFACE), input(POD_BRIDGE)],
            (Direction::Input, None) => {
                vec![(format!("tcp dport {port}"), format!("-p tcp --dport {port}"))]
            }
            (Direction::Forward, Some(Tunnel { pod_cidr: Some(_), .. })) => {
                let output = (format!("oifname {POD_BRIDGE}"), format!("-o {POD_BRIDGE}"));
                vec![input(INTERFACE), input(POD_BRIDGE), output]
            }
            (Direction::Forward, _) => {
                let mut networks = Vec::from_iter(self.pod_networks.iter().map(Ipv4Net::to_string));
                if networks.is_empty() {
                    networks.push("POD_CIDR".into());
                }
                let both_ways = |network| {
                    [
                        (format!("ip saddr {network}"), format!("-s {network}")),
                        (format!("ip daddr {network}"), format!("-d {network}")),
                    ]
                };
                networks.into_iter().flat_map(both_ways).collect()
            }
        }
    }

    /// One for each table at most.
    pub fn obstacles(&self, tables: &[OwnersTable]) -> Vec<Obstacle> {
        tables.iter().filter_map(|table| self.obstacle(table)).collect()
    }

    fn obstacle(&self, OwnersTable { tool, table }: &OwnersTable) -> Option<Obstacle> {
        let mut drops: Vec<(Direction, Dropped)> = Vec::new();
        for packet in self.packets() {
            let Some(dropped) = table.drops(&packet) else { continue };
            let is_lifted = matches!(tool, FilterTool::Iptables) && dropped.by_rule.is_none();
            if !is_lifted && !drops.iter().any(|(direction, _)| *direction == packet.direction) {
                drops.push((packet.direction, dropped));
            }
        }
        if drops.is_empty() {
            return None;
        }
        let mut causes = Vec::new();
        let mut commands = Vec::new();
        for (direction, Dropped { base_chain, by_rule }) in &drops {
            let lost = match direction {
                Direction::Input => "calls to kubelet, such as `kubectl logs`",
                Direction::Forward => "the pods' traffic",
            };
            let how = by_rule.map_or("its default", |rule| &rule.text);
            causes.push(format!("the chain {base_chain} drops {lost}, by {how}"));
            let is_ufw = by_rule.is_some_and(|rule| rule.text.starts_with("-A ufw-user-input "));
            if is_ufw && *direction == Direction::Input {
                let from = if self.tunnel.is_some() {
                    format!("on {INTERFACE}")
                } else {
                    "from VPC_CIDR".into()
                };
                let port = self.kubelet_port;
                commands.push(format!("ufw prepend allow in {from} to any port {port} proto tcp"));
            } else {
                let each = self.matches(*direction).into_iter();
                commands
                    .extend(each.map(|(nft, iptables)| tool.command(base_chain, &nft, &iptables)));
            }
        }
        let problem = Problem::new(
            format!("{} blocks the node's traffic", tool.table_name()),
            causes.join("\n"),
            format!("Run `{}`, and save those rules with your others.", commands.join("; ")),
        );
        let is_deliberate = drops.iter().all(|(_, dropped)| dropped.by_rule.is_some());
        let blocks_pods = drops.iter().any(|(direction, _)| *direction == Direction::Forward);
        Some(Obstacle { problem, is_deliberate, blocks_pods })
    }
}

impl FilterTool {
    fn table_name(&self) -> String {
        match self {
            Self::Iptables => "iptables' table filter".into(),
            Self::IptablesLegacy => "iptables-legacy's table filter".into(),
            Self::Nftables { family, name } => format!("the nftables table {family} {name}"),
        }
    }

    fn command(&self, chain: &str, nft_match: &str, iptables_match: &str) -> String {
        let chain = shlex::try_quote(chain).unwrap_or_default();
        match self {
            Self::Iptables => format!("iptables -I {chain} {iptables_match} -j ACCEPT"),
            Self::IptablesLegacy => {
                format!("iptables-legacy -I {chain} {iptables_match} -j ACCEPT")
            }
            Self::Nftables { family, name } => {
                format!(
                    "nft insert rule {family} {} {chain} {nft_match} accept",
                    shlex::try_quote(name).unwrap_or_default()
                )
            }
        }
    }
}
