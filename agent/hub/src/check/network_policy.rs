//! The check `network-policy`: whether every node with the built-in pod network enforces it.

use cluster::overlay_peers::explain;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use model::components::pod_network::{ENFORCES_POLICY, LABEL};
use model::config::HubConfig;
use model::health::Check;
use model::{Problem, Result};

const NAME: &str = "network-policy";

pub async fn network_policy(config: &HubConfig, client: Option<&kube::Client>) -> Check {
    if !config.builtin_pod_network {
        return Check::skipped(NAME, "another CNI has the pod network");
    }
    let Some(client) = client else { return Check::skipped(NAME, "the hub cannot read the Nodes") };
    judge(client).await.unwrap_or_else(|problem| Check::new(NAME, Err(problem)))
}

async fn judge(client: &kube::Client) -> Result<Check> {
    let with_builtin_network = ListParams::default().labels(LABEL);
    let nodes = Api::<Node>::all(client.clone()).list_metadata(&with_builtin_network).await;
    let nodes = nodes.map_err(explain)?;
    let open = nodes.iter().filter(|node| !node.annotations().contains_key(ENFORCES_POLICY));
    let open: Vec<_> = open.map(ResourceExt::name_any).collect();
    if open.is_empty() {
        return Ok(Check::new(NAME, Ok(format!("all {} nodes enforce it", nodes.items.len()))));
    }
    let problem = Problem::new(
        "some nodes do not enforce NetworkPolicy yet",
        open.join(", "),
        "Upgrade nodegraft on them to 0.2 or later. If it is, `nodegraft status` there says why.",
    );
    let first = ListParams::default().limit(1);
    let policies = Api::<NetworkPolicy>::all(client.clone()).list_metadata(&first).await;
    Ok(if policies.map_err(explain)?.items.is_empty() {
        Check::advisory(NAME, Err(problem))
    } else {
        Check::new(NAME, Err(problem))
    })
}
