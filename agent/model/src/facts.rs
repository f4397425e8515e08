//! What detection finds on a machine before anything is planned.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::firewall::lan::LanInterface;
use crate::os::{Arch, Os, rpm_kernel};
use crate::{Digest, Version};

#[derive(Debug, Clone)]
pub struct Facts {
    pub os: Os,
    pub arch: Arch,
    pub kernel: String,
    /// Empty in an image that has not booted yet.
    pub machine_id: String,
    pub cpus: u64,
    pub memory_bytes: u64,
    /// The size of the root file system, where the mount table shows one.
    pub disk_bytes: Option<u64>,
    pub space: Vec<Space>,
    pub cgroup: Cgroup,
    pub systemd_running: bool,
    pub swap: Swap,
    pub firewall: Option<Firewall>,
    pub network: HostNetwork,
    pub fips: bool,
    pub apparmor: bool,
    /// Enforcing or permissive.
    pub selinux: bool,
    /// systemd-resolved answers on loopback, which pods cannot reach.
    pub resolver_stub: bool,
    /// Which of [`KERNEL_MODULES`] are neither loaded nor built in.
    pub missing_modules: Vec<String>,
    pub host_services: HostServices,
    pub nvidia: crate::nvidia::NvidiaFacts,
    pub addresses: Vec<IpAddr>,
    /// The address of the interface that has the default route, which kubelet picks unless told.
    pub default_address: Option<IpAddr>,
    pub containerd: Option<Containerd>,
    /// The text of containerd's main configuration file.
    pub containerd_config: Option<String>,
    /// nodegraft has not replaced that file yet.
    pub containerd_config_is_owners: bool,
    /// Path and text of the files that it imports while it is the owner's.
    pub containerd_imports: Vec<(String, String)>,
    /// Path and text of the host's own containerd settings, in the order in which they are merged.
    pub containerd_fragments: Vec<(String, String)>,
    /// The package manager knows Docker's repository from a file that is not ours.
    pub docker_repository: bool,
    /// The names of the files among the CNI configurations, in order.
    pub cni_files: Vec<String>,
    /// Our CNI configuration is there, and starts pods without the firewall, as release 0.1's does.
    pub pods_lack_firewall: bool,
    pub has_nft: bool,
    /// The text of the proxy's `caFile`, unless that is plain UTF-8. It is read with the resources.
    pub decoded_proxy_ca: Option<String>,
    /// kubelet has pods' directories here, whoever set it up.
    pub has_pods: bool,
    /// The provider ID in kubelet's configuration, if there is one at nodeadm's path.
    pub provider_id: Option<String>,
    /// nodegraft and its units belong to a package.
    pub packaged: bool,
    /// An `upgrade --agent` may still go back to the earlier binary.
    pub agent_is_unconfirmed: bool,
    /// The digest of the nodegraft that the machine is to have.
    pub agent: Digest,
}

impl Facts {
    /// Enterprise Linux 10 keeps some modules that a node needs in a package of their own. Without the
    /// running kernel's release in the name, dnf would fetch those of a newer kernel.
    pub fn extra_modules_package(&self) -> Option<String> {
        let is_stock_kernel = self.kernel.contains(".el");
        if !self.os.is_enterprise_linux() || self.os.release < 10 || !is_stock_kernel {
            return None;
        }
        let (name, release) = rpm_kernel(&self.kernel);
        Some(format!("{name}-modules-extra-{release}"))
    }
}

/// Whether containerd takes a file of this name for a pod network.
pub fn is_cni_config(name: &str) -> bool {
    [".conf", ".conflist", ".json"].iter().any(|ending| name.ends_with(ending))
}

pub const BRIDGE_FILTER: &str = "br_netfilter";
pub const KERNEL_MODULES: [&str; 2] = ["overlay", BRIDGE_FILTER];

/// The free space on the file system that holds, or will hold, `path`.
#[derive(Debug, Clone)]
pub struct Space {
    pub path: String,
    pub device: u64,
    pub free_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cgroup {
    V1,
    V2,
}

#[derive(Debug, Clone, Default)]
pub struct Swap {
    pub active: Vec<String>,
    /// fstab has a swap line, in force or disabled by us.
    pub in_fstab: bool,
    /// `swap.target` is masked.
    pub masked: bool,
}

/// The host's services that can interfere with a node, and whether the machine has each.
#[derive(Debug, Clone, Default)]
pub struct HostServices {
    pub networkd: bool,
    pub network_manager: bool,
    /// NetworkManager's nm-cloud-setup is enabled, or masked, and has no second address to look after.
    pub cloud_setup: bool,
    pub fapolicyd: bool,
    /// kubeadm's drop-in for kubelet is there, or masked.
    pub kubeadm: bool,
}

#[derive(Debug, Clone, Default)]
pub struct HostNetwork {
    pub lan_interfaces: Vec<LanInterface>,
    /// IPv4 forwarding was on before nodegraft came, or a file of the owner's switches it on.
    pub owner_forwards: bool,
    /// Docker has made `DROP` the policy of `FORWARD`, which it does only if it finds forwarding off.
    pub docker_drops_forwarding: bool,
    /// nodegraft has loaded [`BRIDGE_FILTER`], or is about to.
    pub bridge_filter_is_ours: bool,
    pub has_firewalld_files: bool,
    pub firewalld_has_policies: bool,
    /// The bridges of guests and containers that the machine had when it joined.
    pub earlier_bridges: Vec<String>,
}

/// A firewall that is running. One that is installed but stopped counts as none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Firewall {
    Ufw,
    Firewalld,
}

impl Firewall {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ufw => "ufw",
            Self::Firewalld => "firewalld",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Containerd {
    pub version: Version,
    pub has_runc: bool,
    pub has_unit: bool,
    /// Its unit's own file sets `LimitNOFILE`.
    pub limits_open_files: bool,
}
