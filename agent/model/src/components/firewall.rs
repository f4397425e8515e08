//! Opens a running firewall for kubelet, kube-proxy's health check, NodePorts, the overlay and the
//! pod network. It never starts, reloads or tightens one.

use super::component::{Component, Prune};
use super::inputs::{Built, Inputs};
use crate::facts::Firewall;
use crate::paths::{self, KUBELET_UNIT};
use crate::resource::{Id, Resource, Spec};

pub const PORTS: Component = Component::node("firewall", ports);

/// A component of its own, since only this port is closed when another replaces it.
pub const OVERLAY_PORT: Component = Component {
    prune: Prune::SettingsAndFirewallRules,
    ..Component::node("overlay-port", overlay_port)
};

pub const POD_FORWARDING: Component = Component {
    prune: Prune::SettingsAndFirewallRules,
    ..Component::node("pod-forwarding", forwarding)
};

const NODE_PORTS: [&str; 3] = ["10250/tcp", "10256/tcp", "30000-32767/tcp"];
/// By the name in the CNI's configuration file.
const VXLAN_PORTS: [(&str, &str); 2] = [("cilium", "8472/udp"), ("calico", "4789/udp")];

fn ports(inputs: &Inputs) -> Built {
    let forwarding =
        Resource::from(Spec::Forwarding).needs(Id::packages()).before(Id::unit(KUBELET_UNIT));
    let Some(firewall) = inputs.facts.firewall else { return Ok(vec![forwarding]) };
    let is_there = |cni| inputs.facts.cni_files.iter().any(|file| file.contains(cni));
    let vxlan = VXLAN_PORTS.into_iter().filter(|(cni, _)| is_there(*cni)).map(|(_, port)| port);
    Ok(NODE_PORTS
        .into_iter()
        .chain(vxlan)
        .map(|ports| Spec::OpenPort { firewall, ports: ports.into() }.into())
        .chain([forwarding])
        .collect())
}

fn overlay_port(inputs: &Inputs) -> Built {
    let config = inputs.config()?;
    if config.hubs.is_empty() {
        return Ok(Vec::new());
    }
    let open = |firewall| Spec::OpenPort { firewall, ports: format!("{}/udp", config.port) }.into();
    Ok(inputs.facts.firewall.map(open).into_iter().collect())
}

/// firewalld forwards only what comes from a zone that accepts everything.
fn forwarding(inputs: &Inputs) -> Built {
    if inputs.facts.firewall != Some(Firewall::Firewalld) {
        return Ok(Vec::new());
    }
    let tunnel = inputs.overlay()?.map(|overlay| &overlay.tunnel);
    let interface = |name| format!("interface={name}");
    let mut members = Vec::new();
    if tunnel.is_some() {
        members.push(interface(paths::INTERFACE));
    }
    if tunnel.is_some_and(|tunnel| tunnel.pod_cidr.is_some()) {
        members.push(interface(paths::POD_BRIDGE));
    } else {
        let networks = &inputs.cluster()?.connection.pod_networks;
        members.extend(networks.iter().map(|network| format!("source={network}")));
    }
    Ok(members.into_iter().map(|member| Spec::Trusted(member).into()).collect())
}
