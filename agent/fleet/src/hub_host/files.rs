//! The files that a hub's machine gets.

use base64::prelude::{BASE64_STANDARD, Engine};
use cluster::bootstrap::ApiServer;
use ipnet::Ipv4Net;
use model::config::{self, HubConfig};
use model::pool::Subnet;
use model::{Problem, Result, Secret, paths};
use serde_json::{Value, json};

use super::settings::Settings;
use crate::hub_unit::KUBECONFIG;

/// A file without it is somebody's own.
const MARK: &str =
    "# `nodegraft setup --hub-host` manages this file, and keeps the keys that you add.";

pub fn is_ours(config: &str) -> bool {
    config.lines().any(|line| line.trim() == MARK)
}

fn to_yaml(value: &Value) -> String {
    serde_yaml::to_string(value).expect("JSON is YAML")
}

pub fn kubeconfig(server: &ApiServer, token: &Secret) -> Secret {
    let cluster = json!({"server": server.endpoint, "certificate-authority-data": BASE64_STANDARD.encode(&server.ca)});
    Secret::new(to_yaml(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "cluster", "cluster": cluster}],
        "users": [{"name": "hub", "user": {"token": token.expose()}}],
        "contexts": [{"name": "hub", "context": {"cluster": "cluster", "user": "hub"}}],
        "current-context": "hub",
    })))
}

pub fn read(text: &str) -> Result<HubConfig> {
    config::read_hub(text.as_bytes()).map_err(|errors| {
        let causes = errors.iter().map(|error| format!("{}: {}", error.field, error.cause));
        let fixes = errors.iter().map(|error| error.fix.as_str());
        Problem::new(
            format!("the hub would not start with its {}", paths::HUB_CONFIG),
            Vec::from_iter(causes).join("\n"),
            Vec::from_iter(fixes).join("\n"),
        )
    })
}

/// The HubConfig. `present` is the one that the machine has, if any: what its owner has added stays, and
/// so does its very text unless a setting changes.
pub fn config(present: &str, settings: &Settings, advertise: &str) -> Result<String> {
    let before = if present.is_empty() { None } else { Some(read(present)?) };
    let old: Value = serde_yaml::from_str(present).unwrap_or_default();
    let mut new = old.clone();
    new["apiVersion"] = "nodegraft.io/v1alpha1".into();
    new["kind"] = "HubConfig".into();
    let spec = &mut new["spec"];
    spec["cluster"]["kubeconfig"] = KUBECONFIG.into();
    // Behind a port forward, the owner may have set another port to listen on.
    if before.as_ref().is_none_or(|before| before.advertise.as_deref() != Some(advertise)) {
        spec["advertise"] = advertise.into();
        spec["listen"]["tcp"] = json!(port_of(advertise));
    }
    spec["gateway"]["networks"] = json!(settings.gateway_networks);
    spec["gateway"]["enrolmentPassthrough"] = settings.passthrough.into();
    // The owner may have split the ranges among zones.
    let fills = |subnets: &[Subnet], cidrs: &[Ipv4Net]| {
        subnets.iter().all(|subnet| cidrs.iter().any(|cidr| cidr.contains(&subnet.cidr)))
            && cidrs.iter().all(|cidr| subnets.iter().any(|subnet| cidr.contains(&subnet.cidr)))
    };
    let has_ranges = before.is_some_and(|before| {
        fills(&before.node_subnets, &settings.node_cidrs)
            && (!before.builtin_pod_network || fills(&before.pod_subnets, &settings.pod_cidrs))
    });
    if !has_ranges {
        let nodes = settings.node_cidrs.iter().map(|cidr| json!({"cidr": cidr, "use": "node"}));
        let pods = settings.pod_cidrs.iter().map(|cidr| json!({"cidr": cidr, "use": "pod"}));
        spec["subnets"] = nodes.chain(pods).collect();
    }
    let text = if new == old { present.into() } else { format!("{MARK}\n{}", to_yaml(&new)) };
    read(&text).map(|_| text)
}

pub fn port_of(address: &str) -> u16 {
    address.rsplit(':').next().and_then(|port| port.parse().ok()).unwrap_or(443)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(nodes: &str) -> Settings {
        Settings {
            node_cidrs: vec![nodes.parse().unwrap()],
            pod_cidrs: vec!["10.208.0.0/12".parse().unwrap()],
            ..Settings::default()
        }
    }

    #[test]
    fn a_repeat_keeps_what_the_owner_has_added() {
        let wanted = settings("10.200.0.0/20");
        let first = config("", &wanted, "hub.test:8443").unwrap();
        assert!(is_ours(&first));
        assert_eq!(read(&first).unwrap().tcp_port, 8443);

        let edited = first
            .replace("10.200.0.0/20", "10.200.0.0/24")
            .replace("spec:", "spec:\n  quarantine: 1h # ours");
        assert_eq!(config(&edited, &wanted, "hub.test:8443").unwrap(), edited);
        let moved =
            read(&config(&edited, &settings("10.1.0.0/20"), "hub.test:443").unwrap()).unwrap();
        assert_eq!((moved.quarantine.as_secs(), moved.tcp_port), (3600, 443));
        assert_eq!(moved.cidrs(), settings("10.1.0.0/20").cidrs());
    }

    #[test]
    fn a_configuration_that_no_hub_would_take_is_never_sent() {
        assert!(
            config("", &settings("10.208.0.0/20"), "a:443").unwrap_err().cause.contains("overlaps")
        );
        assert!(config("spec: [", &settings("10.200.0.0/20"), "a:443").is_err());
    }

    #[test]
    fn the_token_has_a_line_of_its_own_which_the_survey_leaves_out() {
        let server =
            ApiServer { endpoint: "https://a".into(), ca: "-----BEGIN CERTIFICATE-----".into() };
        let text = kubeconfig(&server, &Secret::new("s3cret".repeat(200)));
        let rest = text.expose().lines().filter(|line| !line.trim_start().starts_with("token:"));
        let rest = Vec::from_iter(rest).join("\n");
        assert!(!rest.contains("s3cret"));
        assert_eq!(model::cluster::cluster_info_ca(&rest), Some(server.ca));
    }
}
