//! What `nodegraft-firewall.service` is told of its node.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::allow::{self, AllowRule, PortRange, SecurityGroup};
use crate::pool::Term;
use crate::tunnel::Snat;
use crate::{Problem, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirewallSettings {
    /// `None` with another CNI.
    pub pod_cidr: Option<Ipv4Net>,
    pub overlay_cidrs: Vec<Ipv4Net>,
    pub gateway_networks: Vec<Ipv4Net>,
    /// Of another CNI, as far as they are known.
    pub other_pod_networks: Vec<Ipv4Net>,
    /// `None` also where the machine's own address lies in it, and so says nothing of a packet.
    pub service_cidr: Option<Ipv4Net>,
    pub lan_interfaces: Vec<String>,
    pub kubelet_ports: Vec<PortRange>,
    pub metrics_port: Option<PortRange>,
    /// Where metrics are served that are for the overlay alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlay_metrics: Option<SocketAddrV4>,
    pub cluster_dns: Vec<Ipv4Addr>,
    /// The file with the other name servers that kubelet gives to pods.
    pub resolv_conf: String,
    pub allow: Vec<AllowRule>,
    pub node_groups: Vec<Term>,
    pub pod_groups: Vec<Term>,
    pub pods_reach_metadata: bool,
    pub default_deny: bool,
    pub logs_denials: bool,
    pub snat: Snat,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_autonomy: bool,
}

/// An open connection to sshd through the overlay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SshSession {
    pub client: Ipv4Addr,
    pub port: u16,
}

impl FirewallSettings {
    pub const PATH: &str = "/var/lib/nodegraft/firewall.json";
    pub const FORMAT: u32 = 1;

    /// For a service that cannot read its file: nothing is more open than the file may have said.
    pub fn closed() -> Self {
        let kubelet_ports = vec![PortRange::tcp(crate::paths::KUBELET_PORT)];
        Self { kubelet_ports, default_deny: true, ..Self::default() }
    }

    /// Whether it has any use for a hub's rules.
    pub fn follows_hub(&self) -> bool {
        self.pod_cidr.is_some() || !self.node_groups.is_empty() || self.default_deny
    }

    /// The node's own list, and then those of its security groups.
    pub fn host_rules<'a>(
        &'a self,
        groups: &'a [SecurityGroup],
    ) -> impl Iterator<Item = &'a AllowRule> {
        let of_groups = allow::selected(groups, &self.node_groups).flat_map(|group| &group.allow);
        self.allow.iter().chain(of_groups)
    }

    /// Refuses settings under which someone who is logged in could not log in again.
    pub fn check_keeps_sessions(
        &self,
        before: &Self,
        groups: &[SecurityGroup],
        sessions: &[SshSession],
    ) -> Result<()> {
        let admits = |settings: &Self, session: &SshSession| {
            let mut rules = settings.host_rules(groups);
            rules.any(|rule| rule.admits(session.client, PortRange::tcp(session.port)))
        };
        let cut = sessions.iter().find(|session| admits(before, session) && !admits(self, session));
        let Some(&SshSession { client, port }) = cut else { return Ok(()) };
        let rule = AllowRule { ports: vec![PortRange::tcp(port)], networks: vec![client.into()] };
        Err(Problem::new(
            "the new settings would lock an SSH user out",
            format!("{client} is logged in through the overlay, and they close port {port} to it"),
            format!(
                "Add {rule} to spec.firewall.allow. Or end that session, and make the change from elsewhere."
            ),
        ))
    }
}

/// What a node that release 0.1 has joined goes on with, until its configuration states the key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inherited {
    /// In place of `spec.firewall.allow`, these are open to the gateway networks.
    pub ssh_ports: BTreeSet<u16>,
    /// And to these, who were logged in through the overlay at the upgrade.
    pub ssh_clients: BTreeSet<Ipv4Addr>,
    /// In place of `spec.ignoreFields`.
    pub ignored_fields: BTreeSet<String>,
}

impl Inherited {
    pub fn ssh_rule(&self, gateway_networks: &[Ipv4Net]) -> Option<AllowRule> {
        let is_elsewhere =
            |client: &&Ipv4Addr| !gateway_networks.iter().any(|cidr| cidr.contains(*client));
        let clients = self.ssh_clients.iter().filter(is_elsewhere).map(|&client| client.into());
        let networks = Vec::from_iter(gateway_networks.iter().copied().chain(clients));
        if self.ssh_ports.is_empty() || networks.is_empty() {
            return None;
        }
        Some(AllowRule {
            ports: self.ssh_ports.iter().copied().map(PortRange::tcp).collect(),
            networks,
        })
    }
}
