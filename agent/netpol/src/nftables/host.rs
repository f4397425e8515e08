//! The chains that keep the host's own services off the overlay, and pods within their security groups.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use model::autonomy::{DNS_PORT, REPORT_PORT};
use model::firewall::allow::{self, AllowRule, PortRange, SecurityGroup};
use model::firewall::{FirewallSettings, metadata};
use model::paths::{INTERFACE, POD_BRIDGE, POLICY_TABLE_COPY};
use model::resource::Snat;

use super::ip::{log_group, own_and_peer};
use super::known;
use super::syntax::braced;
use super::table::Table;
use crate::policy::Direction;

/// After the pods' egress rules, and after IPVS has taken what is for a Service.
const TO_HOST: (&str, i32) = ("input", 111);
const FROM_HOST: (&str, i32) = ("output", 111);
const THROUGH_HOST: (&str, i32) = ("forward", 111);
/// As with the policies, this hook sees what IPVS forwards too.
const AFTER_POLICIES: (&str, i32) = ("postrouting", 92);

/// The NFLOG group that gets each packet which the host refuses.
pub const REFUSALS_GROUP: u16 = 41643;

/// VXLAN on both of its ports, Geneve, and the WireGuard of Calico, Flannel and Cilium.
const CNI_TUNNEL_PORTS: &str = "{ 4789, 6081, 8472, 51820, 51871 }";
/// kube-proxy sets it on what comes to a NodePort.
pub const KUBE_PROXY_MARK: &str = "0x4000";

/// What the service finds on the machine as it runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostServices {
    /// Of pods on the host's network, each with its address unless it listens on all.
    pub pod_listeners: BTreeSet<(Option<Ipv4Addr>, PortRange)>,
    /// The name servers that pods are given.
    pub resolvers: BTreeSet<Ipv4Addr>,
}

pub struct HostRules<'a> {
    pub settings: &'a FirewallSettings,
    pub services: &'a HostServices,
    pub groups: &'a [SecurityGroup],
    /// Its address while it is on the bridge.
    pub self_test: Option<Ipv4Addr>,
    /// The callers of connections that may have begun while the rules were gone.
    pub unverified: &'a BTreeSet<SocketAddrV4>,
    /// Not every kernel can.
    pub logs: bool,
}

fn set<T: ToString>(elements: impl IntoIterator<Item = T>) -> Option<String> {
    braced(elements.into_iter().map(|element| element.to_string()))
}

/// nft refuses a set whose ranges overlap.
fn networks(networks: &[Ipv4Net]) -> Option<String> {
    set(Ipv4Net::aggregate(&networks.to_vec()))
}

fn to_port(ports: &PortRange) -> String {
    format!("{} dport {}", ports.transport, ports.numbers('-'))
}

fn to_published_port(ports: &PortRange) -> String {
    format!("meta l4proto {} ct original proto-dst {{ {} }}", ports.transport, ports.numbers('-'))
}

/// `peer` is the field with the far end's address.
fn accepting<'a>(
    rules: impl Iterator<Item = &'a AllowRule>,
    peer: &str,
    port: fn(&PortRange) -> String,
) -> Vec<String> {
    let mut lines = Vec::new();
    for rule in rules {
        let from = networks(&rule.networks).map(|all| format!("{peer} {all} ")).unwrap_or_default();
        if rule.ports.is_empty() {
            lines.push(format!("{from}accept"));
        }
        lines.extend(rule.ports.iter().map(|ports| format!("{from}{} accept", port(ports))));
    }
    lines
}

/// Its service answers only nodes on the one port, and has the other only in an outage.
fn open_for_autonomy() -> [String; 3] {
    let query = |protocol| {
        format!(
            "iifname \"{POD_BRIDGE}\" meta l4proto {protocol} ct status dnat \
             ct original proto-dst 53 ct reply proto-src {DNS_PORT} accept"
        )
    };
    [format!("iifname \"{INTERFACE}\" tcp dport {REPORT_PORT} accept"), query("tcp"), query("udp")]
}

impl HostRules<'_> {
    /// The transactions for a kernel that takes none of our other tables: IPv4's, and then IPv6's.
    /// The next whole ruleset removes what they make.
    pub fn scripts(&self) -> [String; 2] {
        let script = |family: &str, add_to: fn(&Self, &mut Table)| {
            let mut table = Table::default();
            add_to(self, &mut table);
            table.replacement(&format!("{family} {POLICY_TABLE_COPY}"))
        };
        [script("ip", Self::add_to), script("ip6", Self::add_to_ip6)]
    }

    pub(super) fn add_to(&self, table: &mut Table) {
        let our_interfaces = format!("{{ \"{INTERFACE}\", \"{POD_BRIDGE}\" }}");
        let ours = format!("iifname {our_interfaces}");
        let lan = self.lan();
        known::set_unverified(table, self.unverified);
        table.add_chain("refuse", self.dropping(REFUSALS_GROUP));

        let listed = accepting(self.settings.host_rules(self.groups), "ip saddr", to_port);
        table.add_chain("listed", listed);
        table.add_chain("from-overlay", self.open_to_overlay());
        let mut to_host = Vec::from(known::accepting(""));
        to_host.push(format!("{ours} goto from-overlay"));
        let mut from_host =
            Vec::from(known::refusing_servers_pickup(&format!("oifname {our_interfaces}")));
        if let Some(lan) = &lan {
            for ports in &self.settings.kubelet_ports {
                to_host.push(format!("iifname {lan} {} jump listed", to_port(ports)));
                to_host.push(format!("iifname {lan} {} drop", to_port(ports)));
                let from_kubelet = format!("oifname {lan} tcp sport {}", ports.numbers('-'));
                from_host.extend(known::refusing_servers_pickup(&from_kubelet));
            }
        }
        to_host.extend(self.kept_from_metrics(lan.as_deref()));
        table.add_base_chain("to-host", TO_HOST, to_host);
        table.add_base_chain("from-host", FROM_HOST, from_host);

        table.add_chain("published", self.published_by_others());
        let mut through_host = Vec::from(known::accepting(""));
        through_host.extend(self.kept_from_metadata());
        through_host.extend(lan.iter().flat_map(|lan| self.kept_from_lan(lan)));
        through_host.push(format!("{ours} ct status dnat jump published"));
        table.add_base_chain("through-host", THROUGH_HOST, through_host);
        self.add_pod_groups(table);
    }

    /// kubelet listens on both families. A rule that names networks names only those of IPv4.
    pub(super) fn add_to_ip6(&self, table: &mut Table) {
        let Some(lan) = self.lan() else { return };
        let for_all = self.settings.host_rules(self.groups).filter(|rule| rule.networks.is_empty());
        let mut lines = accepting(for_all, "ip6 saddr", to_port);
        // With no connection tracking, which IPv6 would otherwise not need, only a SYN is new.
        let closed =
            |ports| format!("iifname {lan} {} tcp flags & (syn | ack) == syn drop", to_port(ports));
        lines.extend(self.settings.kubelet_ports.iter().map(closed));
        table.add_base_chain("to-host", TO_HOST, lines);
    }

    fn lan(&self) -> Option<String> {
        set(self.settings.lan_interfaces.iter().map(|name| format!("\"{name}\"")))
    }

    /// Linux takes a packet for the overlay's address from any interface, so listening there alone
    /// keeps no neighbour out. Another CNI's pods come by interfaces that we do not know.
    fn kept_from_metrics(&self, lan: Option<&str>) -> Option<String> {
        let metrics = self.settings.overlay_metrics?;
        let untrusted = if self.settings.pod_cidr.is_some() { "!= \"lo\"" } else { lan? };
        let address = metrics.ip();
        let port = metrics.port();
        Some(format!("iifname {untrusted} ip daddr {address} tcp dport {port} drop"))
    }

    /// NodePorts and host ports are translated before this hook, and do not come here.
    fn open_to_overlay(&self) -> Vec<String> {
        let Self { settings, services, .. } = self;
        let mut lines = vec!["ip protocol icmp accept".to_owned()];
        let own = settings.kubelet_ports.iter().chain(&settings.metrics_port);
        lines.extend(own.map(|ports| format!("{} accept", to_port(ports))));
        if let Some(resolvers) = set(&services.resolvers) {
            let resolver = format!("iifname \"{POD_BRIDGE}\" ip daddr {resolvers}");
            lines.extend(["tcp", "udp"].map(|name| format!("{resolver} {name} dport 53 accept")));
        }
        if let (None, Some(nodes)) = (settings.pod_cidr, networks(&settings.overlay_cidrs)) {
            lines.push(format!("ip saddr {nodes} udp dport {CNI_TUNNEL_PORTS} accept"));
            lines.push(format!("ip saddr {nodes} ip protocol 4 accept"));
        }
        if settings.has_autonomy {
            lines.extend(open_for_autonomy());
        }
        for (address, ports) in &services.pod_listeners {
            let at = address.map(|address| format!("ip daddr {address} ")).unwrap_or_default();
            lines.push(format!("{at}{} accept", to_port(ports)));
        }
        lines.extend(["jump listed".into(), "goto refuse".into()]);
        lines
    }

    /// A port that Docker or the owner forwards is one of the host's services too.
    fn published_by_others(&self) -> Vec<String> {
        let settings = self.settings;
        let cluster =
            [&settings.overlay_cidrs[..], &settings.gateway_networks, &settings.other_pod_networks]
                .concat();
        let mut lines =
            Vec::from_iter(networks(&cluster).map(|all| format!("ip daddr {all} accept")));
        lines.extend(
            settings.service_cidr.map(|cidr| format!("ct original ip daddr {cidr} accept")),
        );
        lines.push(format!("meta mark & {KUBE_PROXY_MARK} != 0 accept"));
        lines.extend(accepting(settings.host_rules(self.groups), "ip saddr", to_published_port));
        lines.push("goto refuse".into());
        lines
    }

    /// Some clouds have their name server at the same address.
    fn kept_from_metadata(&self) -> Vec<String> {
        if self.settings.pods_reach_metadata {
            return Vec::new();
        }
        let addresses = set(metadata::ADDRESSES).unwrap_or_default();
        let call = format!("iifname \"{POD_BRIDGE}\" ip daddr {addresses}");
        vec![
            format!("{call} tcp dport 53 accept"),
            format!("{call} udp dport 53 accept"),
            format!("{call} goto refuse"),
        ]
    }

    /// A neighbour could otherwise use the machine as its router to the pods and the Services.
    fn kept_from_lan(&self, lan: &str) -> Vec<String> {
        let settings = self.settings;
        let mut lines =
            vec![format!("iifname {lan} oifname \"{INTERFACE}\" ct status & dnat == 0 drop")];
        if settings.pod_cidr.is_none() {
            return lines;
        }
        if settings.snat != Snat::Disabled {
            lines
                .push(format!("iifname {lan} oifname \"{POD_BRIDGE}\" ct status & dnat == 0 drop"));
        }
        let to_service =
            |cidr| format!("iifname {lan} ct status dnat ct original ip daddr {cidr} drop");
        lines.extend(settings.service_cidr.map(to_service));
        lines
    }

    /// They have a base chain of their own, so that a packet needs both their consent and the policies'.
    fn add_pod_groups(&self, table: &mut Table) {
        let terms = &self.settings.pod_groups;
        let (Some(pods), false) = (self.settings.pod_cidr, terms.is_empty()) else { return };
        let mut border = Vec::from(known::accepting(""));
        border.push("fib saddr type local accept".into());
        border.extend(self.self_test.map(|address| format!("ip saddr {address} accept")));
        for direction in Direction::ALL {
            let (own, peer) = own_and_peer(direction);
            let rules = allow::selected(self.groups, terms).flat_map(|group| match direction {
                Direction::Ingress => &group.allow,
                Direction::Egress => &group.egress,
            });
            let mut lines = Vec::from(known::refusing_servers_pickup("ip protocol tcp"));
            lines.extend(accepting(rules, peer, to_port));
            lines.extend(self.dropping(log_group(direction)));
            let name = format!("groups-{direction}");
            table.add_chain(&name, lines);
            border.push(format!("{own} {pods} {peer} != {pods} goto {name}"));
        }
        table.add_base_chain("security-groups", AFTER_POLICIES, border);
    }

    fn dropping(&self, log_group: u16) -> Vec<String> {
        if !self.logs {
            return vec!["drop".into()];
        }
        vec!["ct state invalid drop".into(), format!("log group {log_group} drop")]
    }
}
