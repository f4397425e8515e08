//! Root's part of the overlay: the interface, its routes and rules. Each call leaves what is
//! already right untouched, so traffic survives it.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::Path;

use ipnet::Ipv4Net;
use model::paths::{HUB_INTERFACE, INTERFACE, OVERLAY_ACCOUNT, POD_BRIDGE};
use model::{Problem, Result};

use crate::files::Explain;
use crate::process::Command;
use crate::{interfaces, kernel};

/// The routing table for the hub's networks, and the priority of the rules that lead there.
const TABLE: &str = "41641";
const PRIORITY: &str = "4164";

/// Refuses ranges that clash with a network that the machine already uses.
pub fn check_ranges(clash: impl Fn(Ipv4Net, bool) -> Option<Ipv4Net>) -> Result<()> {
    let (ours, theirs): (Vec<_>, Vec<_>) = interfaces::routes().into_iter().partition(|route| {
        [INTERFACE, POD_BRIDGE, HUB_INTERFACE].contains(&route.interface.as_str())
    });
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

async fn listing(words: &str) -> String {
    Command::new("ip", words.split(' ')).answer().await.unwrap_or_default()
}

/// Reads a network as `ip` prints it.
fn network(word: &str) -> Option<Ipv4Net> {
    let word = if word == "default" { "0.0.0.0/0" } else { word };
    word.parse().ok().or_else(|| word.parse::<Ipv4Addr>().ok().map(Into::into))
}

/// The machine's own connections into `ranges` come from `source`.
async fn interface(
    name: &str,
    owner: &str,
    mtu: u16,
    (address, source): (Ipv4Addr, Ipv4Addr),
    ranges: &[Ipv4Net],
) -> Result<()> {
    if !listing("-o link show").await.contains(&format!(": {name}:")) {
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

pub struct Node<'a> {
    pub address: Ipv4Addr,
    pub pod_range: Option<Ipv4Net>,
    pub ranges: &'a [Ipv4Net],
    pub gateway_networks: &'a [Ipv4Net],
    pub mtu: u16,
}

pub async fn prepare_node(node: &Node<'_>) -> Result<()> {
    interface(INTERFACE, OVERLAY_ACCOUNT, node.mtu, (node.address, node.address), node.ranges)
        .await?;
    tokio::try_join!(route_by_source(node), masquerade(node)).map(drop)
}

/// Only packets from overlay addresses take the tunnel to the hub's networks. The machine's own
/// connections there, the one to the hub among them, go the way they did before.
async fn route_by_source(node: &Node<'_>) -> Result<()> {
    for range in node.ranges {
        ip(&format!("route replace throw {range} table {TABLE}")).await?;
    }
    for network in node.gateway_networks {
        ip(&format!("route replace {network} dev {INTERFACE} table {TABLE}")).await?;
    }
    let routes = listing(&format!("-4 route show table {TABLE}")).await;
    for stale in routes.lines().filter_map(|line| line.split(' ').find_map(network)) {
        if !node.ranges.contains(&stale) && !node.gateway_networks.contains(&stale) {
            ip(&format!("route delete {stale} table {TABLE}")).await?;
        }
    }
    let rules = listing("-4 rule show").await;
    let ours = rules.lines().filter(|line| line.trim_end().ends_with(&format!("lookup {TABLE}")));
    let present: Vec<Ipv4Net> =
        ours.filter_map(|line| line.split_whitespace().find_map(network)).collect();
    // Other nodes' ranges count too: a NodePort's answer is routed while it has its pod's address.
    let wanted = node.ranges.to_vec();
    for (verb, these, unless) in [("add", &wanted, &present), ("delete", &present, &wanted)] {
        for source in these.iter().filter(|source| !unless.contains(source)) {
            ip(&format!("rule {verb} from {source} lookup {TABLE} priority {PRIORITY}")).await?;
        }
    }
    Ok(())
}

/// Pods reach the outside under the machine's address. The machine reaches a Service's remote pod
/// under its overlay address, although it chose another before kube-proxy redirected it.
async fn masquerade(node: &Node<'_>) -> Result<()> {
    const CHAIN: &str = "NODEGRAFT-POSTROUTING";
    let own = format!("! -s {}/32 -o {INTERFACE} -m addrtype --src-type LOCAL", node.address);
    let mut rules = Vec::new();
    if let Some(pods) = node.pod_range {
        rules.push(format!("-s {pods} -o {INTERFACE} -j RETURN"));
        rules.push(format!("-s {pods} ! -d {pods} -j MASQUERADE"));
    }
    rules.push(format!("{own} -j MASQUERADE"));
    let mut script = format!("*nat\n:{CHAIN} - [0:0]\n");
    script.extend(rules.iter().map(|rule| format!("-A {CHAIN} {rule}\n")));
    let check = Command::new("iptables", ["-w", "-t", "nat", "-C", "POSTROUTING", "-j", CHAIN]);
    if check.answer().await.is_none() {
        script += &format!("-A POSTROUTING -j {CHAIN}\n");
    }
    let run = Path::new("/run");
    let mut file = tempfile::NamedTempFile::new_in(run).or_explain("write in", run)?;
    writeln!(file, "{script}COMMIT").or_explain("write in", run)?;
    let restore =
        Command::new("iptables-restore", ["-w", "--noflush", &file.path().to_string_lossy()]);
    restore
        .run("cannot set the overlay's NAT rules", "Check that iptables works on this kernel.")
        .await
}
