//! The table that holds each pod to its own addresses, with or without policies. A pod may write any
//! frame that it likes, and the IP table trusts the addresses in it.

use super::endpoint::Endpoint;
use super::syntax::{base_chain, braced, chain};
use crate::policy::Direction;
use crate::rules::{Access, Rules};

/// Before br_netfilter hands a frame to the IP hooks, at -1 and 0.
const PRIORITY: i32 = -200;

pub fn table(rules: &Rules, endpoints: &[Endpoint]) -> String {
    let mut body = String::new();
    for endpoint in endpoints {
        body += &sent_by(endpoint);
        body += &received_by(endpoint, rules);
    }
    let to_chain = |field: &str, prefix: &str| {
        let verdicts = endpoints.iter().map(|Endpoint { interface, address, .. }| {
            format!("\"{interface}\" : goto {prefix}-{address}")
        });
        braced(verdicts).map(|verdicts| format!("{field} vmap {verdicts}"))
    };
    body += &base_chain("from-pods", "prerouting", PRIORITY, to_chain("iifname", "sent-by"));
    body += &base_chain("to-pods", "forward", PRIORITY, to_chain("oifname", "received-by"));

    // A frame for one of these addresses skips prerouting, and the bridge still learns its source.
    let ports = braced(endpoints.iter().map(|endpoint| format!("\"{}\"", endpoint.interface)));
    let link_local = ports.map(|ports| {
        format!("ether daddr & ff:ff:ff:ff:ff:f0 == 01:80:c2:00:00:00 iifname {ports} drop")
    });
    body + &base_chain("link-local", "input", PRIORITY, link_local)
}

/// IPv6 and tagged frames would pass by the IP table.
fn sent_by(Endpoint { address, mac, .. }: &Endpoint) -> String {
    let rules = [
        format!("ether saddr != {mac} drop"),
        "ether type != { ip, arp } drop".into(),
        format!("ip saddr {address} accept"),
        format!("arp saddr ip {address} arp saddr ether {mac} accept"),
        "drop".into(),
    ];
    chain(&format!("sent-by-{address}"), rules)
}

/// The IP table goes by the destination address. A frame that reaches the pod under another one, as a
/// broadcast does, has not been judged by that pod's policies.
fn received_by(Endpoint { pod, address, .. }: &Endpoint, rules: &Rules) -> String {
    let mut lines = vec![format!("ip daddr {address} accept"), "ether type arp accept".into()];
    if rules.access(pod, *address, Direction::Ingress) == Access::Open {
        lines.push("ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 accept".into());
    }
    lines.push("drop".into());
    chain(&format!("received-by-{address}"), lines)
}
