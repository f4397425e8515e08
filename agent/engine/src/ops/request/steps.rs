//! What answering a request needs of the machine, and what comes of it.

use model::config::Management;
use model::group::NodeState;
use model::rollout::RolloutPhase;
use model::runtime::UpgradeLimit;
use model::{ErrorKind, Problem, Result, VersionRequest};
use tokio::time::timeout;

use crate::discover::UpgradeRequest;
use crate::ops::platform::Platform;
use crate::ops::requester::Requester;
use crate::ops::self_update::SelfUpdateSteps;
use crate::ops::upgrade::{self, UpgradeSteps};
use crate::state::{API_TIMEOUT, ClusterApi};

pub trait RequestSteps: UpgradeSteps + SelfUpdateSteps {
    /// Has [`super::upgrade_agent`] run outside the daemon, which it restarts.
    async fn start_agent_upgrade(&self) -> Result<()>;

    /// Whether that is at work, or a new agent is on trial for any other reason.
    async fn agent_upgrade_is_running(&self) -> Result<bool>;
}

/// How far a request has come once the node has looked at it.
pub(super) enum Taken {
    /// An upgrade is in the ledger, and gives the answer.
    Saved,
    /// The agent is being upgraded, and the next daemon goes on with the request.
    HandedOver,
    Done(RolloutPhase, String),
}

pub(super) fn check_is_open_to_requests(platform: &impl Platform, state: &NodeState) -> Result<()> {
    let refuse = |cause: String, fix: &str| {
        Err(Problem::new("this node refuses the request", cause, fix).with_kind(ErrorKind::Blocked))
    };
    if state.management == Management::Local {
        return refuse(
            "its spec.management is local".into(),
            "Make the change on the node itself.",
        );
    }
    match platform.state().paused_until(platform.now()) {
        Some(until) => refuse(
            format!("its repair is paused until {until}"),
            "Run `nodegraft repair --resume` on it.",
        ),
        None => Ok(()),
    }
}

/// A request never downgrades, and names no source of software.
pub(super) fn to_version(version: VersionRequest) -> UpgradeRequest {
    UpgradeRequest {
        version,
        config: None,
        downgrade: false,
        manifest: None,
        containerd: UpgradeLimit::Any,
    }
}

/// Answers a request that has ended with no upgrade in the ledger.
pub(super) async fn give_up<P: UpgradeSteps>(
    platform: &P,
    requester: &Requester<'_, P::Cluster>,
    problem: &Problem,
) -> Result<()> {
    tracing::warn!("{}", problem.one_line());
    if requester.outcome_of(problem) == RolloutPhase::Failed {
        let event = upgrade::failure_event(platform.now(), problem);
        let _ = timeout(API_TIMEOUT, requester.api.post(&event)).await;
    }
    requester.answer_failure(problem, upgrade::current_state(platform).await.as_ref()).await
}
