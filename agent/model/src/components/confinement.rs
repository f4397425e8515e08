//! What AppArmor and SELinux need for pods to work.

use super::component::{Component, Reload, ServiceReader};
use super::inputs::{Built, Inputs};
use crate::paths::{self, KUBELET_UNIT};
use crate::render::HEADER;
use crate::resource::{Hook, Id, Resource};
use crate::runtime;

const PROFILE: &str = "/etc/apparmor.d/nodegraft-cri-containerd";

pub(super) const APPARMOR: Component = Component {
    readers: &[ServiceReader {
        path: PROFILE,
        unit: "apparmor.service",
        reload: Reload::Systemctl("reload"),
        // A reload unloads nothing.
        is_told_of_revert: false,
    }],
    ..Component::node("apparmor", profile)
};

/// On these kernels, containerd's own profile keeps the processes of `kubectl exec` from signalling.
fn profile(inputs: &Inputs) -> Built {
    inputs.wait_for_confirmed_agent()?;
    if !runtime::has_newer_apparmor(&inputs.facts) {
        return Ok(Vec::new());
    }
    let text = HEADER.to_owned() + include_str!("../../../../packaging/cri-containerd.apparmor");
    Ok(vec![Resource::file(PROFILE, text).needs(Id::packages()).before(Id::unit(KUBELET_UNIT))])
}

/// A file that we place has its directory's SELinux label, and the policy has another for these. Each
/// service gets its domain from its binary, and each new file its label from its directory.
pub(super) fn relabel() -> Hook {
    Hook::RestoreLabels(&[
        "/usr/local/bin/containerd",
        "/usr/local/bin/containerd-shim-runc-v2",
        "/usr/local/sbin/runc",
        paths::KUBELET,
        "/etc/containerd",
        paths::CONTAINERD_CONFIG,
        "/etc/kubernetes",
        paths::KUBELET_DIR,
        "/opt/cni",
        paths::CNI_BIN_DIR,
    ])
}
