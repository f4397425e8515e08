//! The plan of an uninstall: desire nothing.

use std::cmp::Reverse;

use crate::ledger::{Entry, Ledger, Origin};
use crate::paths::{self, AGENT_UNIT, CONTAINERD_UNIT};
use crate::plan::{Action, Change};
use crate::resource::{Id, Kind};

/// Other packages may have found other users, a firewall among them.
const OWN_PACKAGES: [&str; 2] = ["containerd", "containerd.io"];

/// Where in its root directory kubelet and storage drivers mount volumes.
pub const VOLUME_FOLDERS: [&str; 2] = ["pods", "plugins"];

/// A static pod's has no dashes.
pub fn is_pod_uid(name: &str) -> bool {
    matches!(name.len(), 32 | 36) && name.chars().all(|one| one == '-' || one.is_ascii_hexdigit())
}

/// For the names in kubelet's root directory.
pub fn is_kubelets_state(name: &str) -> bool {
    const KNOWN: [&str; 11] = [
        "plugins_registry",
        "device-plugins",
        "pod-resources",
        "image_manager",
        "actuated_pods_state",
        "allocated_pods_state",
        "cpu_manager_state",
        "dra_manager_state",
        "graceful_node_shutdown_state",
        "memory_manager_state",
        "pod_status_manager_state",
    ];
    KNOWN.contains(&name)
}

/// For the names in [`paths::STATE_DIR`], which may be a disk or a link to a shared directory.
/// `originals` has copies of the owner's files.
pub fn is_own_state(name: &str) -> bool {
    const KNOWN: [&str; 12] = [
        "cache",
        "flags.json",
        "identity",
        "spare",
        "ledger.json",
        "ledger.copy.json",
        "ledger.previous.json",
        "overlay.json",
        "pause.json",
        "proxy.json",
        "retired.json",
        "taints.json",
    ];
    KNOWN.contains(&name) || name.ends_with(".nodegraft-new")
}

/// What lets a boot finish the uninstall, and so goes last.
pub fn is_last(id: &Id) -> bool {
    [AGENT_UNIT, paths::AGENT, &paths::unit_file(AGENT_UNIT)].contains(&id.name.as_str())
}

fn is_runtime(id: &Id, entry: &Entry) -> bool {
    matches!(entry.component.as_str(), "containerd" | "containerd-service")
        || id.kind == Kind::Package
}

/// Whether containerd would leave the machine with us.
pub fn brought_runtime(ledger: &Ledger) -> bool {
    let has = |kind, name: &str| ledger.entries.contains_key(&Id::new(kind, name));
    let ran_before = ledger.entries.get(&Id::unit(CONTAINERD_UNIT)).is_some_and(ran_before);
    OWN_PACKAGES.iter().any(|name| has(Kind::Package, name))
        || (has(Kind::Archive, "containerd") && !ran_before)
}

fn ran_before(entry: &Entry) -> bool {
    matches!(entry.origin, Origin::Value { .. })
}

/// The ledger's entries in the order in which they are undone, one after the other.
pub fn plan(ledger: &Ledger, keep_runtime: bool) -> Vec<Change> {
    let rank = |id: &Id, entry: &Entry| {
        Some(match id.kind {
            _ if keep_runtime && is_runtime(id, entry) => return None,
            _ if entry.origin == Origin::Same => return None,
            Kind::Package if !OWN_PACKAGES.contains(&id.name.as_str()) => return None,
            Kind::Module if id.name != crate::facts::BRIDGE_FILTER => return None,
            Kind::Label | Kind::Packages | Kind::PackagedProgram => return None,
            Kind::Image => 0,
            Kind::Autostart => 1,
            // It starts again once its own files are back.
            Kind::Unit if id.name == CONTAINERD_UNIT && ran_before(entry) => 7,
            Kind::Unit => 2,
            Kind::Tunnel
            | Kind::FirewallPolicy
            | Kind::FirewallPort
            | Kind::FirewallTrust
            | Kind::SwapLines => 3,
            Kind::File => 4,
            Kind::Archive | Kind::Package | Kind::Account | Kind::Swap | Kind::Sysctl => 5,
            Kind::PackageSet | Kind::ModuleBlacklist | Kind::Module => 5,
            Kind::Directory => 6,
        })
    };
    let mut ranked: Vec<_> = (ledger.entries.iter())
        .filter_map(|(id, entry)| Some((rank(id, entry)?, id, entry)))
        .collect();
    ranked.sort_by_key(|&(rank, id, _)| (is_last(id), rank, Reverse(id)));
    let change = |(_, id, entry): (u8, &Id, &Entry)| {
        let (action, reason) = match (id.kind, &entry.origin) {
            (Kind::Unit, Origin::Value { .. }) if id.name == CONTAINERD_UNIT => {
                (Action::Restart, "with its earlier settings")
            }
            (Kind::Unit | Kind::Package | Kind::PackageSet, _) | (_, Origin::Absent) => {
                (Action::Remove, "nodegraft added it")
            }
            _ => (Action::Update, "back to what it was"),
        };
        Change { action, restarts: None, ..Change::removal(id, entry, reason) }
    };
    ranked.into_iter().map(change).collect()
}
