//! The built-in pod network, which gives way to another CNI that takes the node over.

use ipnet::Ipv4Net;
use serde_json::json;

use super::component::Component;
use super::inputs::{Built, Inputs, Stop};
use super::teardown::{Cleanup, Residue, Stage, Teardown};
use crate::facts::is_cni_config;
use crate::paths::{self, FIREWALL_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Kind, Resource, Spec, Tunnel};
use crate::{Problem, render};

pub const LABEL: &str = "nodegraft.io/pod-network";
/// On a Node whose pods are under the rules that a hub has sent.
pub const ENFORCES_POLICY: &str = "nodegraft.io/network-policy";
/// On a Node whose class cuts off the pods that no policy selects.
pub const DEFAULT_DENY: &str = "nodegraft.io/default-deny";
/// On a Node whose pods are also under security groups.
pub const HAS_POD_GROUPS: &str = "nodegraft.io/pod-security-groups";
pub const NETWORK: &str = "nodegraft";
pub const IPAM_DIR: &str = "/run/nodegraft-ipam";
/// Where the container runtime keeps each call of the CNI, to repeat it when the pod ends.
pub const CNI_CACHE: &str = "/var/lib/cni/results";
/// AWS chooses the plugins' release, and those before 1.0 know no later specification.
pub const CNI_VERSION: &str = "0.4.0";
const FILE: &str = "05-nodegraft.conflist";

pub(super) const BRIDGE: Component =
    Component { residue, ..Component::node("pod-network", bridge) };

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
    let plugin = Resource::from(Spec::Link {
        path: format!("{}/{}", paths::CNI_BIN_DIR, paths::CNI_PLUGIN_NAME),
        target: paths::AGENT.into(),
    });
    let file = config_file(paths::CNI_PLUGIN_NAME, CNI_VERSION, cidr, mtu);
    if inputs.first_join {
        return Ok(vec![plugin.before(Id::unit(KUBELET_UNIT)), file]);
    }
    if !facts.pods_lack_firewall {
        return Ok(vec![plugin, file]);
    }

    // The node is from release 0.1. Its pods go on starting as they do until the plugin can work, and
    // until no rollback can take that away again.
    if facts.agent_is_unconfirmed || !facts.has_nft {
        return Ok(vec![config_file("bridge", "1.0.0", cidr, mtu)]);
    }
    let needs = [plugin.id(), Id::unit(FIREWALL_UNIT), Id::new(Kind::Autostart, FIREWALL_UNIT)];
    Ok(vec![plugin, needs.into_iter().fold(file, Resource::needs)])
}

fn config_file(plugin: &str, version: &str, cidr: Ipv4Net, mtu: u16) -> Resource {
    let network = json!({
        "cniVersion": version,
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

fn residue(_: &Teardown) -> Vec<Residue> {
    Stage::Disconnected.removes([Cleanup::Tree(IPAM_DIR.into())])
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
