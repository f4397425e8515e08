//! The fields of a `NodeConfig`, and the rules of its cluster, kubelet and containerd blocks.

use std::net::{Ipv4Addr, SocketAddr};

use base64::Engine;

use super::reader::{Field, Section};
use super::tree::Node;
use super::{
    Artifacts, ClusterSettings, Config, Containerd, FieldError, Kubelet, Nvidia, Provider,
    RepairMode, closed, flags, hybrid, node,
};
use crate::runtime::Source;
use crate::skips::{self, Skip};
use crate::{Secret, partition, render};

pub fn read(root: &Field<'_>, text: Secret) -> (Option<Config>, Option<Provider>) {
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
    ]);
    // An EC2 setting, which nodeadm accepts and ignores on hybrid nodes.
    let storage = spec.get("instance").section(&["localStorage"]).get("localStorage");
    storage.section(&["strategy"]).get("strategy").text();

    let (provider, credentials_file) = hybrid::read(&spec.get("hybrid"));
    let is_eks = spec
        .get("hybrid")
        .node()
        .is_none_or(|all| all.get("bootstrapToken").is_none_or(Node::is_null));
    let is_pinned =
        provider.as_ref().and_then(Provider::bootstrap).is_none_or(|one| !one.ca_hashes.is_empty());
    let cluster = cluster(&spec.get("cluster"), is_eks, is_pinned);
    let kubelet = kubelet(&spec.get("kubelet"));
    let containerd = containerd(&spec.get("containerd"));
    let (labels, taints) = node::read(&spec.get("node"), &kubelet);
    let (hubs, port) = super::hub::overlay(&spec.get("overlay"));
    if !hubs.is_empty() && kubelet.flag("node-ip").is_some() {
        let flaw = FieldError::new(
            "cannot go with kubelet's --node-ip, as the overlay address is the node IP",
            "Remove the flag.",
        );
        spec.get("overlay").report(flaw);
    }
    let nvidia = nvidia(&spec.get("nvidia"));
    let proxy = closed::proxy(&spec.get("proxy"), !hubs.is_empty());
    let artifacts = match closed::artifacts(&spec.get("artifacts")) {
        Artifacts::Published if !is_eks => Artifacts::Upstream,
        stated => stated,
    };
    let names = skips::LASTING.map(|(name, _)| name);
    let skipped = spec.get("skip").items().into_iter();
    let skips = skipped.filter_map(|one| Skip::parse(&one.optional(one_of(&names))?)).collect();
    let mode = spec.get("repair").section(&["mode"]).get("mode");
    let repair = match mode.optional(one_of(&["auto", "report", "disabled"])).as_deref() {
        Some("report") => RepairMode::Report,
        Some("disabled") => RepairMode::Disabled,
        _ => RepairMode::Auto,
    };
    let metrics = metrics(&spec.get("metrics"), 9641);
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
        hubs,
        port,
        nvidia,
        proxy,
        artifacts,
        skips,
        repair,
        metrics,
        text,
        flags: None,
    });
    (config, provider)
}

pub fn one_of<'a>(allowed: &'a [&str]) -> impl Fn(&str) -> Result<String, FieldError> + 'a {
    move |text| match allowed.contains(&text) {
        true => Ok(text.to_owned()),
        false => Err(FieldError::new(
            format!("{text:?} is not known"),
            match allowed {
                [only] => format!("Use {only}."),
                _ => format!("Use one of {}.", allowed.join(", ")),
            },
        )),
    }
}

pub fn metrics(field: &Field<'_>, default_port: u16) -> Option<SocketAddr> {
    let listen = field.section(&["listen"]).get("listen").optional(|text| match text {
        "off" => Ok(None),
        _ => text.parse().map(Some).map_err(|_| {
            let fix = format!("Write it like 127.0.0.1:{default_port}, or off.");
            FieldError::new(format!("{text:?} is not an IP address and port"), fix)
        }),
    });
    listen.unwrap_or(Some((Ipv4Addr::LOCALHOST, default_port).into()))
}

fn nvidia(field: &Field<'_>) -> Option<Nvidia> {
    let section = field.section(&["install", "devicePlugin"]);
    let (install, plugin) = (section.get("install").boolean(), section.get("devicePlugin"));
    let device_plugin = plugin.node().map_or(install, |_| plugin.boolean());
    (install || device_plugin).then_some(Nvidia { install, device_plugin })
}

/// `is_pinned` says that the authority can be checked without being given.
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
    let (address, authority) =
        (section.get("apiServerEndpoint"), section.get("certificateAuthority"));
    let (named, endpoint) = if is_eks {
        (name_and_region(&section), address.optional(endpoint))
    } else {
        let name = section.get("name").optional(|text| Ok(text.to_owned()));
        // kubeadm writes it without the scheme.
        let with_scheme = |text: &str| match text.contains("://") {
            true => endpoint(text),
            false => endpoint(&format!("https://{text}")),
        };
        let fix = "Give the API server's address, like https://192.0.2.1:6443.";
        (
            Some((name.unwrap_or("kubernetes".into()), String::new())),
            address.required(fix, with_scheme),
        )
    };
    let ca = match is_pinned {
        true => authority.optional(certificate_authority),
        false => authority.required(
            "Give it, or its hash in --discovery-token-ca-cert-hash or spec.hybrid.bootstrapToken.caCertHashes.",
            certificate_authority,
        ),
    };
    let service_cidr = section.get("cidr").optional(|text| {
        let fix = "Give the cluster's service range, such as 10.100.0.0/16.";
        text.parse().map_err(|_| FieldError::new(format!("{text:?} is not a CIDR"), fix))
    });
    section.get("id").text();
    let outpost = section.get("enableOutpost");
    if outpost.boolean() {
        outpost.warn(FieldError::new("has no effect on a hybrid node", "Remove it."));
    }
    named.map(|(name, region)| ClusterSettings { name, region, endpoint, ca, service_cidr })
}

pub fn name_and_region(cluster: &Section<'_>) -> Option<(String, String)> {
    let name = cluster.get("name").required("Set it to the EKS cluster's name.", cluster_name);
    let region =
        cluster.get("region").required(REGION_FIX, |text| match partition::is_region(text) {
            true => Ok(text.to_owned()),
            false => Err(FieldError::new(format!("{text:?} is not an AWS region"), REGION_FIX)),
        });
    name.zip(region)
}

const REGION_FIX: &str = "Set it to the cluster's AWS region, such as us-west-2.";

fn cluster_name(text: &str) -> Result<String, FieldError> {
    let valid = text.len() <= 100
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    valid.then(|| text.to_owned()).ok_or_else(|| {
        FieldError::new(
            format!("{text:?} is not an EKS cluster name"),
            "Use up to 100 letters, digits, hyphens and underscores: the name, not the ARN.",
        )
    })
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
    let packed: String = text.split_whitespace().collect();
    let bytes = base64::engine::general_purpose::STANDARD.decode(packed).ok();
    let pem = bytes.map(|bytes| crate::text::decode(&bytes).replace('\r', ""));
    pem.filter(|pem| pem.contains("-----BEGIN CERTIFICATE-----")).ok_or_else(|| {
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
        image_provider: section.get("imageCredentialProvider").optional(closed::absolute),
    }
}

fn containerd(field: &Field<'_>) -> Containerd {
    let section = field.section(&["config", "source"]);
    let source = section.get("source").optional(one_of(&Source::NAMES));
    let field = section.get("config");
    let config = field.text().and_then(|text| {
        render::containerd::parse(text).map_err(|(line, flaw)| field.report_within(line, flaw)).ok()
    });
    Containerd {
        source: source.as_deref().and_then(Source::parse),
        config: config.unwrap_or_default(),
    }
}
