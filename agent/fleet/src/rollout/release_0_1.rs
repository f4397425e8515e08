//! What the workstation does for a node of release 0.1, which knows neither a dry run nor that a drain
//! can destroy data.

use cluster::Node;
use cluster::admin::Admin;
use model::drain::{self, Deletions, EMPTYDIR_FLAG, UNMANAGED_FLAG};
use model::{Result, VersionRequest, upgrade, workload};

use super::report::{NodeUpgrade, UpgradeResult};

const EVERYTHING: Deletions = Deletions { empty_dir_data: true, unmanaged_pods: true };

/// Refuses if the node's drain would delete what is not allowed. Gives the pods that it would evict,
/// unless those did not have to be looked at.
pub async fn check_drain(
    admin: &Admin,
    node: &Node,
    allowed: Deletions,
) -> Result<Option<Vec<String>>> {
    if allowed == EVERYTHING {
        return Ok(None);
    }
    let pods = admin.workloads(&node.name).await.map_err(|problem| {
        problem.during("cannot see what the drain of nodegraft 0.1 would delete").fixed_by(format!(
            "Get the permission to list pods, upgrade nodegraft on the node first, or allow any deletion with {EMPTYDIR_FLAG} and {UNMANAGED_FLAG}."
        ))
    })?;
    drain::check_deletions(&pods, allowed)?;
    Ok(Some(pods.iter().map(ToString::to_string).collect()))
}

/// Only the node could tell which patch release is the newest, and nobody is asked for an eviction.
pub async fn dry_run(
    admin: &Admin,
    node: &Node,
    version: VersionRequest,
    allowed: Deletions,
) -> Result<NodeUpgrade> {
    if let Some(from) = node.kubelet() {
        if version == VersionRequest::Exact(from) {
            let message = format!("it is at {from} already");
            return Ok(NodeUpgrade::of(node, UpgradeResult::Unchanged, message));
        }
        upgrade::check_versions(from, version.minor(), admin.version().await?, false)?;
    }
    let evictions = match check_drain(admin, node, allowed).await? {
        Some(pods) if pods.is_empty() => "no pod".into(),
        Some(pods) => workload::names(&pods),
        None => "its pods".into(),
    };
    let message = format!(
        "would be asked for {version}, and evict {evictions}; it runs nodegraft 0.1, so its own checks and disruption budgets were not tried"
    );
    Ok(NodeUpgrade { to: None, ..NodeUpgrade::of(node, UpgradeResult::Planned, message) })
}
