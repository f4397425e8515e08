//! kubelet's configuration, kubeconfig and image credential settings. The values are nodeadm's.

use std::net::Ipv4Addr;

use serde_json::{Map, Value, json};

use crate::cluster::{Cluster, KubeadmSettings};
use crate::config::Kubelet;
use crate::facts::Facts;
use crate::paths;
use crate::render::HEADER;

const CLUSTER_DOMAIN: &str = "cluster.local";

pub const CONFIG_API: &str = "kubelet.config.k8s.io/v1beta1";

/// A cluster that is not EKS has no `region`.
pub fn provider_id(region: &str, cluster: &str, node_name: &str) -> String {
    match region {
        "" => format!("nodegraft://{node_name}"),
        _ => format!("eks-hybrid:///{region}/{cluster}/{node_name}"),
    }
}

pub fn configuration(facts: &Facts, cluster: &Cluster, node_name: &str) -> Value {
    let mut config = json!({
        "apiVersion": CONFIG_API,
        "kind": "KubeletConfiguration",
        "address": "0.0.0.0",
        "readOnlyPort": 0,
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true, "cacheTTL": "2m0s"},
            "x509": {"clientCAFile": paths::CLUSTER_CA},
        },
        "authorization": {
            "mode": "Webhook",
            "webhook": {"cacheAuthorizedTTL": "5m0s", "cacheUnauthorizedTTL": "30s"},
        },
        "cgroupDriver": "systemd",
        "cgroupRoot": "/",
        "kubeReservedCgroup": "/runtime",
        "systemReservedCgroup": "/system",
        "clusterDNS": [cluster.connection.dns_address()],
        "clusterDomain": CLUSTER_DOMAIN,
        "containerRuntimeEndpoint": format!("unix://{}", paths::CONTAINERD_SOCKET),
        "evictionHard": {
            "memory.available": "100Mi",
            "nodefs.available": "10%",
            "nodefs.inodesFree": "5%",
        },
        "featureGates": {"RotateKubeletServerCertificate": true},
        "hairpinMode": "hairpin-veth",
        "kubeReserved": {
            "cpu": reserved_cpu(facts.cpus),
            "memory": reserved_memory(facts.memory_bytes),
            "ephemeral-storage": "1Gi",
        },
        "logging": {"verbosity": 2},
        "protectKernelDefaults": true,
        "providerID": provider_id(&cluster.region, &cluster.name, node_name),
        "serializeImagePulls": false,
        "serverTLSBootstrap": true,
        "tlsCipherSuites": [
            "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
            "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
            "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
            "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
            "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
            "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
            "TLS_RSA_WITH_AES_128_GCM_SHA256",
            "TLS_RSA_WITH_AES_256_GCM_SHA384",
        ],
    });
    if let Some(KubeadmSettings { dns, domain, server_tls_bootstrap, static_pod_path }) =
        &cluster.kubeadm
    {
        config["serverTLSBootstrap"] = (*server_tls_bootstrap).into();
        if let Some(path) = static_pod_path {
            config["staticPodPath"] = path.as_str().into();
        }
        if !dns.is_empty() {
            config["clusterDNS"] = json!(dns);
        }
        if let Some(domain) = domain {
            config["clusterDomain"] = domain.as_str().into();
        }
    }
    if facts.resolver_stub {
        config["resolvConf"] = paths::RESOLVED_UPSTREAMS.into();
    }
    config
}

/// What pods are given: the cluster's name servers, and the path of the file with the machine's.
pub fn resolvers(facts: &Facts, cluster: &Cluster, kubelet: &Kubelet) -> (Vec<Ipv4Addr>, String) {
    let mut config = configuration(facts, cluster, "");
    merge(&mut config, &kubelet.config);
    let servers: Vec<&str> = match kubelet.flag("cluster-dns") {
        Some(list) => list.split(',').collect(),
        None => config["clusterDNS"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect(),
    };
    let servers = servers.into_iter().filter_map(|server| server.trim().parse().ok());
    (servers.collect(), resolv_conf(facts, kubelet))
}

/// Under which pods look up the cluster's Services.
pub fn cluster_domain(cluster: &Cluster, kubelet: &Kubelet) -> String {
    let of_cluster = cluster.kubeadm.as_ref().and_then(|kubeadm| kubeadm.domain.clone());
    let stated = kubelet.setting("cluster-domain", "clusterDomain").or(of_cluster);
    stated.filter(|domain| !domain.is_empty()).unwrap_or_else(|| CLUSTER_DOMAIN.into())
}

/// The file with the name servers of pods that do not use the cluster's. Empty if kubelet reads none.
pub fn resolv_conf(facts: &Facts, kubelet: &Kubelet) -> String {
    let default = if facts.resolver_stub { paths::RESOLVED_UPSTREAMS } else { "/etc/resolv.conf" };
    kubelet.setting("resolv-conf", "resolvConf").unwrap_or_else(|| default.into())
}

/// Takes out those of our settings that kubelet refuses beside the user's.
pub fn yield_to(config: &mut Value, kubelet: &Kubelet) {
    let reserved_cpus = kubelet.setting("reserved-cpus", "reservedSystemCPUs");
    if let Some(config) = config.as_object_mut()
        && reserved_cpus.is_some_and(|cpus| !cpus.is_empty())
    {
        config.remove("kubeReservedCgroup");
        config.remove("systemReservedCgroup");
    }
}

pub fn merge(base: &mut Value, over: &Map<String, Value>) {
    for (key, value) in over {
        match (&mut base[key], value) {
            (inner @ Value::Object(_), Value::Object(over)) => merge(inner, over),
            (slot, _) => *slot = value.clone(),
        }
    }
}

/// Sums a share of each band of `total`. A band is its width and its share in parts per 10,000.
fn banded(total: u64, bands: &[(u64, u64)]) -> impl Iterator<Item = u64> {
    bands.iter().scan(total, |left, &(width, share)| {
        let within = width.min(*left);
        *left -= within;
        Some(within * share)
    })
}

fn reserved_cpu(cpus: u64) -> String {
    let bands = [(1000, 600), (1000, 100), (2000, 50), (u64::MAX, 25)];
    format!("{}m", banded(cpus * 1000, &bands).map(|part| part / 10_000).sum::<u64>())
}

fn reserved_memory(bytes: u64) -> String {
    let bands = [(4, 2500), (4, 2000), (8, 1000), (112, 600), (u64::MAX, 200)];
    match (banded(bytes >> 30, &bands).sum::<u64>() + 5000) / 10_000 {
        0 => "255Mi".into(),
        gibibytes => format!("{gibibytes}Gi"),
    }
}

pub fn kubeconfig(cluster: &Cluster, reads_certificate: bool) -> String {
    let user = if reads_certificate {
        json!({
            "client-certificate": paths::CLIENT_CERTIFICATE,
            "client-key": paths::CLIENT_CERTIFICATE,
        })
    } else {
        json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": paths::AGENT,
            "args": ["token"],
        }})
    };
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kubernetes", "cluster": {
            "server": cluster.connection.endpoint,
            "certificate-authority": paths::CLUSTER_CA,
        }}],
        "users": [{"name": "kubelet", "user": user}],
        "contexts": [{"name": "kubelet", "context": {"cluster": "kubernetes", "user": "kubelet"}}],
        "current-context": "kubelet",
    });
    HEADER.to_owned() + &serde_yaml::to_string(&config).expect("JSON values are YAML values")
}

/// A provider other than nodegraft finds the node's credentials through `aws_config`.
pub fn image_credentials(provider: &str, aws_config: Option<&str>) -> Value {
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{
            "name": provider,
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
            "defaultCacheDuration": "12h0m0s",
            "matchImages": [
                "*.dkr.ecr.*.amazonaws.com",
                "*.dkr.ecr.*.amazonaws.com.cn",
                "*.dkr.ecr.*.amazonaws.eu",
                "*.dkr.ecr.*.c2s.ic.gov",
                "*.dkr.ecr.*.sc2s.sgov.gov",
                "*.dkr.ecr.*.cloud.adc-e.uk",
                "*.dkr.ecr.*.csp.hci.ic.gov",
                "*.dkr.ecr-fips.*.amazonaws.com",
                "*.dkr-ecr.*.on.aws",
                "*.dkr-ecr.*.on.amazonwebservices.com.cn",
                "*.dkr-ecr-fips.*.on.aws",
            ],
        }],
    });
    if let Some(path) = aws_config {
        settings["providers"][0]["env"] = json!([
            {"name": "AWS_CONFIG_FILE", "value": path},
            {"name": "AWS_PROFILE", "value": "hybrid"},
        ]);
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_is_reserved_by_band() {
        for (cpus, expected) in
            [(1, "60m"), (2, "70m"), (3, "75m"), (4, "80m"), (5, "82m"), (96, "310m")]
        {
            assert_eq!(reserved_cpu(cpus), expected, "{cpus} CPUs");
        }
    }

    #[test]
    fn memory_is_reserved_by_band_and_never_zero() {
        for (mebibytes, expected) in [
            (900, "255Mi"),
            (1990, "255Mi"),
            (2048, "1Gi"),
            (7 * 1024, "2Gi"),
            (15 * 1024, "3Gi"),
            (128 * 1024, "9Gi"),
            (512 * 1024, "17Gi"),
        ] {
            assert_eq!(reserved_memory(mebibytes << 20), expected, "{mebibytes} MiB");
        }
    }
}
