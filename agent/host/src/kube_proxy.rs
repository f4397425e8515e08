//! What kube-proxy's rules in the kernel say of its settings.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::iptables;
use crate::process::Command;

/// It opens NodePorts at the machine's addresses in these. `None` if it has no such rules.
pub async fn node_port_networks(node_ports: &BTreeSet<u16>) -> Option<Vec<Ipv4Net>> {
    let list = async |kind, name| {
        Command::new("nft", ["list", kind, "ip", "kube-proxy", name]).answer().await
    };
    match list("chain", "services").await {
        Some(chain) if chain.contains("@nodeport-ips") => {
            Some(in_nft_set(&list("set", "nodeport-ips").await?))
        }
        Some(chain) if chain.contains("nodeports") => Some(vec![Ipv4Net::default()]),
        _ => {
            let chain = iptables::rules("nat", "KUBE-SERVICES").await?;
            // In the IPVS mode that rule is for every address, and the virtual servers tell.
            if chain.lines().any(|rule| rule.ends_with("-j KUBE-NODE-PORT")) {
                let servers = std::fs::read_to_string("/proc/net/ip_vs").unwrap_or_default();
                return Some(in_virtual_servers(&servers, node_ports));
            }
            in_iptables_chain(&chain)
        }
    }
}

fn in_nft_set(listing: &str) -> Vec<Ipv4Net> {
    let words = listing.split([' ', ',', '\t', '\n']);
    words.filter_map(|word| word.parse::<Ipv4Addr>().ok()).map(Into::into).collect()
}

fn in_virtual_servers(listing: &str, node_ports: &BTreeSet<u16>) -> Vec<Ipv4Net> {
    let address = |line: &str| {
        let (address, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        let address = Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?);
        node_ports.contains(&u16::from_str_radix(port, 16).ok()?).then_some(address.into())
    };
    let virtual_servers = listing.lines().filter(|line| !line.trim_start().starts_with("->"));
    Vec::from_iter(BTreeSet::from_iter(virtual_servers.filter_map(address)))
}

fn in_iptables_chain(listing: &str) -> Option<Vec<Ipv4Net>> {
    let is_jump = |rule: &&str| rule.ends_with("-j KUBE-NODEPORTS");
    let destination = |rule: &str| match Vec::from_iter(rule.split(' '))[..] {
        [_, _, "-d", network, ..] => network.parse().ok(),
        _ => Some(Ipv4Net::default()),
    };
    let networks = Vec::from_iter(listing.lines().filter(is_jump).filter_map(destination));
    listing.lines().any(|rule| rule.starts_with("-A ")).then_some(networks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_ports_are_open_where_kube_proxy_has_them() {
        let only = |network: &str| vec![network.parse::<Ipv4Net>().unwrap()];
        let service = "-N KUBE-SERVICES\n-A KUBE-SERVICES -d 172.20.0.1/32 -p tcp -j KUBE-SVC-A\n";
        let with = |rule| in_iptables_chain(&format!("{service}-A KUBE-SERVICES {rule}\n"));
        assert_eq!(in_iptables_chain("-N KUBE-SERVICES\n"), None);
        assert_eq!(in_iptables_chain(service), Some(Vec::new()));
        let everywhere = "! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS";
        assert_eq!(with(everywhere), Some(only("0.0.0.0/0")));
        assert_eq!(with("-d 10.1.0.5/32 -j KUBE-NODEPORTS"), Some(only("10.1.0.5/32")));
        let set = "set nodeport-ips {\n\t\ttype ipv4_addr\n\t\telements = { 10.1.0.5 }\n\t}";
        assert_eq!(in_nft_set(set), only("10.1.0.5/32"));
        let servers = "Prot LocalAddress:Port Scheduler Flags\nTCP  0A010005:7530 rr\n  \
                       -> 0A020007:7530 Masq 1 0 0\nTCP  C0A80102:0050 rr\n";
        assert_eq!(in_virtual_servers(servers, &[30000].into()), only("10.1.0.5/32"));
    }
}
