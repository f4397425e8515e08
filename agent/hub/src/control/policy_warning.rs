//! The built-in pod network enforces no NetworkPolicy, which whoever writes one must hear.

use std::time::Duration;

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Api;
use kube::api::ListParams;

const INTERVAL: Duration = Duration::from_secs(30);

/// Returns once the cluster has a NetworkPolicy.
pub async fn warn_once(client: kube::Client) {
    let policies = Api::<NetworkPolicy>::all(client);
    let first = ListParams::default().limit(1);
    while !policies.list_metadata(&first).await.is_ok_and(|list| !list.items.is_empty()) {
        tokio::time::sleep(INTERVAL).await;
    }
    tracing::warn!(
        "the cluster has NetworkPolicies, which the built-in pod network does not enforce"
    );
}
