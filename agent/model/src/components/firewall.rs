//! Lets the node's traffic through a running ufw or firewalld. It never starts or tightens one.

use super::component::{Component, Reload, ServiceReader};
use super::inputs::{Built, Inputs, Stop};
use crate::Problem;
use crate::facts::Firewall;
use crate::firewall::allow::{PortRange, Transport};
use crate::paths::{
    self, FIREWALL_UNIT, FIREWALLD_POLICY, FIREWALLD_ZONE, KUBELET_UNIT, OVERLAY_UNIT,
};
use crate::resource::{Id, Kind, Resource, Spec};

pub const PORTS: Component = Component::node("firewall", ports);

/// Release 0.1 has entered the overlay's port under this name, and that entry is to go.
pub const EARLIER_OVERLAY_PORT: Component =
    Component::node("overlay-port", |inputs| wait_for_service(inputs).map(|()| Vec::new()));

pub const FIREWALLD: Component = Component {
    readers: &[firewalld_reads(FIREWALLD_ZONE), firewalld_reads(FIREWALLD_POLICY)],
    ..Component::node("pod-forwarding", firewalld)
};

const KUBE_PROXY_HEALTH: PortRange = PortRange::tcp(10256);
const NODE_PORTS: PortRange = PortRange { transport: Transport::Tcp, first: 30000, last: 32767 };
const OWN_INTERFACES: [&str; 2] = [paths::INTERFACE, paths::POD_BRIDGE];
const XML_HEADER: &str = "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n\
    <!-- Written by nodegraft, which overwrites edits to this file. -->\n";

const fn firewalld_reads(path: &'static str) -> ServiceReader {
    ServiceReader {
        path,
        unit: "firewalld.service",
        reload: Reload::Firewalld,
        is_told_of_revert: true,
    }
}

/// The rule that release 0.1 has for these ports.
fn earlier_rule(firewall: Firewall, ports: PortRange) -> Id {
    Id::new(Kind::FirewallPort, format!("{}/{ports}", firewall.name()))
}

/// That rule goes afterwards, unless the firewall takes the two for one.
fn open(firewall: Firewall, ports: PortRange) -> Resource {
    let rule = Resource::from(Spec::OpenPort { firewall, ports });
    match firewall {
        Firewall::Ufw => rule.needs(earlier_rule(firewall, ports)),
        Firewall::Firewalld => rule.before(earlier_rule(firewall, ports)),
    }
}

/// What release 0.1 has opened for an overlay node's pods, and must stay until the firewall's service runs.
pub(super) fn earlier_trust() -> [Id; 2] {
    OWN_INTERFACES.map(|name| Id::new(Kind::FirewallTrust, format!("interface={name}")))
}

/// And what it has opened for kubelet, which must stay until our chains are there.
pub(super) fn earlier_kubelet_rule() -> Id {
    earlier_rule(Firewall::Ufw, PortRange::tcp(paths::KUBELET_PORT))
}

/// The rules of release 0.1 stay until the firewall's service can take over from them.
fn wait_for_service(inputs: &Inputs) -> Result<(), Stop> {
    inputs.wait_for_confirmed_agent()?;
    if inputs.overlay()?.is_some() && !inputs.first_join && !inputs.facts.has_nft {
        return Err(Stop::Waiting("the package nftables"));
    }
    Ok(())
}

/// On the overlay, all but the tunnel's own port are reached through the tunnel alone.
fn ports(inputs: &Inputs) -> Built {
    wait_for_service(inputs)?;
    let Some(firewall) = inputs.facts.firewall else { return Ok(Vec::new()) };
    let ports = match inputs.overlay()? {
        Some(_) => vec![PortRange::udp(inputs.config()?.port)],
        None => [inputs.routed_ports()?, vec![KUBE_PROXY_HEALTH, NODE_PORTS]].concat(),
    };
    Ok(ports.into_iter().map(|ports| open(firewall, ports)).collect())
}

/// firewalld has a table of its own, where our iptables chains count for nothing. Its files stay
/// while it is stopped, so that its next start cuts nothing off.
fn firewalld(inputs: &Inputs) -> Built {
    wait_for_service(inputs)?;
    if inputs.facts.firewall != Some(Firewall::Firewalld)
        && !inputs.facts.network.has_firewalld_files
    {
        return Ok(Vec::new());
    }
    let mut files = Vec::new();
    if inputs.overlay()?.is_some() {
        files.push(zone());
    }
    let networks = inputs.other_pod_networks()?.unwrap_or_default();
    if !networks.is_empty() {
        if !inputs.facts.network.firewalld_has_policies {
            let problem = Problem::new(
                "this firewalld cannot let only the pods' traffic through",
                "it is older than 0.9, and has no policies",
                "Upgrade firewalld.",
            );
            return Err(if inputs.first_join {
                Stop::Refused(problem)
            } else {
                Stop::Contested(problem)
            });
        }
        let rule = |side, network| {
            format!("  <rule family=\"ipv4\"><{side} address=\"{network}\"/><accept/></rule>\n")
        };
        let rules =
            networks.iter().map(|network| rule("source", network) + &rule("destination", network));
        // Between any two zones, which leaves out the host itself.
        let text = format!(
            "{XML_HEADER}<policy target=\"CONTINUE\" priority=\"32000\">\n  \
             <ingress-zone name=\"ANY\"/>\n  <egress-zone name=\"ANY\"/>\n{}</policy>\n",
            String::from_iter(rules)
        );
        let earlier = inputs.cluster()?.connection.pod_networks.iter();
        let earlier =
            earlier.map(|network| Id::new(Kind::FirewallTrust, format!("source={network}")));
        files.push(earlier.fold(Resource::file(FIREWALLD_POLICY, text), Resource::before));
    }
    // A reload may flush iptables.
    let before_chains = |file: Resource| file.before(Id::chains()).before(Id::unit(KUBELET_UNIT));
    Ok(files.into_iter().map(before_chains).collect())
}

/// It leaves what comes in by our interfaces to the firewall's service, which must therefore run.
fn zone() -> Resource {
    let members =
        String::from_iter(OWN_INTERFACES.map(|name| format!("  <interface name=\"{name}\"/>\n")));
    let text = format!(
        "{XML_HEADER}<zone target=\"ACCEPT\">\n  <short>nodegraft</short>\n{members}</zone>\n"
    );
    // An interface can be in one zone only, and release 0.1 has put them in another.
    let file =
        Resource::file(FIREWALLD_ZONE, text).needs(Id::unit(FIREWALL_UNIT)).restarts(OVERLAY_UNIT);
    earlier_trust().into_iter().fold(file, Resource::needs)
}
