//! What the machine's interfaces, addresses and routes amount to. A failed listing is an error.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use ipnet::IpNet;
use model::Result;
use model::firewall::lan;

use crate::netlink::link::Link;
use crate::netlink::route::{MAIN_TABLE, Route};
use crate::netlink::{address, link, route};

const SYSFS: &str = "/sys/class/net";

/// Whether other machines could use this address: it is neither loopback nor link-local.
fn is_routable(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
        IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
    }
}

fn routable_addresses() -> Result<Vec<(Link, IpNet)>> {
    let addresses = address::list()?;
    let links = link::list()?;
    let routable = addresses.into_iter().filter(|address| is_routable(address.cidr.addr()));
    let with_link = routable.filter_map(|address| {
        let link = links.iter().find(|link| link.index == address.link && link.is_up)?;
        Some((link.clone(), address.cidr))
    });
    Ok(with_link.collect())
}

/// Each address of an interface that is up, with that interface's name. Loopback and link-local
/// addresses are left out.
pub fn networks() -> Result<Vec<(String, IpNet)>> {
    Ok(routable_addresses()?.into_iter().map(|(link, cidr)| (link.name, cidr)).collect())
}

pub fn exists(interface: &str) -> bool {
    nix::net::if_::if_nametoindex(interface).is_ok()
}

/// The name and the MTU of the interface that has this address.
pub fn mtu_at(address: IpAddr) -> Result<Option<(String, u32)>> {
    let found = routable_addresses()?.into_iter().find(|(_, cidr)| cidr.addr() == address);
    Ok(found.map(|(link, _)| (link.name, link.mtu)))
}

/// The IPv4 address of the interface that has the default route. An alias may float to another
/// machine, and does not count.
pub fn default_address() -> Result<Option<IpAddr>> {
    let default = route::list()?.into_iter().filter(is_default).min_by_key(|route| route.metric);
    let Some(index) = default.and_then(|route| route.link()) else { return Ok(None) };
    let own =
        address::list()?.into_iter().filter(|address| address.link == index && !address.is_alias);
    Ok(own.map(|address| address.cidr.addr()).find(|ip| ip.is_ipv4() && is_routable(*ip)))
}

/// The name and address of the interface that has the default route.
pub fn default_interface() -> Result<Option<(String, IpAddr)>> {
    let Some(ip) = default_address()? else { return Ok(None) };
    Ok(networks()?.into_iter().find(|(_, net)| net.addr() == ip).map(|(name, _)| (name, ip)))
}

fn attribute(interface: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(Path::new(SYSFS).join(interface).join(name)).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn names() -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(SYSFS).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

pub fn mac_addresses() -> BTreeSet<String> {
    names().filter_map(|name| attribute(&name, "address")).collect()
}

/// `None` if it has none, or gets a random one at each boot.
pub fn lasting_mac_address(interface: &str) -> Option<String> {
    /// The kernel's `NET_ADDR_RANDOM`.
    const RANDOM: &str = "1";
    if attribute(interface, "addr_assign_type").as_deref() == Some(RANDOM) {
        return None;
    }
    attribute(interface, "address")
}

/// The lasting MAC addresses of the adapters, and of the interface with the default route. Those of
/// other virtual interfaces may follow from the disk.
pub fn hardware_addresses() -> Result<BTreeSet<String>> {
    let adapters = names().filter(|name| Path::new(SYSFS).join(name).join("device").exists());
    let uplink = default_interface()?.map(|(name, _)| name);
    Ok(adapters.chain(uplink).filter_map(|name| lasting_mac_address(&name)).collect())
}

/// Those of the resolver, and those behind systemd-resolved's stub.
pub fn name_servers() -> Vec<Ipv4Addr> {
    ["/etc/resolv.conf", model::paths::RESOLVED_UPSTREAMS].map(name_servers_in).concat()
}

pub fn name_servers_in(resolv_conf: &str) -> Vec<Ipv4Addr> {
    let v4 = |server| if let IpAddr::V4(address) = server { Some(address) } else { None };
    all_name_servers_in(resolv_conf).into_iter().filter_map(v4).collect()
}

/// Read as kubelet reads them, but for those that have a zone.
pub fn all_name_servers_in(resolv_conf: &str) -> Vec<IpAddr> {
    let server = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        ["nameserver", address, ..] => address.parse().ok(),
        _ => None,
    };
    crate::system_files::text(resolv_conf).lines().filter_map(server).collect()
}

pub fn describe() -> Result<Vec<lan::Interface>> {
    let links = link::list()?;
    let addresses = address::list()?;
    let mut routes = route::list()?;
    routes.retain(is_default);
    let described = |link: &Link| {
        let own = addresses
            .iter()
            .filter(|address| address.link == link.index && address.cidr.addr().is_ipv4());
        let controller = links.iter().find(|other| Some(other.index) == link.controller);
        lan::Interface {
            name: link.name.clone(),
            kind: link.kind.clone(),
            controller: controller.map(|other| other.name.clone()),
            prefix_lengths: own.map(|address| address.cidr.prefix_len()).collect(),
            has_default_route: routes.iter().any(|route| route.link() == Some(link.index)),
        }
    };
    Ok(links.iter().map(described).collect())
}

fn is_default(route: &Route) -> bool {
    route.table == MAIN_TABLE && route.destination.prefix_len() == 0
}
