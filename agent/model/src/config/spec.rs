//! The fields of a `NodeConfig`, and the rules of its cluster, kubelet and containerd blocks.

use std::collections::BTreeSet;

use super::reader::Field;
use super::values::{absolute_path, name_and_region, one_of};
use super::yaml::Node;
use super::{
    Artifacts, ClusterSettings, Config, Containerd, Kubelet, Management, Provider, RepairMode,
    artifacts, firewall, flags, hybrid, metrics, node, overlay, proxy, registries,
};
use crate::diagnostic::FieldError;
use crate::node_class::ClassFields;
use crate::nvidia::{Modules, Nvidia};
use crate::runtime::{Source, syntax};
use crate::skips::{self, Skip};
use crate::{Secret, cluster};

/// What a `NodeConfig` says, before its pool is folded in.
pub struct NodeSpec {
    pub config: Option<Config>,
    pub provider: Option<Provider>,
    pub ignored_fields: BTreeSet<String>,
}

pub fn read(root: &Field<'_>, text: Secret) -> NodeSpec {
    let top = root.section(&["apiVersion", "kind", "metadata", "spec"]);
    top.get("apiVersion").optional(one_of(&["node.eks.aws/v1alpha1"]));
    top.get("kind").optional(one_of(&["NodeConfig"]));
    let spec = top.get("spec").section(&[
        "cluster",
        "hybrid",
        "kubelet",
        "containerd",
        "node",
        "overlay",
        "nvidia",
        "proxy",
        "artifacts",
        "skip",
        "repair",
        "metrics",
        "instance",
        "firewall",
        "ignoreFields",
        "management",
        "autonomy",
    ]);
    // An EC2 setting, which nodeadm accepts and ignores on hybrid nodes.
    let storage = spec.get("instance").section(&["localStorage"]).get("localStorage");
    storage.section(&["strategy"]).get("strategy").text();

    let (provider, credentials_file) = hybrid::read(&spec.get("hybrid"));
    let is_eks = spec
        .get("hybrid")
        .node()
        .is_none_or(|hybrid| hybrid.get("bootstrapToken").is_none_or(Node::is_null));
    let is_pinned = provider
        .as_ref()
        .and_then(Provider::bootstrap)
        .is_none_or(|token| !token.ca_hashes.is_empty());
    let cluster = cluster(&spec.get("cluster"), is_eks, is_pinned);
    let kubelet = kubelet(&spec.get("kubelet"));
    let containerd = containerd(&spec.get("containerd"));
    let (labels, taints) = node::read(&spec.get("node"), &kubelet);
    let overlay::OverlayBlock { hubs, port, traversal } = overlay::read(&spec.get("overlay"));
    if !hubs.is_empty() && kubelet.flag("node-ip").is_some() {
        let error = FieldError::new(
            "cannot go with kubelet's --node-ip, as the overlay address is the node IP",
            "Remove the flag.",
        );
        spec.get("overlay").report(error);
    }
    let nvidia = nvidia(&spec.get("nvidia"));
    let proxy = proxy::read(&spec.get("proxy"), !hubs.is_empty());
    let (artifacts, kubernetes_version) = artifacts::read(&spec.get("artifacts"));
    let artifacts = match artifacts {
        Artifacts::Published if !is_eks => Artifacts::Upstream,
        stated => stated,
    };
    let names = skips::SAVED.map(|(name, _)| name);
    let skipped = spec.get("skip").items().into_iter();
    let skips = skipped.filter_map(|item| Skip::parse(&item.optional(one_of(&names))?)).collect();
    let repair = repair_mode(&spec.get("repair"));
    let metrics = metrics::of_node(&spec.get("metrics"), !hubs.is_empty());
    let firewall = firewall::read(&spec.get("firewall"), !hubs.is_empty());
    let management = match spec.get("management").optional(one_of(&["cluster", "local"])).as_deref()
    {
        Some("local") => Management::Local,
        _ => Management::Cluster,
    };
    let autonomy = super::autonomy::read(&spec.get("autonomy"));
    let ignored = spec.get("ignoreFields");
    let name_of = |item: &Field<'_>| item.required("Name a field.", |name| Ok(name.to_owned()));
    let ignored_fields = ignored.items().iter().filter_map(name_of).collect();
    let config = cluster.zip(provider.clone()).map(|(cluster, provider)| Config {
        cluster,
        provider,
        credentials_file,
        kubelet,
        containerd,
        labels,
        taints,
        startup_taints: Vec::new(),
        pool: None,
        class_fields: ClassFields::default(),
        states_ignored_fields: ignored.node().is_some(),
        firewall,
        hubs,
        port,
        traversal,
        nvidia,
        proxy,
        artifacts,
        kubernetes_version,
        skips,
        repair,
        metrics,
        text,
        flags: None,
        management,
        autonomy,
        group: None,
    });
    NodeSpec { config, provider, ignored_fields }
}

pub fn repair_mode(field: &Field<'_>) -> RepairMode {
    let mode = field.section(&["mode"]).get("mode");
    match mode.optional(one_of(&["auto", "report", "disabled"])).as_deref() {
        Some("report") => RepairMode::Report,
        Some("disabled") => RepairMode::Disabled,
        _ => RepairMode::Auto,
    }
}

fn nvidia(field: &Field<'_>) -> Option<Nvidia> {
    let section = field.section(&["install", "devicePlugin", "kernelModules"]);
    let install = section.get("install").boolean();
    let plugin = section.get("devicePlugin");
    let device_plugin = if plugin.node().is_some() { plugin.boolean() } else { install };
    let kind =
        section.get("kernelModules").optional(super::values::one_of(&["open", "proprietary"]));
    let kernel_modules =
        kind.map(|kind| if kind == "open" { Modules::Open } else { Modules::Proprietary });
    if install || device_plugin {
        Some(Nvidia { install, device_plugin, kernel_modules })
    } else {
        None
    }
}

/// `is_pinned` says that the CA can be verified without being in the configuration.
fn cluster(field: &Field<'_>, is_eks: bool, is_pinned: bool) -> Option<ClusterSettings> {
    let section = field.section(&[
        "name",
        "region",
        "apiServerEndpoint",
        "certificateAuthority",
        "cidr",
        "enableOutpost",
        "id",
    ]);
    let name_and_region = if is_eks {
        name_and_region(&section)
    } else {
        let name = section.get("name").optional(|text| Ok(text.to_owned()));
        Some((name.unwrap_or("kubernetes".into()), String::new()))
    };
    let address = section.get("apiServerEndpoint");
    let endpoint = if is_eks {
        address.optional(endpoint)
    } else {
        let fix = "Give the API server's address, like https://192.0.2.1:6443.";
        address.required(fix, kubeadm_endpoint)
    };
    let ca = section.get("certificateAuthority");
    let ca = if is_pinned {
        ca.optional(certificate_authority)
    } else {
        let fix = "Give it, or its hash in --discovery-token-ca-cert-hash or \
                   spec.hybrid.bootstrapToken.caCertHashes.";
        ca.required(fix, certificate_authority)
    };
    let service_cidr = section.get("cidr").optional(|text| {
        let fix = "Give the cluster's Service CIDR, such as 10.100.0.0/16.";
        text.parse().map_err(|_| FieldError::new(format!("{text:?} is not a CIDR"), fix))
    });
    section.get("id").text();
    let outpost = section.get("enableOutpost");
    if outpost.boolean() {
        outpost.warn(FieldError::new("has no effect on a hybrid node", "Remove it."));
    }
    let (name, region) = name_and_region?;
    Some(ClusterSettings { name, region, endpoint, ca, service_cidr })
}

/// kubeadm writes the endpoint without a scheme.
fn kubeadm_endpoint(text: &str) -> Result<String, FieldError> {
    if text.contains("://") { endpoint(text) } else { endpoint(&format!("https://{text}")) }
}

fn endpoint(text: &str) -> Result<String, FieldError> {
    let url = url::Url::parse(text).ok().filter(|url| {
        url.scheme() == "https" && url.authority().find('@').is_none() && url.query().is_none()
    });
    url.map(|url| url.as_str().trim_end_matches('/').to_owned()).ok_or_else(|| {
        FieldError::new(
            "is not a plain https:// URL",
            "Copy the endpoint from `aws eks describe-cluster`.",
        )
    })
}

/// Decodes the base64 around a cluster's CA certificates.
pub fn certificate_authority(text: &str) -> Result<String, FieldError> {
    cluster::decode_ca(text).ok_or_else(|| {
        FieldError::new(
            "is not a PEM certificate in base64",
            "Copy certificateAuthority.data from `aws eks describe-cluster`.",
        )
    })
}

pub fn kubelet(field: &Field<'_>) -> Kubelet {
    let section = field.section(&["config", "flags", "imageCredentialProvider"]);
    let entries = section.get("config").entries().into_iter();
    let config = entries.filter_map(|(key, value)| Some((key.to_owned(), value.node()?.to_json())));
    Kubelet {
        config: config.collect(),
        flags: flags::read(&section.get("flags")),
        image_provider: section.get("imageCredentialProvider").optional(absolute_path),
    }
}

pub fn containerd(field: &Field<'_>) -> Containerd {
    let section = field.section(&["config", "source", "registries"]);
    let source = section.get("source").optional(one_of(&Source::NAMES));
    let field = section.get("config");
    let config = field.text().and_then(|text| {
        syntax::parse_explicit(text).map_err(|(line, error)| field.report_within(line, error)).ok()
    });
    Containerd {
        source: source.as_deref().and_then(Source::parse),
        config: config.unwrap_or_default(),
        registries: registries::read(&section.get("registries")),
    }
}
