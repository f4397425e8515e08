//! What a node needs from its distribution.

use super::builders::package;
use super::component::Component;
use super::inputs::Inputs;
use crate::ledger::Goal;
use crate::os::{Os, PackageManager};
use crate::paths::{CONTAINERD_UNIT, KUBELET_UNIT};
use crate::resource::{Id, Package, Resource, Spec};
use crate::runtime::Source;

pub const PACKAGES: Component =
    Component::software("host-packages", |inputs| Ok(for_this_machine(inputs)));

#[derive(Debug, Clone, Copy)]
pub enum Tool {
    Iptables,
    Nftables,
    Modprobe,
    /// AppArmor's parser, or SELinux's policy for containers.
    Confinement,
}

impl Tool {
    pub const ALL: [Self; 4] = [Self::Iptables, Self::Nftables, Self::Modprobe, Self::Confinement];

    /// Its package, and the binary whose presence makes that unnecessary.
    pub fn package(self, os: &Os) -> (&'static str, Option<&'static str>) {
        match (self, os.package_manager()) {
            (Self::Iptables, PackageManager::Dnf) if os.release > 8 => {
                ("iptables-nft", Some("iptables"))
            }
            (Self::Iptables, _) => ("iptables", Some("iptables")),
            (Self::Nftables, _) => ("nftables", Some("nft")),
            (Self::Modprobe, _) => ("kmod", Some("modprobe")),
            (Self::Confinement, PackageManager::Apt) => ("apparmor", Some("apparmor_parser")),
            (Self::Confinement, PackageManager::Dnf) => ("container-selinux", None),
        }
    }

    pub(super) fn spec(self, os: &Os) -> Package {
        let (name, unless_binary) = self.package(os);
        Package { unless_binary, ..Package::new(name) }
    }

    pub(super) fn resource(self, os: &Os) -> Resource {
        package(self.spec(os))
    }
}

/// What a join will ask of the machine's own repositories, as far as the configuration tells.
pub fn required_packages(inputs: &Inputs) -> Vec<Package> {
    let mut all = Vec::new();
    for resource in for_this_machine(inputs) {
        if let Spec::Packages(packages) = resource.spec {
            all.extend(packages);
        }
    }
    let Some(config) = &inputs.config else { return all };
    if !config.hubs.is_empty() {
        all.push(Tool::Nftables.spec(&inputs.facts.os));
    }
    if config.containerd.source == Some(Source::Distro) && inputs.facts.containerd.is_none() {
        all.push(Package::new("containerd"));
    }
    all
}

fn for_this_machine(inputs: &Inputs) -> Vec<Resource> {
    let facts = &inputs.facts;
    let os = &facts.os;
    let mut packages = vec![Tool::Iptables.resource(os).before(Id::unit(KUBELET_UNIT))];
    // Only the overlay needs it, and an image cannot know whether it will join one.
    if inputs.goal == Goal::Installed {
        packages.push(Tool::Nftables.resource(os));
    }
    let confines = match os.package_manager() {
        PackageManager::Apt => facts.apparmor,
        PackageManager::Dnf => facts.selinux,
    };
    if confines {
        packages.push(Tool::Confinement.resource(os).before(Id::unit(CONTAINERD_UNIT)));
    }
    if !facts.missing_modules.is_empty() {
        packages.push(Tool::Modprobe.resource(os));
    }
    // An image build runs on another system's kernel, so there the join installs it.
    if facts.systemd_running {
        packages.extend(facts.extra_modules_package().map(|name| package(Package::new(name))));
    }
    packages
}
