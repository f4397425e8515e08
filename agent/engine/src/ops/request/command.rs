//! The request of `upgrade` or `reboot` on a workstation.

use std::time::Duration;

use model::group::NodeState;
use model::rollout::{Action, READY_TIMEOUT, Reboot, RolloutPhase, RolloutRequest};
use model::{Problem, Result};

use super::steps::{RequestSteps, Taken, to_version};
use crate::ops::requester::Requester;
use crate::ops::upgrade::{self, Begun, UpgradeOptions, Upgraded};

pub(super) async fn take<P: RequestSteps>(
    platform: &P,
    requester: &Requester<'_, P::Cluster>,
    request: &RolloutRequest,
    state: &NodeState,
) -> Result<Taken> {
    let version = match request.action {
        Action::Upgrade(version) => Some(version),
        Action::Reboot(Reboot::IfNeeded) if state.reboot_needed.is_empty() => {
            return Ok(Taken::Done(RolloutPhase::Unchanged, "it needs no reboot".into()));
        }
        Action::Reboot(_) => None,
    };
    let options = UpgradeOptions {
        request: version.map(to_version),
        reboot: version.is_none(),
        turn: None,
        cordon: true,
        evict: true,
        may_delete: request.may_delete,
        timeout: time_left(request, platform.now())?,
        ready_timeout: READY_TIMEOUT,
    };
    if request.dry_run {
        return Ok(match upgrade::preview(platform, &options).await {
            Ok(planned) if planned.outcome.changed => {
                Taken::Done(RolloutPhase::Planned, planned.summary())
            }
            Ok(planned) => unchanged(&planned.outcome),
            Err(problem) => Taken::Done(RolloutPhase::Failed, problem.one_line()),
        });
    }
    if let Some(version) = version {
        tracing::info!("the cluster asks for Kubernetes {version}");
        requester.report(RolloutPhase::Downloading, "").await?;
    } else {
        tracing::info!("the cluster asks for a reboot");
        requester.report(RolloutPhase::Draining, "").await?;
    }
    Ok(match upgrade::begin(platform, &options, Some(requester.request)).await? {
        Begun::Saved => Taken::Saved,
        Begun::Unchanged(outcome) => unchanged(&outcome),
    })
}

/// A node that was offline must not act days later on a request whose command is long gone.
fn time_left(request: &RolloutRequest, now: jiff::Timestamp) -> Result<Duration> {
    let Some(expires) = request.expires else { return Ok(request.timeout) };
    let left = Duration::try_from(expires.duration_since(now)).map_err(|_| {
        Problem::new(
            "this node refuses the request",
            format!("it expired at {expires:.0}, and the node's clock says {now:.0}"),
            "Run the command again. If that is not the time, set the clock.",
        )
    })?;
    Ok(left.min(request.timeout))
}

fn unchanged(outcome: &Upgraded) -> Taken {
    Taken::Done(RolloutPhase::Unchanged, format!("it is at {} already", outcome.to))
}
