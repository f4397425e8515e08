//! Opens a running firewall for kubelet, kube-proxy's health check, NodePorts and the overlay. It
//! never starts, reloads or tightens one.

use super::{Built, Inputs};
use crate::resource::Spec;

const PORTS: [&str; 3] = ["10250/tcp", "10256/tcp", "30000-32767/tcp"];

pub fn ports(inputs: &Inputs) -> Built {
    let Some(firewall) = inputs.facts.firewall else { return Ok(Vec::new()) };
    let tunnel = (!inputs.config()?.hubs.is_empty()).then_some("41641/udp");
    Ok(PORTS
        .into_iter()
        .chain(tunnel)
        .map(|ports| Spec::OpenPort { firewall, ports: ports.into() }.into())
        .collect())
}
