//! Which packets take the tunnel to the hub's networks: those from overlay addresses. The machine's
//! own connections there, to a hub, a proxy or a name server among them, keep their old route.
//!
//! Two kinds are given the overlay address as they begin: those to a Service, wherever kube-proxy
//! then sends them, and those to an API server that can be reached only through the tunnel. A public
//! address that is redirected to such a server is treated as a Service.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use model::resource::Tunnel;

use crate::netlink::route::{MAIN_TABLE, NextHop, Route};
use crate::netlink::rule::Rule;

const TABLE: u32 = 41641;
/// Only picks the source address. A connection is then routed anew, so one that no Service takes
/// still leaves as it would have.
const SERVICE_TABLE: u32 = 41642;
const PRIORITY: u32 = 4164;

#[derive(Default)]
pub struct Policy {
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
}

impl Policy {
    /// Picks ours from all of the machine's routes and rules.
    pub fn present(routes: &[Route], rules: &[Rule]) -> Self {
        let is_ours = |table| [TABLE, SERVICE_TABLE].contains(&table);
        let rules = rules.iter().filter(|rule| is_ours(rule.table) && rule.priority == PRIORITY);
        Self {
            routes: routes.iter().filter(|route| is_ours(route.table)).copied().collect(),
            rules: rules.cloned().collect(),
        }
    }

    /// `link` is the index of the overlay's interface, and `routes` are all of the machine's.
    pub fn desired(node: &Tunnel, link: u32, routes: &[Route], name_servers: &[Ipv4Addr]) -> Self {
        let route = |table, destination| {
            // The main table has the overlay's own CIDRs, and the pod bridge's among them.
            let in_overlay = node.cidrs.contains(&destination);
            let next_hop = if in_overlay { NextHop::Throw } else { NextHop::OnLink(link) };
            Route { table, destination, next_hop, source: None, metric: 0 }
        };
        let lookup = |table| Rule { priority: PRIORITY, table, ..Rule::default() };
        let from_this_machine = |table, destination| Rule {
            destination: Some(destination),
            input_interface: Some("lo".into()),
            ..lookup(table)
        };

        let mut policy = Self::default();
        let networks = node.cidrs.iter().chain(&node.gateway_networks);
        policy.routes.extend(networks.map(|&network| route(TABLE, network)));
        // Other nodes' CIDRs count too: a NodePort's answer is routed while it has its pod's address.
        for &cidr in &node.cidrs {
            policy.rules.push(Rule { source: Some(cidr), ..lookup(TABLE) });
        }
        let services = node.services.and_then(|cidr| free_part(cidr, routes, name_servers));
        let redirected = node.redirects.iter().map(|redirect| redirect.public);
        let redirected = redirected.map(|public| ((*public.ip()).into(), Some(public.port())));
        for (cidr, tcp_port) in services.map(|cidr| (cidr, None)).into_iter().chain(redirected) {
            policy.routes.push(route(SERVICE_TABLE, cidr));
            // Only a connection that has no source address yet matches, so answers never do.
            let source = Some(Ipv4Addr::UNSPECIFIED.into());
            policy.rules.push(Rule { source, tcp_port, ..from_this_machine(SERVICE_TABLE, cidr) });
        }
        for server in &node.api_servers {
            let rule = from_this_machine(TABLE, (*server.ip()).into());
            policy.rules.push(Rule { tcp_port: Some(server.port()), ..rule });
        }
        policy
    }
}

/// Where the site uses the Service CIDR too, only the `kubernetes` Service is taken from it.
fn free_part(services: Ipv4Net, routes: &[Route], name_servers: &[Ipv4Addr]) -> Option<Ipv4Net> {
    let kubernetes = Ipv4Net::from(services.hosts().next()?);
    let cluster_dns = Ipv4Net::from(services.hosts().nth(9)?);
    let mut used: Vec<Ipv4Net> = name_servers.iter().map(|&server| server.into()).collect();
    for route in routes.iter().filter(|route| route.table == MAIN_TABLE) {
        let is_lan = route.has_no_gateway() && route.destination.prefix_len() > 0;
        // A LAN that holds the whole CIDR uses all of it.
        let holds_all = is_lan && route.destination.contains(&services);
        used.push(if holds_all { services } else { route.destination });
    }
    used.retain(|cidr| *cidr != cluster_dns);
    [services, kubernetes].into_iter().find(|part| !used.iter().any(|cidr| part.contains(cidr)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_keeps_what_it_uses_of_the_service_cidr() {
        let cidr = |text: &str| text.parse::<Ipv4Net>().unwrap();
        let services = cidr("10.100.0.0/16");
        for (local, next_hop, taken) in [
            ("0.0.0.0/0", NextHop::OnLink(2), Some("10.100.0.0/16")),
            ("10.0.0.0/8", NextHop::Gateway(2), Some("10.100.0.0/16")),
            ("10.0.0.0/8", NextHop::OnLink(2), Some("10.100.0.1/32")),
            ("10.100.0.10/32", NextHop::OnLink(2), Some("10.100.0.0/16")),
            ("10.100.7.0/24", NextHop::Gateway(2), Some("10.100.0.1/32")),
            ("10.100.0.1/32", NextHop::Gateway(2), None),
        ] {
            let destination = cidr(local);
            let route = Route { table: MAIN_TABLE, destination, next_hop, source: None, metric: 0 };
            assert_eq!(free_part(services, &[route], &[]), taken.map(cidr), "{local}");
        }
        let name_server = Ipv4Addr::new(10, 100, 3, 3);
        assert_eq!(free_part(services, &[], &[name_server]), Some(cidr("10.100.0.1/32")));
    }
}
