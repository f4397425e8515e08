//! Paths and names on the node that more than one part of nodegraft knows.

pub const AGENT: &str = "/usr/bin/nodegraft";
/// Exists only while a new nodegraft has not passed its health gate.
pub const PREVIOUS_AGENT: &str = "/usr/bin/nodegraft.previous";
pub const CONFIG: &str = "/etc/nodegraft/config.yaml";
pub const STATE_DIR: &str = "/var/lib/nodegraft";
pub const IDENTITY_DIR: &str = "/var/lib/nodegraft/identity";
pub const COPY_MARK: &str = "/var/lib/nodegraft/identity/copy-mark";
pub const PROFILE: &str = "/var/lib/nodegraft/identity/profile.json";
pub const PROXY: &str = "/var/lib/nodegraft/proxy.json";
pub const CACHE: &str = "/var/lib/nodegraft/cache";
/// Holds the installed package of nodegraft while another version is on trial.
pub const PREVIOUS_PACKAGE: &str = "/var/lib/nodegraft/cache/previous-package";
pub const ORIGINALS: &str = "/var/lib/nodegraft/originals";
/// Ends the name of a file that is staged beside its destination.
pub const STAGED_SUFFIX: &str = ".nodegraft-new";
/// Ends the name of a service's state file that a crash has torn.
pub const TORN_SUFFIX: &str = ".torn";
pub const RUN_DIR: &str = "/run/nodegraft";
/// Held for one reconcile.
pub const CONVERGE_LOCK: &str = "/run/nodegraft/converge.lock";
/// Held for a whole join, upgrade or uninstall, and taken before the converge lock.
pub const DRIVER_LOCK: &str = "/run/nodegraft/driver.lock";
/// It is made before a reboot of ours, and so is gone once that has happened.
pub const REBOOT_PENDING: &str = "/run/nodegraft/reboot-pending";

pub const KUBELET: &str = "/usr/bin/kubelet";
pub const KUBELET_PORT: u16 = 10250;
pub const KUBELET_HEALTH_PORT: u16 = 10248;
pub const KUBELET_DIR: &str = "/var/lib/kubelet";
pub const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet/config.json";
pub const KUBELET_ENVIRONMENT: &str = "/etc/eks/kubelet/environment";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const CLUSTER_CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const CNI_BIN_DIR: &str = "/opt/cni/bin";
pub const CNI_CONFIG_DIR: &str = "/etc/cni/net.d";
pub const LOCAL_BIN_DIR: &str = "/usr/local/bin";
pub const IMAGE_PROVIDER_DIR: &str = "/etc/eks/image-credential-provider";
/// kubelet runs nodegraft under this name to get ECR credentials.
pub const IMAGE_PROVIDER_NAME: &str = "ecr-credential-provider";
pub const AWS_CONFIG: &str = "/etc/aws/hybrid/config";
pub const CREDENTIALS_FILE: &str = "/eks-hybrid/.aws/credentials";

pub const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
/// The `config.toml` that was there before the join. Its owner goes on editing it here.
pub const CONTAINERD_OWNER_CONFIG: &str = "/etc/containerd/config.owner.toml";
/// Where operators such as NVIDIA's put their settings.
pub const CONTAINERD_DROP_INS: &str = "/etc/containerd/conf.d";
pub const CONTAINERD_FRAGMENTS: &str = "/etc/containerd/config.d";
pub const CONTAINERD_ROOT: &str = "/var/lib/containerd";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

pub const FSTAB: &str = "/etc/fstab";
pub const SWAP_TARGET: &str = "/etc/systemd/system/swap.target";
pub const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";

pub const NETWORK_MANAGER_SETTINGS: &str = "/etc/NetworkManager/conf.d/90-nodegraft.conf";
pub const CLOUD_SETUP_UNITS: [&str; 2] = ["nm-cloud-setup.service", "nm-cloud-setup.timer"];
/// Its number puts it ahead of the stock rules that deny.
pub const FAPOLICYD_RULES: &str = "/etc/fapolicyd/rules.d/25-nodegraft.rules";

pub const AGENT_UNIT: &str = "nodegraft.service";
pub const CONTAINERD_UNIT: &str = "containerd.service";
pub const KUBELET_UNIT: &str = "kubelet.service";
pub const GPU_UNIT: &str = "nodegraft-gpu.service";
pub const OVERLAY_UNIT: &str = "nodegraft-overlay.service";
pub const OVERLAY_SOCKET_UNIT: &str = "nodegraft-overlay.socket";
/// As that unit has it.
pub const OVERLAY_PORT: u16 = 41641;
pub const KUBEADM_DROP_IN: &str = "kubelet.service.d/10-kubeadm.conf";

pub const OVERLAY_ACCOUNT: &str = "nodegraft-overlay";
pub const OVERLAY_ENROLMENT: &str = "/var/lib/nodegraft/overlay.json";
pub const OVERLAY_DIR: &str = "/var/lib/nodegraft-overlay";
pub const OVERLAY_MAP: &str = "/var/lib/nodegraft-overlay/map.json";
pub const OVERLAY_MAP_CHANGES: &str = "/var/lib/nodegraft-overlay/map-changes.json";
/// The hubs that the overlay's service has learnt of. Root only watches it, and has a list of its own.
pub const OVERLAY_HUBS: &str = "/var/lib/nodegraft-overlay/hubs.json";
pub const LEARNT_HUBS: &str = "/var/lib/nodegraft/identity/hubs.json";
pub const OVERLAY_SOCKET: &str = "/run/nodegraft-overlay.sock";
pub const INTERFACE: &str = "graft0";
pub const POD_BRIDGE: &str = "graft-pods";

pub const FIREWALL_UNIT: &str = "nodegraft-firewall.service";
pub const FIREWALL_DIR: &str = "/var/lib/nodegraft-firewall";
pub const FIREWALL_SOCKET: &str = "/run/nodegraft-firewall/control.sock";
/// The container runtime runs nodegraft under this name to connect a pod.
pub const CNI_PLUGIN_NAME: &str = "nodegraft-cni";
/// In nftables' families `ip`, `ip6` and `bridge`.
pub const POLICY_TABLE: &str = "nodegraft-policy";
/// It exists only while those are replaced.
pub const POLICY_TABLE_COPY: &str = "nodegraft-policy-copy";
/// In the family `ip`, on a node with autonomy, from an outage until kube-proxy has synced.
pub const SERVICES_TABLE: &str = "nodegraft-services";

pub const IPTABLES_UNIT: &str = "nodegraft-iptables.service";
pub const FIREWALLD_ZONE: &str = "/etc/firewalld/zones/nodegraft.xml";
pub const FIREWALLD_POLICY: &str = "/etc/firewalld/policies/nodegraft-pods.xml";
pub const IP_FORWARD: &str = "net.ipv4.ip_forward";

pub const HUB_CONFIG: &str = "/etc/nodegraft/hub.yaml";
pub const HUB_SOCKET: &str = "/run/nodegraft-hub/control.sock";
pub const HUB_INTERFACE: &str = "graft-hub";

pub fn unit_file(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}")
}

pub fn packaged_unit_file(unit: &str) -> String {
    format!("/usr/lib/systemd/system/{unit}")
}

pub const AUTONOMY_UNIT: &str = "nodegraft-autonomy.service";
pub const AUTONOMY_DIR: &str = "/var/lib/nodegraft-autonomy";
