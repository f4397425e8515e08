//! The service that enforces NetworkPolicy, and keeps the host's own services off the overlay.

use std::net::{SocketAddr, SocketAddrV4};

use ipnet::{IpNet, Ipv4Net};

use super::builders::{package, service, unit_file};
use super::component::{Component, Prune};
use super::inputs::{Built, Inputs, Stop};
use super::teardown::{Cleanup, Residue, RevertRule, Stage, Teardown};
use super::tools::Tool;
use crate::config::{Config, MetricsListen};
use crate::firewall::allow::PortRange;
use crate::firewall::{FirewallSettings, Inherited};
use crate::node_class::{ClassField, ClassFields, NODE_GROUPS, NodeNetwork, POD_GROUPS};
use crate::paths::{self, FIREWALL_UNIT, KUBELET_UNIT, OVERLAY_SOCKET_UNIT, OVERLAY_UNIT};
use crate::pool::AllocationRequest;
use crate::resource::{Id, Kind, Package, Probe, Resource};
use crate::{kubelet, render};

pub(super) const SERVICE: Component = Component {
    prune: Prune::SettingsAndUnits,
    reverts: &[RevertRule {
        then: Some(|| Cleanup::Tables(&[paths::POLICY_TABLE, paths::POLICY_TABLE_COPY])),
        ..RevertRule::of(Kind::Unit, FIREWALL_UNIT)
    }],
    residue,
    state_files: &["firewall.json"],
    ..Component::node("firewall-service", resources)
};

impl Inputs {
    /// Only the parts whose key the configuration does not state.
    pub fn inherited_in_force(&self) -> Inherited {
        let mut inherited = self.inherited.clone();
        if let Some(config) = &self.config {
            if config.firewall.allow.is_some() || config.hubs.is_empty() {
                inherited.ssh_ports.clear();
                inherited.ssh_clients.clear();
            }
            let is_needed = |name: &String| config.class_fields.0.contains_key(name);
            inherited
                .ignored_fields
                .retain(|name| !config.states_ignored_fields && is_needed(name));
        }
        inherited
    }

    /// Those that are to take effect.
    pub fn class_fields(&self) -> ClassFields {
        let stated = self.config.as_ref().map(|config| config.class_fields.clone());
        stated.unwrap_or_default().without(&self.inherited_in_force().ignored_fields)
    }

    /// Before a hub has answered, the most that it could give the node.
    pub fn node_network(&self) -> NodeNetwork {
        match self.overlay() {
            Ok(None) => NodeNetwork::Routed,
            Ok(Some(overlay)) if overlay.tunnel.pod_cidr.is_none() => {
                NodeNetwork::OverlayWithOtherCni
            }
            _ => NodeNetwork::Builtin,
        }
    }

    /// At a first join it has the selectors of security groups too, for the hub to check.
    pub fn allocation_request(&self, config: &Config) -> AllocationRequest {
        let mut request = config.allocation_request(&self.facts);
        if let (Some(pool), true) = (&mut request.pool, self.first_join) {
            let fields = self.class_fields();
            pool.group_selectors =
                [NODE_GROUPS, POD_GROUPS].map(|name| (name.to_owned(), fields.terms(name))).into();
            pool.group_selectors.retain(|_, terms| !terms.is_empty());
        }
        request
    }

    /// `None` on a routed network, and until the inputs are whole.
    pub fn firewall_settings(&self) -> Option<FirewallSettings> {
        settings(self).ok().flatten()
    }

    /// Where to serve metrics, for a setting that may be ahead of these inputs. The overlay's address
    /// is used only by the inputs' own setting, for which the firewall keeps the LAN out.
    pub fn metrics_address(&self, stated: Option<MetricsListen>) -> Option<SocketAddr> {
        let listen = match stated? {
            MetricsListen::Overlay { .. } => self.config.as_ref()?.metrics?,
            address => address,
        };
        match listen {
            MetricsListen::Address(address) => Some(address),
            MetricsListen::Overlay { .. } => self.overlay_metrics().map(SocketAddr::V4),
        }
    }

    fn overlay_metrics(&self) -> Option<SocketAddrV4> {
        let MetricsListen::Overlay { port } = self.config.as_ref()?.metrics? else { return None };
        Some(SocketAddrV4::new(self.overlay.as_ref()?.tunnel.address, port))
    }
}

fn settings(inputs: &Inputs) -> Result<Option<FirewallSettings>, Stop> {
    let Some(overlay) = inputs.overlay()? else { return Ok(None) };
    let config = inputs.config()?;
    let cluster = inputs.cluster()?;
    let tunnel = overlay.tunnel.clone().toward(&cluster.connection);
    let class = inputs.class_fields();
    let inherited = inputs.inherited_in_force().ssh_rule(&tunnel.gateway_networks);
    let (cluster_dns, resolv_conf) = kubelet::resolvers(&inputs.facts, cluster, &config.kubelet);
    let read_only_port = config.kubelet.setting("read-only-port", "readOnlyPort");
    let read_only_port =
        read_only_port.and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    let metrics = inputs.metrics_address(config.metrics);
    let metrics = metrics.filter(|address| !address.ip().is_loopback());
    let is_shared_with_lan = |cidr: &Ipv4Net| {
        inputs.facts.default_address.is_some_and(|own| IpNet::V4(*cidr).contains(&own))
    };
    Ok(Some(FirewallSettings {
        pod_cidr: tunnel.pod_cidr,
        overlay_cidrs: tunnel.cidrs,
        other_pod_networks: inputs.other_pod_networks()?.unwrap_or_default(),
        gateway_networks: tunnel.gateway_networks,
        service_cidr: tunnel.services.filter(|cidr| !is_shared_with_lan(cidr)),
        lan_interfaces: inputs
            .facts
            .network
            .lan_interfaces
            .iter()
            .map(|lan| lan.name.clone())
            .collect(),
        kubelet_ports: [config.kubelet.port()]
            .into_iter()
            .chain(read_only_port)
            .map(PortRange::tcp)
            .collect(),
        metrics_port: metrics.map(|address| PortRange::tcp(address.port())),
        overlay_metrics: inputs.overlay_metrics(),
        cluster_dns,
        resolv_conf,
        allow: config.firewall.allow.iter().flatten().cloned().chain(inherited).collect(),
        node_groups: class.terms(NODE_GROUPS),
        pod_groups: class.terms(POD_GROUPS),
        pods_reach_metadata: config.firewall.pods_reach_metadata,
        default_deny: class.has(&ClassField::DefaultDeny),
        logs_denials: class.has(&ClassField::EventLogs),
        snat: class.snat(),
        has_autonomy: config.autonomy.is_some(),
    }))
}

fn resources(inputs: &Inputs) -> Built {
    inputs.wait_for_confirmed_agent()?;
    let Some(settings) = settings(inputs)? else { return Ok(Vec::new()) };
    let nftables = nftables(inputs);
    let settings =
        Resource::file(FirewallSettings::PATH, render::stored(FirewallSettings::FORMAT, &settings));
    let [running, at_boot] = service(FIREWALL_UNIT, true);
    let mut running =
        running.probed_by(Probe::FirewallSocket).needs(nftables.id()).needs(Id::file(paths::AGENT));
    if inputs.first_join {
        let later = [OVERLAY_SOCKET_UNIT, OVERLAY_UNIT, KUBELET_UNIT].map(Id::unit);
        running = later.into_iter().fold(running, Resource::before);
    }
    let running = super::firewall::earlier_trust().into_iter().fold(running, Resource::before);
    let unit =
        unit_file(FIREWALL_UNIT, include_str!("../../../../systemd/nodegraft-firewall.service"));
    Ok(vec![nftables, settings.restarts(FIREWALL_UNIT), unit, running, at_boot])
}

/// After the join it is installed by itself, so that a repository out of reach holds up no other repair.
fn nftables(inputs: &Inputs) -> Resource {
    let nftables = Tool::Nftables.spec(&inputs.facts.os);
    if inputs.first_join {
        return package(nftables);
    }
    package(Package { transaction: "nftables", ..nftables }).needs(Id::packages())
}

/// The tables stay until the tunnel has gone.
fn residue(_: &Teardown) -> Vec<Residue> {
    Stage::Disconnected
        .removes([Cleanup::Unit(FIREWALL_UNIT), Cleanup::Tree(paths::FIREWALL_DIR.into())])
}
