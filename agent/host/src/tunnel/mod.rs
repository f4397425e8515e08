//! Root's part of the overlay: the interface, its routes and rules. Each call leaves what is
//! already right untouched, so traffic survives it.

mod leases;
mod policy;

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use model::paths::{HUB_INTERFACE, INTERFACE, OVERLAY_ACCOUNT, POD_BRIDGE};
use model::resource::Tunnel;
use model::{Problem, Result};

pub use self::leases::recreate_pods_outside;
use crate::process::Command;
use crate::{interfaces, iptables, kernel};

const CHAIN: &str = "NODEGRAFT-POSTROUTING";
const TAILSCALE: &str = "tailscale0";

/// Refuses ranges that clash with a network that the machine already uses.
pub fn check_ranges(clash: impl Fn(Ipv4Net, bool) -> Option<Ipv4Net>) -> Result<()> {
    // Tailscale has a routing table of its own, and drops what comes from its range by another way.
    let tailscale = interfaces::exists(TAILSCALE).then(|| interfaces::Route {
        interface: TAILSCALE.into(),
        network: Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
        on_link: true,
        metric: 0,
    });
    let routes = interfaces::routes().into_iter().chain(tailscale);
    let (ours, theirs): (Vec<_>, Vec<_>) = routes.partition(|route| {
        [INTERFACE, POD_BRIDGE, HUB_INTERFACE].contains(&route.interface.as_str())
    });
    // Within a range that is already ours, other routes are a CNI's.
    let is_new = |range: &Ipv4Net| !ours.iter().any(|route| route.network == *range);
    let clash = |local, on_link| clash(local, on_link).filter(is_new);
    for route in theirs.iter().filter(|route| route.network.prefix_len() > 0) {
        if let Some(range) = clash(route.network, route.on_link) {
            return Err(Problem::new(
                format!("the overlay's range {range} overlaps a local network"),
                format!("this machine reaches {} through {}", route.network, route.interface),
                "Give the hub subnets that no site uses, or renumber that network.",
            ));
        }
    }
    // These are reached by a wider route, which ours would beat. One may be the administrator.
    let outside = |address: &Ipv4Addr| !ours.iter().any(|route| route.network.contains(address));
    match interfaces::correspondents()
        .into_iter()
        .filter(outside)
        .find_map(|one| Some((one, clash(one.into(), false)?)))
    {
        None => Ok(()),
        Some((address, range)) => Err(Problem::new(
            format!("the overlay's range {range} overlaps a network that is in use"),
            format!("this machine talks to {address}, and would lose its way there"),
            "Give the hub subnets that no site uses.",
        )),
    }
}

/// Every word is one of our constants or a formatted address.
async fn ip(words: &str) -> Result<()> {
    let fix = "Check that iproute2 is installed and that the kernel has TUN devices.";
    Command::new("ip", words.split(' ')).run(format!("cannot run `ip {words}`"), fix).await
}

/// The machine's own connections into `ranges` come from `source`.
async fn interface(
    name: &str,
    owner: &str,
    mtu: u16,
    (address, source): (Ipv4Addr, Ipv4Addr),
    ranges: &[Ipv4Net],
) -> Result<()> {
    if !interfaces::exists(name) {
        ip(&format!("tuntap add dev {name} mode tun user {owner} multi_queue vnet_hdr")).await?;
        // This fails on a machine without IPv6, where it is not needed.
        let _ = ip(&format!("link set {name} addrgenmode none")).await;
    }
    ip(&format!("link set {name} mtu {mtu} up")).await?;
    for (_, stale) in
        interfaces::networks().iter().filter(|(on, net)| on == name && net.addr() != address)
    {
        ip(&format!("address delete {stale} dev {name}")).await?;
    }
    ip(&format!("address replace {address}/32 dev {name}")).await?;
    // The metric lets the pod bridge's route win where it covers a whole range.
    for range in ranges {
        ip(&format!("route replace {range} dev {name} src {source} metric 100")).await?;
    }
    for stale in
        interfaces::routes().iter().filter(|route| route.interface == name && route.metric == 100)
    {
        if !ranges.contains(&stale.network) {
            ip(&format!("route delete {} dev {name}", stale.network)).await?;
        }
    }
    Ok(())
}

pub async fn prepare_hub(
    address: Ipv4Addr,
    ranges: &[Ipv4Net],
    gateway_networks: &[Ipv4Net],
    mtu: u16,
) -> Result<()> {
    // Answers get through only to an address of the hub that is listed by itself.
    let own = interfaces::networks();
    let listed = gateway_networks
        .iter()
        .find(|net| net.prefix_len() == 32 && own.iter().any(|(_, own)| own.addr() == net.addr()));
    interface(HUB_INTERFACE, "0", mtu, (address, listed.map_or(address, Ipv4Net::addr)), ranges)
        .await?;
    match kernel::sysctl("net.ipv4.ip_forward").as_deref() {
        Some("1") => Ok(()),
        _ => kernel::set_sysctl("net.ipv4.ip_forward", "1"),
    }
}

pub async fn prepare_node(node: &Tunnel) -> Result<()> {
    interface(INTERFACE, OVERLAY_ACCOUNT, node.mtu, (node.address, node.address), &node.ranges)
        .await?;
    tokio::try_join!(policy::apply(node), masquerade(node)).map(drop)
}

/// Names what [`prepare_node`] and [`recreate_pods_outside`] would have to put right.
pub async fn lacks(node: &Tunnel) -> Vec<String> {
    let ((has_table, has_rules), chain, jumps) = tokio::join!(
        policy::is_in_place(node),
        iptables::rules("nat", CHAIN),
        iptables::rules("nat", "POSTROUTING")
    );
    let (addresses, routes) = (interfaces::networks(), interfaces::routes());
    let routed =
        |range| routes.iter().any(|one| one.interface == INTERFACE && one.network == range);
    let chain = chain.unwrap_or_default();
    let parts = [
        (
            "its interface",
            addresses.iter().any(|(name, net)| name == INTERFACE && net.addr() == node.address)
                && interfaces::mtu(INTERFACE).is_none_or(|mtu| mtu == u32::from(node.mtu)),
        ),
        ("routes", node.ranges.iter().all(|&range| routed(range)) && has_table),
        ("routing rules", has_rules),
        ("addresses in its range for all pods", leases::are_within(node.pod_range)),
        (
            "NAT rules",
            // iptables words a rule in its own way, so they are counted and not compared.
            chain.lines().filter(|line| line.starts_with("-A")).count() == nat_rules(node).len()
                && jumps.is_some_and(|jumps| jumps.contains(&format!("-j {CHAIN}"))),
        ),
    ];
    parts.into_iter().filter(|(_, there)| !there).map(|(name, _)| name.into()).collect()
}

/// Takes away all that [`prepare_node`] and the built-in pod network make.
pub async fn remove_node() -> Result<()> {
    policy::remove().await?;
    for name in [INTERFACE, POD_BRIDGE].into_iter().filter(|name| interfaces::exists(name)) {
        ip(&format!("link delete {name}")).await?;
    }
    iptables::remove_chains(CHAIN).await
}

/// Pods reach the outside under the machine's address. The machine reaches a Service's remote pod
/// under its overlay address, although it chose another before kube-proxy redirected it. And the
/// other way round, for a Service that leads elsewhere or a host that only lies in their range.
fn nat_rules(node: &Tunnel) -> Vec<String> {
    let own = format!("! -s {}/32 -o {INTERFACE} -m addrtype --src-type LOCAL", node.address);
    let mut rules = Vec::new();
    if let Some(pods) = node.pod_range {
        rules.push(format!("-s {pods} -o {INTERFACE} -j RETURN"));
        rules.push(format!("-s {pods} ! -d {pods} -j MASQUERADE"));
    }
    rules.push(format!("{own} -j MASQUERADE"));
    let astray = format!("-s {}/32 ! -o {INTERFACE} -m addrtype ! --dst-type LOCAL", node.address);
    rules.push(format!("{astray} -m conntrack --ctstate DNAT -j MASQUERADE"));
    rules.extend(node.services.map(|range| format!("{astray} -d {range} -j MASQUERADE")));
    rules
}

async fn masquerade(node: &Tunnel) -> Result<()> {
    let mut script = format!("*nat\n:{CHAIN} - [0:0]\n");
    script.extend(nat_rules(node).iter().map(|rule| format!("-A {CHAIN} {rule}\n")));
    let check = Command::new("iptables", ["-w", "-t", "nat", "-C", "POSTROUTING", "-j", CHAIN]);
    if check.answer().await.is_none() {
        script += &format!("-A POSTROUTING -j {CHAIN}\n");
    }
    iptables::apply("iptables", &(script + "COMMIT\n"), "cannot set the overlay's NAT rules").await
}
