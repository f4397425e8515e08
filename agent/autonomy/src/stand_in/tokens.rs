//! The service account tokens in pods' volumes. None is ever saved.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::saved::items;

/// No server takes it. kubelet replaces it as soon as it is back with the cluster.
const PLACEHOLDER: &str = "no-token-while-the-cluster-is-out-of-reach";
const DEFAULT_SECONDS: i64 = 3600;

/// A pod that has been running keeps the token that it has. After a boot it gets a placeholder.
pub fn grant(mut request: Value, pod: &Value, kubelet_root: &Path) -> Value {
    let seconds = request["spec"]["expirationSeconds"].as_i64().unwrap_or(DEFAULT_SECONDS);
    let expires = Timestamp::now().saturating_add(SignedDuration::from_secs(seconds));
    let token = mounted(&request["spec"], pod, kubelet_root).unwrap_or(PLACEHOLDER.into());
    let expires = format!("{:.0}", expires.unwrap_or(Timestamp::MAX));
    request["status"] = json!({"token": token, "expirationTimestamp": expires});
    request
}

fn mounted(asked: &Value, pod: &Value, kubelet_root: &Path) -> Option<String> {
    let audience = asked["audiences"][0].as_str().unwrap_or_default();
    let uid = pod["metadata"]["uid"].as_str()?;
    let volumes = kubelet_root.join("pods").join(uid).join("volumes/kubernetes.io~projected");
    items(&pod["spec"]["volumes"]).find_map(|volume| {
        let mut sources = items(&volume["projected"]["sources"])
            .filter_map(|source| source.get("serviceAccountToken"));
        let source =
            sources.find(|source| source["audience"].as_str().unwrap_or_default() == audience)?;
        let path = volumes.join(volume["name"].as_str()?).join(source["path"].as_str()?);
        std::fs::read_to_string(path).ok()
    })
}
