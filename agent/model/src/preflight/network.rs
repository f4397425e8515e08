//! kubelet's ports, and the cluster's Service CIDR.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use crate::config::Kubelet;
use crate::facts::Facts;
use crate::{Problem, Result, cidr, paths};

/// A process that listens on a TCP port.
#[derive(Debug, Clone)]
pub struct PortHolder {
    pub address: SocketAddr,
    /// Its name and ID. `None` if it is outside our view.
    pub process: Option<(String, i32)>,
    pub unit: Option<String>,
}

/// Where kubelet will listen, each with the key that moves the port.
pub fn kubelet_ports(kubelet: &Kubelet) -> Vec<(SocketAddr, &'static str)> {
    let address = |flag, key, default: Ipv4Addr| {
        let stated = kubelet.setting(flag, key).and_then(|text| text.parse().ok());
        stated.unwrap_or(IpAddr::from(default))
    };
    let port = |flag, key, default: u16| {
        kubelet.setting(flag, key).and_then(|text| text.parse().ok()).unwrap_or(default)
    };
    let main = address("address", "address", Ipv4Addr::UNSPECIFIED);
    let health = address("healthz-bind-address", "healthzBindAddress", Ipv4Addr::LOCALHOST);
    let all = [
        (main, kubelet.port(), "port"),
        (main, port("read-only-port", "readOnlyPort", 0), "readOnlyPort"),
        (health, port("healthz-port", "healthzPort", paths::KUBELET_HEALTH_PORT), "healthzPort"),
    ];
    let used = all.into_iter().filter(|(_, port, _)| *port != 0);
    used.map(|(address, port, key)| (SocketAddr::new(address, port), key)).collect()
}

/// A join restarts the kubelet that is there, so that one is in nobody's way.
pub(super) fn port_refusals(holders: &[PortHolder], kubelet: &Kubelet) -> Vec<Problem> {
    let refusal = |(wanted, key): (SocketAddr, &str)| {
        let mut others =
            holders.iter().filter(|holder| holder.unit.as_deref() != Some(paths::KUBELET_UNIT));
        let holder = others.find(|holder| clash(holder.address, wanted))?;
        let process = match &holder.process {
            Some((name, id)) => format!("{name} (process {id})"),
            None => "another process".into(),
        };
        let unit = holder.unit.as_ref().map(|unit| format!(" of {unit}")).unwrap_or_default();
        Some(Problem::new(
            format!("kubelet cannot listen on TCP port {}", wanted.port()),
            format!("{process}{unit} has it"),
            format!(
                "Stop and disable that. If it is another Kubernetes, uninstall it. Or set spec.kubelet.config.{key}."
            ),
        ))
    };
    kubelet_ports(kubelet).into_iter().filter_map(refusal).collect()
}

fn clash(one: SocketAddr, other: SocketAddr) -> bool {
    let share_address =
        one.ip().is_unspecified() || other.ip().is_unspecified() || one.ip() == other.ip();
    one.port() == other.port() && share_address
}

/// The machine's neighbours, and its gateway, would share their addresses with Services.
pub fn outside_service_cidr(service_cidr: IpNet, facts: &Facts) -> Result<()> {
    let Some(address) = facts.default_address.filter(|own| service_cidr.contains(own)) else {
        return Ok(());
    };
    Err(Problem::new(
        format!("this machine's LAN is inside the cluster's Service CIDR {service_cidr}"),
        format!("its address is {address}, and calls to its neighbours would go to Services"),
        "Move the machine to another network. To join all the same, add --skip preflight.",
    ))
}

/// `networks` are the machine's addresses, each with its interface.
pub fn service_cidr_overlap(service_cidr: IpNet, networks: &[(String, IpNet)]) -> Option<Problem> {
    // kube-proxy's IPVS mode and DNS caches put single Service addresses on the machine.
    let mut shared = networks.iter().filter(|(_, net)| net.prefix_len() < net.max_prefix_len());
    let (interface, network) = shared.find(|(_, net)| cidr::overlap(*net, service_cidr))?;
    Some(Problem::new(
        format!("the cluster's Service CIDR {service_cidr} overlaps a network of this machine"),
        format!("{interface} is on {}, where a host may have a Service's address", network.trunc()),
        "Renumber that network, or keep its hosts outside the Service CIDR.",
    ))
}
