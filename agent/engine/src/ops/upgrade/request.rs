//! An upgrade that the cluster asks for, through an annotation of the Node.

use model::rollout::{
    Action, PROGRESS, READY_TIMEOUT, REQUEST, Request, RolloutPhase, RolloutRequest,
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
    let answer = match Request::parse(&asked).and_then(command_of) {
        Ok(request) if request.dry_run => dry_run(platform, request).await,
        request => match async { start(platform, &api, request?).await }.await {
            Ok(Begun::Saved) => return phases::finish(platform).await.map(drop),
            Ok(Begun::Unchanged(outcome)) => unchanged(&outcome),
            Err(problem) => {
                tracing::warn!("{}", problem.one_line());
                api.post(&phases::event(platform.now(), Err(&problem))).await?;
                phases::progress(RolloutPhase::Failed, &problem.one_line())
            }
        },
    };
    api.annotate(&[(REQUEST, None), (PROGRESS, Some(answer))]).await
}

async fn dry_run(platform: &impl UpgradeSteps, request: RolloutRequest) -> String {
    match async { command::preview(platform, &options(platform, request)?).await }.await {
        Ok(planned) if planned.outcome.changed => {
            phases::progress(RolloutPhase::Planned, &planned.summary())
        }
        Ok(planned) => unchanged(&planned.outcome),
        Err(problem) => phases::progress(RolloutPhase::Failed, &problem.one_line()),
    }
}

async fn start(
    platform: &impl UpgradeSteps,
    api: &impl ClusterApi,
    request: RolloutRequest,
) -> Result<Begun> {
    let options = options(platform, request)?;
    tracing::info!("the cluster asks for Kubernetes {}", options.request.version);
    api.annotate(&[(PROGRESS, Some(phases::progress(RolloutPhase::Downloading, "")))]).await?;
    prepare::begin(platform, &options, true).await
}

fn unchanged(outcome: &Upgraded) -> String {
    phases::progress(RolloutPhase::Unchanged, &format!("it is at {} already", outcome.to))
}

fn options(platform: &impl Platform, request: RolloutRequest) -> Result<UpgradeOptions> {
    if let Some(until) = platform.state().paused_until(platform.now()) {
        return Err(Problem::new(
            "this node refuses the upgrade",
            format!("its repair is paused until {until}"),
            "Run `nodegraft repair --resume` on it.",
        ));
    }
    let Action::Upgrade(version) = request.action else { return Err(unknown()) };
    Ok(UpgradeOptions {
        request: UpgradeRequest {
            version,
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

fn command_of(request: Request) -> Result<RolloutRequest> {
    if let Request::Command(command) = request { Ok(command) } else { Err(unknown()) }
}

fn unknown() -> Problem {
    Problem::new("this node refuses the request", "it asks for no version", "Ask for one.")
}
