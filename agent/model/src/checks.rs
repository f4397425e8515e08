//! Checks of a command against the machine and its cluster, which stop it before it changes anything.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::Ipv4Net;

use crate::cluster::{Cluster, Connection};
use crate::config::{Config, Kubelet};
use crate::facts::{Cgroup, Facts, Space};
use crate::kubelet::provider_id;
use crate::pool::{EC2_DOMAINS, Requirement, SIZE_LABELS};
use crate::profile::Profile;
use crate::runtime::Source;
use crate::{Minor, Problem, Result, Version, paths};

const MIB: u64 = 1024 * 1024;

/// Where a first install writes, and about how many MiB.
pub const SPACE_NEEDED: [(&str, u64); 4] = [
    (paths::STATE_DIR, 280),
    ("/usr/bin", 100),
    (paths::LOCAL_BIN_DIR, 170),
    (paths::CNI_BIN_DIR, 110),
];

/// Checks that a first install fits, counting paths that share a file system together.
pub fn disk_space(space: &[Space]) -> Result<()> {
    #[derive(Default)]
    struct FileSystem {
        free: u64,
        needed: u64,
        paths: Vec<&'static str>,
    }
    let mut by_device = BTreeMap::<u64, FileSystem>::new();
    for (path, mebibytes) in SPACE_NEEDED {
        let Some(space) = space.iter().find(|space| space.path == path) else { continue };
        let file_system = by_device.entry(space.device).or_default();
        file_system.free = space.free_bytes / MIB;
        file_system.needed += mebibytes;
        file_system.paths.push(path);
    }
    let full = by_device.into_values().find(|file_system| file_system.free < file_system.needed);
    let Some(FileSystem { free, needed, paths }) = full else { return Ok(()) };
    Err(Problem::new(
        "not enough disk space to install",
        format!(
            "the file system of {} has {free} MiB free and needs {needed} MiB",
            paths.join(", ")
        ),
        format!("Free at least {} MiB there, then run the command again.", needed - free),
    ))
}

pub fn can_join(facts: &Facts, source: Option<Source>) -> Result<()> {
    if source == Some(Source::None)
        && !facts.containerd.as_ref().is_some_and(|found| found.has_unit)
    {
        return Err(Problem::new(
            "this machine has no containerd to run pods with",
            "the containerd source is \"none\", and no containerd with a systemd unit was found",
            "Install containerd and runc, or set spec.containerd.source to upstream, distro or docker.",
        ));
    }
    if !facts.systemd_running {
        return Err(Problem::new(
            "cannot join without systemd",
            "systemd is not this machine's running init system",
            "Boot the machine and run `nodegraft init` there. In an image build, use `nodegraft install`.",
        ));
    }
    if facts.machine_id.is_empty() {
        return Err(Problem::new(
            "cannot bind an identity to this machine",
            "/etc/machine-id is missing or empty",
            "Run `systemd-machine-id-setup`, then run the command again.",
        ));
    }
    Ok(())
}

/// kubelet also makes the name the value of a label.
pub fn node_name_fits(name: &str) -> Result<()> {
    if name.len() <= 63 {
        return Ok(());
    }
    Err(Problem::new(
        format!("Kubernetes would not register the node {name}"),
        format!(
            "the name has {} characters, and the label kubernetes.io/hostname holds 63",
            name.len()
        ),
        "Give a shorter nodeName. With IAM Roles Anywhere, the certificate's CN must be the same.",
    ))
}

const MOVE_FIX: &str = "To move the machine, run `nodegraft uninstall --drain` first.";

/// A kubelet that finds itself in another cluster deletes the pods of the old one, with their data.
pub fn same_cluster(joined: &Profile, config: &Config) -> Result<()> {
    let wanted = &config.cluster;
    if joined.cluster == wanted.name && joined.region == wanted.region {
        return Ok(());
    }
    let describe = |name: &str, region: &str| match region {
        "" => name.to_owned(),
        _ => format!("{name} in {region}"),
    };
    Err(Problem::new(
        format!("cannot move this node to the cluster {}", describe(&wanted.name, &wanted.region)),
        format!(
            "it belongs to {}, and kubelet would delete that cluster's pods and their local data",
            describe(&joined.cluster, &joined.region)
        ),
        format!("Put spec.cluster back. {MOVE_FIX}"),
    ))
}

/// Two clusters may share a name. One cluster may change its endpoint or its CA, but not both at once.
pub fn same_api_server(joined: &Cluster, new: &Connection) -> Result<()> {
    let old = &joined.connection;
    if old.endpoint == new.endpoint || old.ca == new.ca {
        return Ok(());
    }
    Err(Problem::new(
        format!(
            "the cluster {} at {} is not the one that this node joined",
            joined.name, new.endpoint
        ),
        format!(
            "the node belongs to {}, and kubelet would delete that cluster's pods",
            old.endpoint
        ),
        format!("Put spec.cluster and spec.hybrid back. {MOVE_FIX}"),
    ))
}

/// Pods on a machine that nodegraft has no record of must not be lost by surprise. They are safe if
/// the machine would stay the very same node.
pub fn not_a_foreign_node(facts: &Facts, config: &Config, name: Option<&str>) -> Result<()> {
    let ours = name.map(|name| provider_id(&config.cluster.region, &config.cluster.name, name));
    if !facts.has_pods || (ours.is_some() && ours == facts.provider_id) {
        return Ok(());
    }
    let known_as = facts.provider_id.as_ref().map(|id| format!(", {id}")).unwrap_or_default();
    Err(Problem::new(
        format!("this machine is already a Kubernetes node{known_as}"),
        "its kubelet has pods, and under a new identity would delete them with their local data",
        "To keep that node, name its cluster and identity. To replace it, drain it and run `nodegraft init --new-identity`.",
    ))
}

/// kubelet may trail the control plane by three minor versions, and never lead it.
pub fn within_skew(kubelet: Version, cluster: Minor) -> bool {
    kubelet.0 == cluster.0 && (cluster.1.saturating_sub(3)..=cluster.1).contains(&kubelet.1)
}

pub fn version_skew(kubelet: Version, cluster: Minor) -> Result<()> {
    if within_skew(kubelet, cluster) {
        return Ok(());
    }
    Err(Problem::new(
        format!("kubelet {kubelet} cannot run in a cluster at version {cluster}"),
        "kubelet may be up to three minor versions older than the cluster, and never newer",
        format!(
            "Run `nodegraft install {cluster}` before the first join, or `nodegraft upgrade {cluster}` on a node."
        ),
    ))
}

pub(crate) fn cgroups(facts: &Facts, version: Version, kubelet: &Kubelet) -> Result<()> {
    let allowed = kubelet.setting("fail-cgroupv1", "failCgroupV1").as_deref() == Some("false");
    if facts.cgroup == Cgroup::V2 || version.minor() < Minor(1, 35) || allowed {
        return Ok(());
    }
    Err(Problem::new(
        format!("kubelet {version} does not start on this machine"),
        "the machine runs cgroup v1, which kubelet refuses from 1.35 on",
        "Boot with the kernel argument systemd.unified_cgroup_hierarchy=1, or set \
         spec.kubelet.config.failCgroupV1 to false.",
    ))
}

/// Finds the node's address within the cluster's remote node networks. EKS signs no serving
/// certificate for any other, so logs and exec would fail. `None` leaves the choice to kubelet.
pub fn node_address(
    facts: &Facts,
    kubelet: &Kubelet,
    connection: &Connection,
) -> Result<Option<IpAddr>> {
    let networks = &connection.node_networks;
    let inside = |address: &IpAddr| networks.iter().any(|network| network.contains(address));
    let list = |addresses: &[IpAddr]| {
        addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", ")
    };
    let refuse = |cause: String, fix: &str| {
        let networks: Vec<_> = networks.iter().map(ToString::to_string).collect();
        let what = format!(
            "cannot pick a node address in the cluster's remote node networks ({})",
            networks.join(", ")
        );
        Err(Problem::new(what, cause, fix))
    };
    if networks.is_empty() {
        return Ok(None);
    }
    let named: Vec<IpAddr> = (kubelet.flag("node-ip").unwrap_or_default().split(','))
        .filter_map(|address| address.trim().parse().ok())
        .filter(|address: &IpAddr| !address.is_unspecified())
        .collect();
    if !named.is_empty() {
        if named.iter().any(inside) {
            return Ok(None);
        }
        return refuse(
            format!("--node-ip in spec.kubelet.flags is {}", list(&named)),
            "Name an address in those networks, or add its network to the cluster's remoteNodeNetworks.",
        );
    }
    if facts.default_address.as_ref().is_some_and(inside) {
        return Ok(None);
    }
    let fitting: Vec<IpAddr> = facts.addresses.iter().copied().filter(inside).collect();
    match fitting[..] {
        [only] => Ok(Some(only)),
        [] => refuse(
            format!("this machine has only {}", list(&facts.addresses)),
            "Add the machine's network to the cluster's remoteNodeNetworks (aws eks update-cluster-config).",
        ),
        _ => refuse(
            format!("several addresses fit: {}", list(&fitting)),
            "Name one with --node-ip=ADDRESS in spec.kubelet.flags.",
        ),
    }
}

pub fn overlay_address(address: IpAddr, connection: &Connection) -> Result<IpAddr> {
    let networks = &connection.node_networks;
    if networks.is_empty() || networks.iter().any(|network| network.contains(&address)) {
        return Ok(address);
    }
    Err(Problem::new(
        format!("the overlay address {address} is outside the cluster's remote node networks"),
        "EKS would sign no serving certificate for it, so logs and exec would fail",
        "Add the hub's node subnet to the cluster's remoteNodeNetworks (aws eks update-cluster-config).",
    ))
}

/// Adding or removing the overlay would change the addresses of the node and its pods.
pub fn keeps_network(had_overlay: Option<bool>, config: &Config) -> Result<()> {
    let (what, undo) = match (had_overlay, config.hubs.is_empty()) {
        (Some(true), true) => ("cannot take this node off the overlay", "Put spec.overlay back"),
        (Some(false), false) => ("cannot move this node onto the overlay", "Take spec.overlay out"),
        _ => return Ok(()),
    };
    Err(Problem::new(
        what,
        "it has joined, and the node and its running pods would lose their addresses",
        format!(
            "{undo}. Or run `nodegraft uninstall --drain` and the `kubectl delete node` that it prints, \
             then `nodegraft init` with the new configuration."
        ),
    ))
}

/// On the overlay, a node's addresses and its share of the limits go with its pool.
pub fn keeps_pool(before: &Config, config: &Config) -> Result<()> {
    let name = |config: &Config| config.labels.get(crate::pool::LABEL).cloned();
    if config.hubs.is_empty() || name(before) == name(config) {
        return Ok(());
    }
    Err(Problem::new(
        "cannot move this node to another pool",
        format!("it has enrolled in {}", name(before).unwrap_or("none".into())),
        "Put the pool back. Or run `nodegraft uninstall --drain` and the `kubectl delete node` that it \
         prints, then `nodegraft init` with the new configuration.",
    ))
}

/// `holder` is the name of the process that has bound the overlay's port.
pub fn port_is_free(port: u16, holder: Option<String>) -> Result<()> {
    let Some(holder) = holder else { return Ok(()) };
    Err(Problem::new(
        format!("the overlay cannot listen on UDP port {port}"),
        format!("{holder} has it"),
        "Set spec.overlay.port to a free one. It may differ from node to node.",
    ))
}

pub fn gateway_routes_to_api(networks: &[Ipv4Net], cluster: &Connection) -> Result<()> {
    let mut servers = cluster.tunnelled.iter();
    let Some(server) = servers.find(|&ip| !networks.iter().any(|network| network.contains(ip)))
    else {
        return Ok(());
    };
    Err(Problem::new(
        format!("the overlay does not lead to the API server at {server}"),
        "the node has no other route there, and that address is outside the hub's networks",
        "Add the VPC's CIDR to spec.gateway.networks on each hub.",
    ))
}

pub fn is_no_downgrade(installed: Option<Version>, own: Option<Version>) -> Result<()> {
    match installed.zip(own) {
        Some((installed, own)) if installed > own => Err(Problem::new(
            format!("cannot replace nodegraft {installed} with {own}"),
            "the machine has the newer one, and the older may not understand its state",
            "Use the newer nodegraft, or add --allow-downgrade.",
        )),
        _ => Ok(()),
    }
}

/// A packaged nodegraft stays the node's daemon, and one of an earlier release would undo what this
/// one sets up.
pub fn package_is_not_older(packaged: Option<Version>, own: Option<Version>) -> Result<()> {
    match packaged.zip(own) {
        Some((packaged, own)) if packaged.minor() < own.minor() => Err(Problem::new(
            format!("cannot set this machine up with nodegraft {own}"),
            format!("its daemon would be the package's nodegraft {packaged}, which is older"),
            "Upgrade the nodegraft package first.",
        )),
        _ => Ok(()),
    }
}

/// Refuses a machine that does not meet its pool's requirements.
pub fn fits_pool(config: &Config, facts: &Facts) -> Result<()> {
    let Some(pool) = &config.pool else { return Ok(()) };
    let mut labels = config.labels.clone();
    for domain in EC2_DOMAINS {
        for (name, size) in SIZE_LABELS.into_iter().zip([facts.cpus, facts.memory_bytes >> 20]) {
            labels.entry(format!("{domain}/{name}")).or_insert(size.to_string());
        }
    }
    labels.insert("kubernetes.io/arch".into(), facts.arch.to_string());
    labels.insert("kubernetes.io/os".into(), "linux".into());
    let unmet = pool.requirements.iter().filter(|rule| !rule.holds(labels.get(&rule.key)));
    let reasons = unmet.map(|Requirement { key, operator, values }| {
        let has = labels.get(key).map_or("no such label", String::as_str);
        format!("it asks for {key} {operator:?} {values:?}, and the node has {has}")
    });
    let reasons: Vec<_> = reasons.collect();
    if reasons.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        format!("this machine does not fit the pool {}", pool.name),
        reasons.join("\n"),
        "Declare what is missing with --zone, --region or --label, or choose another pool.",
    ))
}
