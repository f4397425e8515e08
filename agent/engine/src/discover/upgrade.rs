//! Discovery for `upgrade`: the release and the containerd to move to.

use model::config::{Artifacts, Config};
use model::runtime::UpgradeLimit;
use model::upgrade::{self, Pins};
use model::{Problem, Result, VersionRequest};

use super::containerd;
use super::discovered::{Discovered, Mode};
use super::release::ArtifactSource;
use super::runtime::RuntimeUpgrade;
use crate::resources::HostContext;
use crate::state::activation;

pub struct UpgradeRequest {
    pub version: VersionRequest,
    pub config: Option<Config>,
    pub downgrade: bool,
    /// Stands in for the configuration's `artifacts`.
    pub manifest: Option<String>,
    pub containerd: UpgradeLimit,
}

/// `node` is at `from`.
pub async fn destination(
    node: &Discovered<HostContext>,
    from: &Pins,
    request: &UpgradeRequest,
    mode: Mode,
) -> Result<Pins> {
    let context = &node.backend;
    let facts = &node.inputs.facts;
    // An edit that the daemon holds back must not come in with the version.
    let (config, containerd_fragments) = match &request.config {
        Some(given) => (activation::without_spent_code(given), containerd::read_fragments(facts)?),
        None => (node.config()?.clone(), from.containerd_fragments.clone()),
    };
    if !config.same_cluster_access(node.config()?) {
        return Err(Problem::new(
            "cannot upgrade with this configuration",
            "it changes spec.cluster, spec.hybrid, spec.overlay or spec.proxy, and an upgrade keeps those",
            "Apply it with `nodegraft init` first, or leave -c out.",
        ));
    }
    let minor = request.version.minor();
    let mut cluster = from.cluster.clone();
    cluster.version = context.access()?.api.version().await?;
    upgrade::check_versions(from.release.version, minor, cluster.version, request.downgrade)?;
    let artifacts = request.manifest.clone().map_or(config.artifacts, Artifacts::Manifest);
    let source = ArtifactSource::open(context, &artifacts, &cluster.region, mode).await?;
    let release = source.release(&context.http, request.version, facts.arch).await?;
    let runtime = RuntimeUpgrade {
        from: &from.runtime,
        kubernetes: minor,
        source: config.containerd.source,
        bundled: source.containerd(),
        leeway: request.containerd,
    };
    Ok(Pins {
        release,
        runtime: runtime.settle(facts).await?,
        cluster,
        config: config.text,
        flags: config.flags,
        group: config.group,
        containerd_fragments,
    })
}
