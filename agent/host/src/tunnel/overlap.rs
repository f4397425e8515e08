//! Refuses overlay CIDRs that would take over a network that the machine already uses.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use model::paths::{HUB_INTERFACE, INTERFACE, POD_BRIDGE};
use model::{Problem, Result};

use crate::interfaces;
use crate::netlink::route::MAIN_TABLE;
use crate::netlink::{link, route, sockets};

const TAILSCALE: &str = "tailscale0";
const TAILSCALE_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);

struct LocalNetwork {
    cidr: Ipv4Net,
    interface: String,
    on_link: bool,
}

/// `overlap` gives the overlay's CIDR that overlaps a local network, and is told whether that
/// network is on-link.
pub fn check_ranges(overlap: impl Fn(Ipv4Net, bool) -> Option<Ipv4Net>) -> Result<()> {
    let mut remotes = Vec::new();
    for peer in sockets::tcp_peers()? {
        if let IpAddr::V4(peer) = peer {
            remotes.push(peer);
        }
    }
    remotes.extend(interfaces::name_servers());
    check(&local_networks()?, &remotes, overlap)
}

fn local_networks() -> Result<Vec<LocalNetwork>> {
    let links = link::list()?;
    let mut networks = Vec::new();
    for route in route::list()?.into_iter().filter(|route| route.table == MAIN_TABLE) {
        let link = links.iter().find(|link| Some(link.index) == route.link());
        networks.push(LocalNetwork {
            cidr: route.destination,
            interface: link.map_or("a route with no interface", |link| &link.name).to_owned(),
            on_link: route.has_no_gateway(),
        });
    }
    // Tailscale has a routing table of its own, and drops what comes from its CIDR on another link.
    if links.iter().any(|link| link.name == TAILSCALE) {
        let interface = TAILSCALE.to_owned();
        networks.push(LocalNetwork { cidr: TAILSCALE_CIDR, interface, on_link: true });
    }
    Ok(networks)
}

/// `remotes` are the addresses that the machine talks to.
fn check(
    networks: &[LocalNetwork],
    remotes: &[Ipv4Addr],
    overlap: impl Fn(Ipv4Net, bool) -> Option<Ipv4Net>,
) -> Result<()> {
    let (ours, theirs): (Vec<_>, Vec<_>) = networks.iter().partition(|network| {
        [INTERFACE, POD_BRIDGE, HUB_INTERFACE].contains(&network.interface.as_str())
    });
    // Within a CIDR that is already ours, other routes are a CNI's.
    let is_new = |cidr: &Ipv4Net| !ours.iter().any(|network| network.cidr == *cidr);
    for local in theirs.iter().filter(|network| network.cidr.prefix_len() > 0) {
        if let Some(cidr) = overlap(local.cidr, local.on_link).filter(is_new) {
            return Err(Problem::new(
                format!("the overlay's CIDR {cidr} overlaps a local network"),
                format!("this machine reaches {} through {}", local.cidr, local.interface),
                "Give the hub subnets that no site uses, or renumber that network.",
            ));
        }
    }
    // These are reached by a wider route, which ours would beat. One may be the administrator.
    for remote in remotes {
        let is_ours = ours.iter().any(|network| network.cidr.contains(remote));
        if !is_ours && let Some(cidr) = overlap((*remote).into(), false).filter(is_new) {
            return Err(Problem::new(
                format!("the overlay's CIDR {cidr} overlaps a network that is in use"),
                format!("this machine talks to {remote}, and would lose its route there"),
                "Give the hub subnets that no site uses.",
            ));
        }
    }
    Ok(())
}
