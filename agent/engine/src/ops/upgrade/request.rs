//! An upgrade that the cluster asks for, through an annotation of the Node.

use model::rollout::{
    PROGRESS, READY_TIMEOUT, REQUEST, RolloutPhase, RolloutProgress, RolloutRequest,
};
use model::runtime::UpgradeLimit;
use model::{Problem, Result};

use super::options::{UpgradeOptions, UpgradeSteps, Upgraded};
use super::prepare::{self, Begun};
use super::{command, phases};
use crate::discover::UpgradeRequest;
use crate::ops::platform::Platform;
use crate::state::ClusterApi;

/// The caller holds the driver lock.
pub async fn answer_request(platform: &impl UpgradeSteps) -> Result<()> {
    let api = platform.cluster()?;
    let Some(asked) = api.node().await?.and_then(|mut node| node.annotations.remove(REQUEST))
    else {
        return Ok(());
    };
    let answer = match RolloutRequest::parse(&asked) {
        Ok(request) if request.dry_run => dry_run(platform, request).await,
        request => match async { start(platform, &api, request?).await }.await {
            Ok(Begun::Saved) => return phases::finish(platform).await.map(drop),
            Ok(Begun::Unchanged(outcome)) => unchanged(&outcome),
            Err(problem) => {
                tracing::warn!("{}", problem.one_line());
                api.post(&phases::event(platform.now(), Err(&problem))).await?;
                RolloutProgress::annotation(RolloutPhase::Failed, &problem.one_line())
            }
        },
    };
    api.annotate(&[(REQUEST, None), (PROGRESS, Some(answer))]).await
}

async fn dry_run(platform: &impl UpgradeSteps, request: RolloutRequest) -> String {
    match async { command::preview(platform, &options(platform, request)?).await }.await {
        Ok(planned) if planned.outcome.changed => {
            RolloutProgress::annotation(RolloutPhase::Planned, &planned.summary())
        }
        Ok(planned) => unchanged(&planned.outcome),
        Err(problem) => RolloutProgress::annotation(RolloutPhase::Failed, &problem.one_line()),
    }
}

async fn start(
    platform: &impl UpgradeSteps,
    api: &impl ClusterApi,
    request: RolloutRequest,
) -> Result<Begun> {
    let options = options(platform, request)?;
    tracing::info!("the cluster asks for Kubernetes {}", request.version);
    api.annotate(&[(PROGRESS, Some(RolloutProgress::annotation(RolloutPhase::Downloading, "")))])
        .await?;
    prepare::begin(platform, &options, true).await
}

fn unchanged(outcome: &Upgraded) -> String {
    RolloutProgress::annotation(
        RolloutPhase::Unchanged,
        &format!("it is at {} already", outcome.to),
    )
}

fn options(platform: &impl Platform, request: RolloutRequest) -> Result<UpgradeOptions> {
    if let Some(until) = platform.state().paused_until(platform.now()) {
        return Err(Problem::new(
            "this node refuses the upgrade",
            format!("its repair is paused until {until}"),
            "Run `nodegraft repair --resume` on it.",
        ));
    }
    Ok(UpgradeOptions {
        request: UpgradeRequest {
            version: request.version,
            config: None,
            downgrade: false,
            manifest: None,
            containerd: UpgradeLimit::Any,
        },
        cordon: true,
        evict: true,
        may_delete: request.may_delete,
        timeout: request.timeout,
        ready_timeout: READY_TIMEOUT,
    })
}
