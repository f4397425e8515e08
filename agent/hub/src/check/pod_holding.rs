//! The check `pod-holding`: whether the hub may hold the pods of the nodes that ask for it.

use cluster::holding::APPLY_MANIFEST;
use cluster::overlay_peers::explain;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use model::autonomy::HOLD_PODS_FOR;
use model::health::Check;
use model::{Problem, Result};

use crate::control::holding::{Access, access};

const NAME: &str = "pod-holding";

pub async fn pod_holding(client: Option<&kube::Client>) -> Check {
    let Some(client) = client else { return Check::skipped(NAME, "the hub cannot read the Nodes") };
    judge(client).await.unwrap_or_else(|problem| Check::new(NAME, Err(problem)))
}

async fn judge(client: &kube::Client) -> Result<Check> {
    let nodes = Api::<Node>::all(client.clone()).list_metadata(&ListParams::default()).await;
    let nodes = nodes.map_err(explain)?;
    let count = nodes.iter().filter(|node| node.annotations().contains_key(HOLD_PODS_FOR)).count();
    let outcome = match access(client).await? {
        Access::Unguarded(problem) => return Err(problem),
        _ if count == 0 => Ok("no node has autonomy".into()),
        Access::Guarded => Ok(format!("the hub may hold pods; nodes with autonomy: {count}")),
        Access::Withheld => Err(Problem::new(
            "pods are not held, so the cluster evicts those of a site that is cut off",
            format!("the hub may not change tolerations; nodes with autonomy: {count}"),
            APPLY_MANIFEST,
        )),
    };
    Ok(Check::advisory(NAME, outcome))
}
