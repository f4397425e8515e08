//! The built-in pod network, which gives way to another CNI that takes the node over.

use ipnet::Ipv4Net;
use serde_json::json;

use super::builders::{package, service, unit_file};
use super::component::{Component, Prune};
use super::inputs::{Built, Inputs, Stop};
use super::teardown::{Cleanup, Residue, RevertRule, Stage, Teardown};
use super::tools::Tool;
use crate::facts::is_cni_config;
use crate::paths::{self, FIREWALL_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Kind, Package, Probe, Resource, Spec, Tunnel};
use crate::{Problem, render};

pub const LABEL: &str = "nodegraft.io/pod-network";
/// On a Node whose pods are under the rules that a hub has sent.
pub const ENFORCES_POLICY: &str = "nodegraft.io/network-policy";
pub const NETWORK: &str = "nodegraft";
pub const IPAM_DIR: &str = "/run/nodegraft-ipam";
const FILE: &str = "05-nodegraft.conflist";

pub(super) const BRIDGE: Component = Component {
    prune: Prune::SettingsAndUnits,
    reverts: &[RevertRule {
        then: Some(|| Cleanup::Tables(&[paths::POLICY_TABLE, paths::POLICY_TABLE_COPY])),
        ..RevertRule::of(Kind::Unit, FIREWALL_UNIT)
    }],
    residue,
    ..Component::node("pod-network", bridge)
};

pub fn config_path() -> String {
    format!("{}/{FILE}", paths::CNI_CONFIG_DIR)
}

/// A bridge with the node's pod CIDR. Traffic to other CIDRs follows the routes into the tunnel.
fn bridge(inputs: &Inputs) -> Built {
    let tunnel = inputs.overlay()?.map(|overlay| &overlay.tunnel);
    let Some(&Tunnel { pod_cidr: Some(cidr), mtu, .. }) = tunnel else {
        return Ok(Vec::new());
    };
    if let Some(problem) = takeover(&inputs.facts.cni_files) {
        return Err(if inputs.first_join {
            Stop::Refused(problem)
        } else {
            Stop::Contested(problem)
        });
    }
    let facts = &inputs.facts;
    if inputs.first_join || !facts.pods_lack_firewall {
        let mut resources = firewall(inputs);
        resources.push(config_file(paths::CNI_PLUGIN_NAME, cidr, mtu));
        return Ok(resources);
    }

    // The node is from release 0.1. Its pods go on starting as they do until the plugin can work, and
    // until no rollback can take that away again.
    Ok(if facts.agent_is_unconfirmed {
        vec![config_file("bridge", cidr, mtu)]
    } else if !facts.has_nft {
        vec![nftables(inputs), config_file("bridge", cidr, mtu)]
    } else {
        let mut resources = firewall(inputs);
        let file = config_file(paths::CNI_PLUGIN_NAME, cidr, mtu);
        resources.push(resources.iter().map(Resource::id).fold(file, Resource::needs));
        resources
    })
}

fn config_file(plugin: &str, cidr: Ipv4Net, mtu: u16) -> Resource {
    let network = json!({
        "cniVersion": "1.0.0",
        "name": NETWORK,
        "plugins": [
            {
                "type": plugin,
                "bridge": paths::POD_BRIDGE,
                "isDefaultGateway": true,
                "hairpinMode": true,
                "forceAddress": true,
                "mtu": mtu,
                "ipam": {"type": "host-local", "ranges": [[{"subnet": cidr}]], "dataDir": IPAM_DIR},
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    Resource::file(config_path(), render::json(&network)).before(Id::unit(paths::CONTAINERD_UNIT))
}

/// After the join it is installed by itself, so that a repository out of reach holds up no other repair.
fn nftables(inputs: &Inputs) -> Resource {
    let nftables = Tool::Nftables.spec(&inputs.facts.os);
    if inputs.first_join {
        return package(nftables);
    }
    package(Package { transaction: "nftables", ..nftables }).needs(Id::packages())
}

/// The service that enforces NetworkPolicy, and the CNI plugin that holds a new pod until it does.
fn firewall(inputs: &Inputs) -> Vec<Resource> {
    let nftables = nftables(inputs);
    let mut plugin = Resource::from(Spec::Link {
        path: format!("{}/{}", paths::CNI_BIN_DIR, paths::CNI_PLUGIN_NAME),
        target: paths::AGENT.into(),
    });
    let [running, at_boot] = service(FIREWALL_UNIT, true);
    let mut running =
        running.probed_by(Probe::FirewallSocket).needs(nftables.id()).needs(Id::file(paths::AGENT));
    if inputs.first_join {
        running = running.before(Id::unit(KUBELET_UNIT));
        plugin = plugin.before(Id::unit(KUBELET_UNIT));
    }
    let unit = include_str!("../../../../systemd/nodegraft-firewall.service");
    vec![nftables, plugin, unit_file(FIREWALL_UNIT, unit), running, at_boot]
}

fn residue(_: &Teardown) -> Vec<Residue> {
    Stage::Disconnected.removes([
        Cleanup::Unit(FIREWALL_UNIT),
        Cleanup::Tree(paths::FIREWALL_DIR.into()),
        Cleanup::Tree(IPAM_DIR.into()),
    ])
}

/// containerd uses the first file by name, and Cilium renames all that are not its own. Multus only
/// calls the next one.
fn takeover(files: &[String]) -> Option<Problem> {
    let ours = |name: &str| name.starts_with(FILE);
    let renamed = files.iter().any(|name| ours(name)) && !files.iter().any(|name| name == FILE);
    let others = files.iter().filter(|name| is_cni_config(name) && !ours(name));
    let theirs = others.filter(|name| !name.contains("multus")).min()?;
    (renamed || theirs.as_str() < FILE).then(|| {
        Problem::new(
            "another CNI has taken this node's pod network",
            format!("{}/{theirs} is in force, and nodegraft leaves it so", paths::CNI_CONFIG_DIR),
            format!(
                "Keep that CNI's DaemonSet off the nodes labelled {LABEL}=builtin with a NotIn node affinity, \
                 delete its file and recreate this node's pods. To use that CNI, set the hub's podNetwork to external."
            ),
        )
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_file_that_displaces_ours_is_a_takeover() {
        for (files, taken) in [
            ("05-cilium.conflist", true),
            ("05-nodegraft.conflist.bak 10-other.conf", true),
            ("05-nodegraft.conflist.cilium_bak", false),
            ("05-nodegraft.conflist 10-calico.conflist", false),
            ("10-calico.conflist", false),
            ("00-multus.conf 00-notes.txt 05-nodegraft.conflist", false),
        ] {
            let names: Vec<_> = files.split(' ').map(String::from).collect();
            assert_eq!(super::takeover(&names).is_some(), taken, "{files}");
        }
    }
}
