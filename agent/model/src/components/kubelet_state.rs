//! What kubelet keeps on the disk for itself.

use std::path::{Path, PathBuf};

use crate::config::Kubelet;
use crate::paths;
use crate::state_file::{Format, NeededBy, RebuildableState};

/// What it keeps in its root directory, apart from its pods.
const NAMES: [&str; 11] = [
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

/// That includes the torn files that repair has set aside.
pub(super) fn is_kubelets(name: &str) -> bool {
    NAMES.contains(&name.strip_suffix(paths::TORN_SUFFIX).unwrap_or(name))
}

/// The client certificate is not among them, since kubelet cannot get another by itself.
pub(super) fn rebuildable(root: &Path, kubelet: &Kubelet) -> Vec<RebuildableState> {
    let has_policy = |flag, key| {
        kubelet.setting(flag, key).is_some_and(|policy| !policy.eq_ignore_ascii_case("none"))
    };
    let checkpoint = |name: &str, is_in_use: bool| {
        let needed_by = if is_in_use { NeededBy::RunningPods } else { NeededBy::Nobody };
        RebuildableState::of_files(vec![(root.join(name), Format::Json)], needed_by)
    };
    let pki =
        kubelet.flag("cert-dir").map_or(Path::new(paths::KUBELET_DIR).join("pki"), PathBuf::from);
    let pem = |files: &[(&str, Format)]| {
        let files = files.iter().map(|(name, format)| (pki.join(name), *format));
        RebuildableState::of_files(files.collect(), NeededBy::Nobody)
    };
    let mut states = vec![
        checkpoint("cpu_manager_state", has_policy("cpu-manager-policy", "cpuManagerPolicy")),
        checkpoint(
            "memory_manager_state",
            has_policy("memory-manager-policy", "memoryManagerPolicy"),
        ),
        checkpoint("dra_manager_state", true),
        checkpoint("actuated_pods_state", true),
        checkpoint("allocated_pods_state", true),
        checkpoint("pod_status_manager_state", true),
        pem(&[("kubelet-server-current.pem", Format::Key)]),
    ];
    // kubelet signs this one itself, unless it is told to use the owner's.
    if kubelet.setting("tls-cert-file", "tlsCertFile").is_none() {
        states.push(pem(&[("kubelet.crt", Format::Certificate), ("kubelet.key", Format::Key)]));
    }
    states
}
