//! The overlay's interface, address, routes and policy rules, in the calling thread's network
//! namespace.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use model::paths::{HUB_INTERFACE, INTERFACE, POD_BRIDGE};
use model::resource::Tunnel;
use model::{Problem, Result};

use super::device;
use super::policy::Policy;
use crate::interfaces;
use crate::netlink::address::Address;
use crate::netlink::link::Link;
use crate::netlink::route::{MAIN_TABLE, NextHop, Route};
use crate::netlink::{address, link, route, rule};

/// It lets the pod bridge's route win where that covers a whole CIDR.
const METRIC: u32 = 100;
const ROOT: u32 = 0;

struct Interface<'a> {
    name: &'a str,
    /// The user who may attach to it.
    owner: u32,
    mtu: u16,
    address: Ipv4Addr,
    cidrs: &'a [Ipv4Net],
    /// Where the machine's own connections into `cidrs` come from.
    source: Ipv4Addr,
}

impl Interface<'_> {
    fn find_or_create(&self) -> Result<Link> {
        if let Some(link) = link::find(self.name)? {
            return Ok(link);
        }
        device::create(self.name, self.owner)?;
        let link = link::find(self.name)?.ok_or_else(|| {
            let what = format!("cannot create the interface {}", self.name);
            Problem::new(what, "it was deleted or renamed at once", "Check udev's rules.")
        })?;
        // This fails on a machine without IPv6, where it is not needed.
        let _ = link::disable_ipv6_link_local(&link);
        Ok(link)
    }

    fn configure(&self) -> Result<Link> {
        let link = self.find_or_create()?;
        link::bring_up(&link, self.mtu)?;

        for (name, cidr) in interfaces::networks()? {
            if name == self.name && cidr.addr() != self.address {
                address::delete(Address::new(link.index, cidr))?;
            }
        }
        address::replace(Address::new(link.index, IpNet::V4(self.address.into())))?;

        for &destination in self.cidrs {
            let next_hop = NextHop::OnLink(link.index);
            let source = Some(self.source);
            let route = Route { table: MAIN_TABLE, destination, next_hop, source, metric: METRIC };
            route::replace(&route)?;
        }
        for route in route::list()? {
            let is_ours = is_main_route_on(&route, &link) && route.metric == METRIC;
            if is_ours && !self.cidrs.contains(&route.destination) {
                route::delete(&route)?;
            }
        }
        Ok(link)
    }
}

fn is_main_route_on(route: &Route, link: &Link) -> bool {
    route.table == MAIN_TABLE && route.link() == Some(link.index)
}

pub fn configure_hub(
    address: Ipv4Addr,
    cidrs: &[Ipv4Net],
    gateway_networks: &[Ipv4Net],
    mtu: u16,
) -> Result<()> {
    // Answers get through only to an address of the hub that is listed by itself.
    let own = interfaces::networks()?;
    let listed = gateway_networks.iter().find(|network| {
        network.prefix_len() == 32 && own.iter().any(|(_, cidr)| cidr.addr() == network.addr())
    });
    let source = listed.map_or(address, Ipv4Net::addr);
    Interface { name: HUB_INTERFACE, owner: ROOT, mtu, address, cidrs, source }.configure()?;
    Ok(())
}

/// `owner` is the user ID of the overlay's unit.
pub fn configure_node(node: &Tunnel, owner: u32) -> Result<()> {
    let Tunnel { address, mtu, .. } = *node;
    let cidrs = &node.cidrs;
    let link =
        Interface { name: INTERFACE, owner, mtu, address, cidrs, source: address }.configure()?;
    set_policy(&Policy::desired(node, link.index, &route::list()?, &interfaces::name_servers()))
}

/// Adds before it deletes, so that no packet takes a wrong route meanwhile.
fn set_policy(desired: &Policy) -> Result<()> {
    desired.routes.iter().try_for_each(route::replace)?;
    let present = Policy::present(&route::list()?, &rule::list()?);
    difference(&desired.rules, &present.rules).try_for_each(rule::add)?;
    difference(&present.rules, &desired.rules).try_for_each(rule::delete)?;
    difference(&present.routes, &desired.routes).try_for_each(route::delete)
}

fn difference<'a, T: PartialEq>(these: &'a [T], those: &'a [T]) -> impl Iterator<Item = &'a T> {
    these.iter().filter(|item| !those.contains(item))
}

fn are_same_set<T: PartialEq>(these: &[T], those: &[T]) -> bool {
    difference(these, those).chain(difference(those, these)).next().is_none()
}

/// Names what [`configure_node`] would have to put right.
pub fn drift(node: &Tunnel) -> Result<Vec<&'static str>> {
    // No interface has the default's index, so nothing is found on a missing one.
    let link = link::find(INTERFACE)?.unwrap_or_default();
    let routes = route::list()?;
    let present = Policy::present(&routes, &rule::list()?);
    let desired = Policy::desired(node, link.index, &routes, &interfaces::name_servers());
    let has_address = address::list()?
        .iter()
        .any(|address| address.link == link.index && address.cidr.addr() == node.address);
    let is_routed = |cidr: &Ipv4Net| {
        routes.iter().any(|route| is_main_route_on(route, &link) && route.destination == *cidr)
    };

    let mut missing = Vec::new();
    if !(link.is_up && link.mtu == u32::from(node.mtu) && has_address) {
        missing.push("its interface");
    }
    if !(node.cidrs.iter().all(is_routed) && are_same_set(&present.routes, &desired.routes)) {
        missing.push("routes");
    }
    if !are_same_set(&present.rules, &desired.rules) {
        missing.push("routing rules");
    }
    Ok(missing)
}

/// Removes the pod bridge too.
pub fn remove_node() -> Result<()> {
    set_policy(&Policy::default())?;
    let links = link::list()?;
    let mut ours =
        links.iter().filter(|link| [INTERFACE, POD_BRIDGE].contains(&link.name.as_str()));
    ours.try_for_each(link::delete)
}
