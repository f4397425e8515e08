//! What containers need from the kernel: modules and sysctls.

use super::component::Component;
use super::inputs::{Built, Inputs};
use super::teardown::{Cleanup, RevertRule};
use crate::facts::{BRIDGE_FILTER, KERNEL_MODULES};
use crate::paths::{CONTAINERD_UNIT, IP_FORWARD, IPTABLES_UNIT, KUBELET_UNIT};
use crate::render::HEADER;
use crate::resource::{Id, Kind, Resource, Spec};

pub const MODULES: Component = Component {
    reverts: &[RevertRule {
        then: Some(|| Cleanup::BridgeFiltering),
        ..RevertRule::of(Kind::Module, BRIDGE_FILTER)
    }],
    ..Component::node("modules", modules)
};

pub const SYSCTLS: Component = Component::node("sysctls", sysctls);

/// kubelet runs with `protectKernelDefaults`, and exits if any but the last of these differs.
const VALUES: [(&str, &str); 7] = [
    ("kernel.keys.root_maxbytes", "25000000"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    (IP_FORWARD, "1"),
];

fn modules(inputs: &Inputs) -> Built {
    let at_boot = format!("{HEADER}{}\n", KERNEL_MODULES.join("\n"));
    let mut resources = vec![Resource::file("/etc/modules-load.d/containerd.conf", at_boot)];
    resources.extend(inputs.facts.missing_modules.iter().map(|name| {
        Resource::from(Spec::Module(name.clone()))
            .needs(Id::packages())
            .before(Id::unit(CONTAINERD_UNIT))
    }));
    Ok(resources)
}

fn sysctls(_: &Inputs) -> Built {
    let lines = VALUES.map(|(key, value)| format!("{key} = {value}\n"));
    // A boot must not switch forwarding on without the chains that limit it.
    let file = Resource::file("/etc/sysctl.d/99-nodeadm.conf", HEADER.to_owned() + &lines.concat())
        .needs(Id::new(Kind::Autostart, IPTABLES_UNIT));
    let mut resources = vec![file];
    resources.extend(VALUES.map(|(key, value)| {
        Resource::from(Spec::Sysctl { key: key.into(), value: value.into() })
            .before(Id::unit(KUBELET_UNIT))
    }));
    Ok(resources)
}
