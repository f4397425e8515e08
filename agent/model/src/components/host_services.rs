//! Settings for the host's own services that would otherwise undo or block a node's work.

use super::component::{Component, Reload, ServiceReader};
use super::inputs::{Built, Inputs};
use crate::paths::{self, CONTAINERD_UNIT, KUBELET_UNIT, OVERLAY_UNIT};
use crate::render::HEADER;
use crate::resource::{Id, Resource, Spec};

pub const SETTINGS: Component = Component {
    readers: &[ServiceReader {
        path: paths::NETWORK_MANAGER_SETTINGS,
        unit: "NetworkManager.service",
        reload: Reload::Systemctl("reload"),
        is_told_of_revert: true,
    }],
    ..Component::node("neighbours", settings)
};

pub const FAPOLICYD: Component = Component {
    readers: &[ServiceReader {
        path: paths::FAPOLICYD_RULES,
        unit: "fapolicyd.service",
        // Its unit compiles the rules as it starts.
        reload: Reload::Systemctl("restart"),
        // It must go on allowing the binaries that are still at work, nodegraft among them.
        is_told_of_revert: false,
    }],
    ..Component::software("fapolicyd", allowed_binaries)
};

/// The overlay's, and those of Calico, Cilium, Flannel and the reference bridge.
const INTERFACES: [&str; 8] =
    ["graft*", "cali*", "tunl0", "vxlan*.calico", "cilium_*", "lxc_health", "flannel*", "cni0"];

/// What comes from no package, and so is not among the files that fapolicyd trusts.
const BINARIES: [&str; 8] = [
    paths::AGENT,
    paths::PREVIOUS_AGENT,
    paths::KUBELET,
    "/usr/local/bin/containerd",
    "/usr/local/bin/containerd-shim-runc-v2",
    "/usr/local/bin/ctr",
    "/usr/local/bin/kubectl",
    "/usr/local/sbin/runc",
];

fn settings(inputs: &Inputs) -> Built {
    let found = &inputs.facts.host_services;
    let mut resources = Vec::new();
    if found.networkd {
        // It would delete our rules and routes, and a CNI's, whenever it restarts.
        let text = "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n";
        let path = "/etc/systemd/networkd.conf.d/10-nodegraft.conf";
        resources.push(Resource::file(path, format!("{HEADER}{text}")));
    }
    if found.network_manager {
        let names = INTERFACES.map(|name| format!("interface-name:{name}")).join(";");
        let text = format!("{HEADER}[keyfile]\nunmanaged-devices+={names}\n");
        let file = Resource::file(paths::NETWORK_MANAGER_SETTINGS, text);
        resources.push(file.before(Id::unit(OVERLAY_UNIT)));
    }
    if found.cloud_setup {
        // Its rules send all that comes from the machine's address to the cloud's router.
        resources.extend(paths::CLOUD_SETUP_UNITS.map(mask));
    }
    if found.kubeadm {
        // It would start kubelet with kubeadm's files in place of ours.
        resources.push(mask(paths::KUBEADM_DROP_IN).restarts(KUBELET_UNIT));
    }
    Ok(resources)
}

fn mask(name: &str) -> Resource {
    Spec::Link { path: paths::unit_file(name), target: "/dev/null".into() }.into()
}

/// Comes before all else, since the reconcile itself runs these binaries.
fn allowed_binaries(inputs: &Inputs) -> Built {
    if !inputs.facts.host_services.fapolicyd {
        return Ok(Vec::new());
    }
    // A new binary is tried under a hidden name before it takes its place.
    let trials = [paths::AGENT, paths::KUBELET]
        .map(|path| path.replace("/bin/", "/bin/.") + paths::STAGED_SUFFIX);
    let binaries = BINARIES.into_iter().chain(trials.iter().map(String::as_str));
    let binaries = binaries.map(|path| format!("path={path}"));
    let folders = [paths::CNI_BIN_DIR, "/run/containerd"].map(|path| format!("dir={path}/"));
    let rules = binaries.chain(folders).map(|object| format!("allow perm=any all : {object}\n"));
    let file =
        Resource::file(paths::FAPOLICYD_RULES, HEADER.to_owned() + &rules.collect::<String>());
    Ok(vec![Resource { first: true, ..file.before(Id::unit(CONTAINERD_UNIT)) }])
}
