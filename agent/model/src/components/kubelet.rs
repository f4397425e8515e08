//! kubelet and its files, at nodeadm's paths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::builders::{self, unit_file};
use super::component::Component;
use super::inputs::{Built, Inputs};
use super::teardown::{Cleanup, Residue, Stage, Teardown};
use super::{confinement, kubelet_state};
use crate::config::{Config, Flag, Taint};
use crate::paths::{self, KUBELET_UNIT};
use crate::render::{self, HEADER, systemd::arguments_line};
use crate::resource::{Hook, Id, Probe, Resource, Spec};
use crate::skips::Skip;
use crate::{Minor, checks, kubelet};

const DROP_IN_DIR: &str = "/etc/kubernetes/kubelet/config.json.d";
const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
const REGISTRATION: &str = "/etc/eks/kubelet/registration";

pub(super) const SOFTWARE: Component =
    Component { held: unit_during_agent_upgrade, ..Component::software("kubelet", software) };

pub(super) const SERVICE: Component = Component {
    config_is_skippable: true,
    residue,
    state_files: &["taints.json"],
    ..Component::node("kubelet-service", service)
};

pub fn root_directory(config: Option<&Config>) -> PathBuf {
    let stated = config.and_then(|config| config.kubelet.flag("root-dir"));
    Path::new("/").join(stated.unwrap_or(paths::KUBELET_DIR))
}

/// The unit of release 0.1 opens iptables' policy, which the pods need until our chains are there.
fn unit_during_agent_upgrade(inputs: &Inputs) -> Option<Id> {
    inputs.wait_for_confirmed_agent().err().map(|_| Id::file(paths::unit_file(KUBELET_UNIT)))
}

fn software(inputs: &Inputs) -> Built {
    let download = inputs.release()?.kubelet.clone();
    Ok(vec![
        Resource::from(Spec::Binary { path: paths::KUBELET.into(), download })
            .restarts(KUBELET_UNIT),
        unit_file(KUBELET_UNIT, include_str!("../../../../systemd/kubelet.service")),
    ])
}

fn service(inputs: &Inputs) -> Built {
    let config = inputs.config()?;
    let profile = inputs.profile()?;
    let cluster = inputs.cluster()?;
    let release = inputs.release()?;
    let facts = &inputs.facts;
    if !config.skips.contains(&Skip::VersionSkew) {
        checks::version_skew(release.version, cluster.version)?;
    }
    checks::cgroups(facts, release.version, &config.kubelet)?;
    let address = match inputs.overlay()? {
        Some(overlay) if config.skips.contains(&Skip::NodeIp) => {
            Some(overlay.tunnel.address.into())
        }
        Some(overlay) => {
            Some(checks::overlay_address(overlay.tunnel.address.into(), &cluster.connection)?)
        }
        None => inputs.node_ip(config, cluster)?,
    };

    let mut flags =
        vec![Flag::new("cloud-provider", ""), Flag::new("hostname-override", &profile.node_name)];
    let mut files = Vec::new();
    if cluster.kubeadm.is_none() {
        let image_credentials = format!("{}/config.json", paths::IMAGE_PROVIDER_DIR);
        let eks_labels = format!(
            "eks.amazonaws.com/compute-type=hybrid,eks.amazonaws.com/hybrid-credential-provider={}",
            profile.auth_method.name()
        );
        let theirs = config.kubelet.image_provider.as_ref().and_then(|path| path.rsplit_once('/'));
        let (folder, name) =
            theirs.unwrap_or((paths::IMAGE_PROVIDER_DIR, paths::IMAGE_PROVIDER_NAME));
        flags.extend([
            Flag::new("image-credential-provider-bin-dir", folder),
            Flag::new("image-credential-provider-config", &image_credentials),
            Flag::new("node-labels", eks_labels),
        ]);
        let aws_config = theirs.and(config.aws_config_path());
        let settings = render::json(&kubelet::image_credentials(name, aws_config));
        files.push(Resource::file(image_credentials, settings));
    }
    flags.extend(address.map(|address| Flag::new("node-ip", address.to_string())));

    let mut settings = kubelet::configuration(facts, cluster, &profile.node_name);
    kubelet::yield_to(&mut settings, &config.kubelet);
    let rotates = cluster.kubeadm.is_some() && !config.hands_out_certificate();
    if rotates {
        settings["rotateCertificates"] = true.into();
    }
    let mut environment = HEADER.to_owned();
    if inputs.overlay()?.is_some() {
        // A NAT or a moved endpoint ends a connection silently. With the default of 45 s to notice,
        // the Node would be NotReady first.
        environment += "HTTP2_READ_IDLE_TIMEOUT_SECONDS=5\nHTTP2_PING_TIMEOUT_SECONDS=10\n";
    }
    if release.version.minor() < Minor(1, 29) {
        kubelet::merge(&mut settings, &config.kubelet.config);
        let pause = release.pause_image(&cluster.region, facts.fips);
        flags.push(Flag::new("pod-infra-container-image", pause));
    } else if !config.kubelet.config.is_empty() {
        let mut drop_in = config.kubelet.config.clone();
        drop_in.insert("apiVersion".into(), kubelet::CONFIG_API.into());
        drop_in.insert("kind".into(), "KubeletConfiguration".into());
        files
            .push(Resource::file(format!("{DROP_IN_DIR}/00-nodeadm.conf"), render::json(&drop_in)));
        flags.push(Flag::new("config-dir", DROP_IN_DIR));
        environment.push_str("KUBELET_CONFIG_DROPIN_DIR_ALPHA=on\n");
    }
    let theirs = config.kubelet.flags.iter().filter(|flag| !is_registration(flag));
    environment +=
        &arguments_line("NODEADM_KUBELET_ARGS", flags.iter().chain(theirs).map(Flag::to_string));

    // kubelet would serve a retired CA's certificate until it expires. Without the link, its restart
    // asks for a new one.
    let ca = &cluster.connection.ca;
    let unlink =
        Hook::UnlinkCertificateOfOtherCa { link: paths::SERVING_CERTIFICATE, ca: ca.clone() };
    files.extend([
        Resource::file(paths::CLUSTER_CA, ca).before_change(unlink),
        Resource::file(paths::KUBELET_CONFIG, render::json(&settings)),
        Resource::file(KUBECONFIG, kubelet::kubeconfig(cluster, rotates)),
        Resource::file(paths::KUBELET_ENVIRONMENT, environment),
    ]);
    let mut resources: Vec<_> = files.into_iter().map(|file| file.restarts(KUBELET_UNIT)).collect();
    resources.push(registration(&inputs.labels()?, config).before(Id::unit(KUBELET_UNIT)));
    // Only `init` takes a removed node back in, and it clears the record of that first.
    let [running, autostart] = builders::service(KUBELET_UNIT, true)
        .map(|resource| resource.before_change(Hook::RefuseIfRetired));
    let root = root_directory(Some(config));
    let state = kubelet_state::rebuildable(&root, &config.kubelet);
    let kubelet = config.kubelet.clone().into();
    let running = running
        .before_change(Hook::RemoveCheckpointsOfOtherPolicies { root, kubelet })
        .before_change(Hook::SetAsideIfTorn(state))
        .before_change(confinement::relabel())
        .probed_by(Probe::Kubelet(config.kubelet.clone().into()));
    resources.extend([autostart, running.needs(Id::unit(paths::CONTAINERD_UNIT))]);
    Ok(resources)
}

/// The configuration has already folded these flags into its labels and taints.
fn is_registration(flag: &Flag) -> bool {
    matches!(flag.name.as_str(), "node-labels" | "register-with-taints")
}

/// These are for a Node that kubelet creates. We label an existing one, so a change restarts nothing.
fn registration(labels: &BTreeMap<String, String>, config: &Config) -> Resource {
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let at_first = Taint::not_among(&config.startup_taints, &config.taints);
    let taints: Vec<_> = config.taints.iter().chain(at_first).map(ToString::to_string).collect();
    let flags = [("node-labels", labels), ("register-with-taints", taints)]
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
        .map(|(name, items)| Flag::new(name, items.join(",")).to_string());
    Resource::file(
        REGISTRATION,
        HEADER.to_owned() + &arguments_line("NODEGRAFT_REGISTRATION_ARGS", flags),
    )
}

/// The root directory may be a disk that holds other things, and storage drivers keep volumes in it.
/// So only what is known to be kubelet's is unmounted or deleted.
fn residue(teardown: &Teardown) -> Vec<Residue> {
    let root = root_directory(teardown.config);
    let volume_drivers = Path::new("/usr/libexec/kubernetes/kubelet-plugins/volume/exec");
    let mut after_pods = vec![
        Cleanup::MountsBelow(root.join("pods")),
        Cleanup::MountsBelow(root.join("plugins")),
        Cleanup::Entries { directory: root.join("pods"), chosen: is_pod_uid },
        Cleanup::EmptyDirectory(root.join("plugins")),
        // It has the checkpoints of containers, which somebody asked for.
        Cleanup::EmptyDirectory(root.join("checkpoints")),
        Cleanup::Entries { directory: root, chosen: kubelet_state::is_kubelets },
    ];
    let parents = volume_drivers.ancestors().take(4);
    after_pods.extend(parents.map(|path| Cleanup::EmptyDirectory(path.into())));
    after_pods.extend([
        // These are in the default root directory, whichever one kubelet has.
        Cleanup::Entries {
            directory: paths::KUBELET_DIR.into(),
            chosen: |name| matches!(name, "pki" | "device-plugins"),
        },
        Cleanup::KubernetesRules,
    ]);

    let mut residue = Stage::BeforePods.removes([Cleanup::Unit(KUBELET_UNIT), Cleanup::SelfTest]);
    residue.extend(Stage::AfterPods.removes(after_pods));
    if teardown.removes_node_data() {
        let logs = ["/var/log/pods", "/var/log/containers"];
        residue.extend(Stage::Reverted.removes(logs.map(|path| Cleanup::Tree(path.into()))));
    }
    residue
}

/// A static pod's has no dashes.
fn is_pod_uid(name: &str) -> bool {
    matches!(name.len(), 32 | 36)
        && name.chars().all(|character| character == '-' || character.is_ascii_hexdigit())
}
