//! The overlay's source NAT, in an iptables chain of its own.

use model::Result;
use model::paths::INTERFACE;
use model::resource::{Snat, Tunnel};

use crate::iptables;
use crate::process::Command;

const CHAIN: &str = "NODEGRAFT-POSTROUTING";
const RANDOM_PORTS: &str = " --random-fully";

/// Pods reach the outside under the machine's address. The machine reaches a Service's remote pod
/// under its overlay address, although it chose another before kube-proxy redirected it. The
/// reverse holds for a Service that leads elsewhere, or a host that only lies in the Service CIDR.
fn rules(node: &Tunnel) -> Vec<String> {
    let address = node.address;
    let mut rules = Vec::new();
    if let Some(pods) = node.pod_cidr
        && node.snat != Snat::Disabled
    {
        let option = if node.snat == Snat::Random { RANDOM_PORTS } else { "" };
        rules.push(format!("-s {pods} -o {INTERFACE} -j RETURN"));
        rules.push(format!("-s {pods} ! -d {pods} -j MASQUERADE{option}"));
    }
    let into_tunnel = format!("! -s {address}/32 -o {INTERFACE} -m addrtype --src-type LOCAL");
    rules.push(format!("{into_tunnel} -j MASQUERADE"));
    let past_tunnel = format!("-s {address}/32 ! -o {INTERFACE} -m addrtype ! --dst-type LOCAL");
    rules.push(format!("{past_tunnel} -m conntrack --ctstate DNAT -j MASQUERADE"));
    rules.extend(node.services.map(|cidr| format!("{past_tunnel} -d {cidr} -j MASQUERADE")));
    rules
}

pub async fn is_in_place(node: &Tunnel) -> bool {
    let listings =
        tokio::join!(iptables::rules("nat", CHAIN), iptables::rules("nat", "POSTROUTING"));
    let (Some(chain), Some(postrouting)) = listings else { return false };
    // iptables words a rule in its own way, so they are counted and not compared.
    let count = chain.lines().filter(|line| line.starts_with("-A")).count();
    let wanted = rules(node);
    count == wanted.len()
        && chain.contains(RANDOM_PORTS) == wanted.concat().contains(RANDOM_PORTS)
        && postrouting.contains(&format!("-j {CHAIN}"))
}

pub async fn apply(node: &Tunnel) -> Result<()> {
    let mut script = format!("*nat\n:{CHAIN} - [0:0]\n");
    script.extend(rules(node).iter().map(|rule| format!("-A {CHAIN} {rule}\n")));
    let check = Command::new("iptables", ["-w", "-t", "nat", "-C", "POSTROUTING", "-j", CHAIN]);
    if check.answer().await.is_none() {
        script += &format!("-A POSTROUTING -j {CHAIN}\n");
    }
    iptables::apply("iptables", &(script + "COMMIT\n"), "cannot set the overlay's NAT rules").await
}

pub async fn remove() -> Result<()> {
    iptables::remove_chains(|name| name == CHAIN).await
}
