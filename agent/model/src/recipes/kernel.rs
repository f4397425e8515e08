//! What containers need from the kernel: modules, sysctls and the tools that go with them.

use super::{Built, Inputs, package};
use crate::facts::KERNEL_MODULES;
use crate::os::PackageManager;
use crate::paths::{CONTAINERD_UNIT, KUBELET_UNIT};
use crate::render::HEADER;
use crate::resource::{Id, Resource, Spec};

/// kubelet runs with `protectKernelDefaults`, and exits if any but the last of these differs.
const SYSCTLS: [(&str, &str); 7] = [
    ("kernel.keys.root_maxbytes", "25000000"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("net.ipv4.ip_forward", "1"),
];

pub fn packages(inputs: &Inputs) -> Built {
    let facts = &inputs.facts;
    let apt = facts.os.package_manager() == PackageManager::Apt;
    let iptables = if apt || facts.os.release == 8 { "iptables" } else { "iptables-nft" };
    let mut packages = vec![package(iptables, Some("iptables")).before(Id::unit(KUBELET_UNIT))];
    if apt && facts.apparmor {
        packages
            .push(package("apparmor", Some("apparmor_parser")).before(Id::unit(CONTAINERD_UNIT)));
    }
    if !facts.missing_modules.is_empty() {
        packages.push(package("kmod", Some("modprobe")));
    }
    // Named with the running kernel's release, or dnf fetches modules for a newer kernel only. An
    // image build runs on another system's kernel, so there the join installs it.
    if facts.os.is_enterprise_linux() && facts.os.release >= 10 && facts.systemd_running {
        let stock = facts.kernel.contains(".el");
        packages
            .extend(stock.then(|| package(format!("kernel-modules-extra-{}", facts.kernel), None)));
    }
    Ok(packages)
}

pub fn modules(inputs: &Inputs) -> Built {
    let at_boot = format!("{HEADER}{}\n", KERNEL_MODULES.join("\n"));
    let mut resources = vec![Resource::file("/etc/modules-load.d/containerd.conf", at_boot)];
    resources.extend(inputs.facts.missing_modules.iter().map(|name| {
        Resource::from(Spec::Module(name.clone()))
            .needs(Id::packages())
            .before(Id::unit(CONTAINERD_UNIT))
    }));
    Ok(resources)
}

pub fn sysctls(_: &Inputs) -> Built {
    let lines = SYSCTLS.map(|(key, value)| format!("{key} = {value}\n"));
    let mut resources =
        vec![Resource::file("/etc/sysctl.d/99-nodeadm.conf", HEADER.to_owned() + &lines.concat())];
    resources.extend(SYSCTLS.map(|(key, value)| {
        Resource::from(Spec::Sysctl { key: key.into(), value: value.into() })
            .before(Id::unit(KUBELET_UNIT))
    }));
    Ok(resources)
}
