//! The node's turn in its NodeGroup. Anybody who may patch the Node can put a notice there, so all that
//! the node does comes from the group, which it reads itself.
//!
//! The agent goes first, since the settings may have keys that only the new one knows. Nothing of the
//! turn is saved until the rest begins: each daemon works out anew what is left.

use std::time::Duration;

use cluster::Node;
use cluster::node_groups::NodeGroup;
use model::group::{Agent, GroupGoal, Needs, NodeState};
use model::rollout::{READY_TIMEOUT, REQUEST, Request, RolloutPhase, Turn};
use model::{ErrorKind, Problem, Result};

use super::steps::{RequestSteps, Taken, give_up, to_version};
use crate::ops::requester::Requester;
use crate::ops::self_update::{self, AgentSource, SelfUpdateOptions};
use crate::ops::upgrade::{self, Begun, TurnOptions, UpgradeOptions};
use crate::state::{ClusterApi, not_joined};

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) async fn take<P: RequestSteps>(
    platform: &P,
    requester: &Requester<'_, P::Cluster>,
    node: &Node,
    notice: &Turn,
    state: &NodeState,
) -> Result<Taken> {
    let group = verified_group(requester.api, node, notice).await?;
    let kubelet = platform.state().ledger()?.release.ok_or_else(not_joined)?.version;
    let needs = |goal: &GroupGoal| goal.needs(state, kubelet, &node.info.architecture);
    let reached = requester.phase_on(node);

    if needs(&GroupGoal { agent: group.agent()?, ..GroupGoal::default() })?.agent {
        if reached.is_some_and(|phase| phase != RolloutPhase::Downloading) {
            return Err(Problem::new(
                "the upgrade of the agent was rolled back",
                "it was cut off, or could not report its failure",
                "See `journalctl -u nodegraft-agent-upgrade -u nodegraft-rollback` on the node.",
            ));
        }
        tracing::info!("it is this node's turn in the group {}, for a new agent", notice.group);
        requester.report(RolloutPhase::Downloading, "").await?;
        platform.start_agent_upgrade().await?;
        return Ok(Taken::HandedOver);
    }

    let goal = group.goal()?;
    let needs = needs(&goal)?;
    let without_more = if reached == Some(RolloutPhase::Switching) {
        Taken::Done(RolloutPhase::Upgraded, "Upgraded the agent.".into())
    } else {
        Taken::Done(RolloutPhase::Unchanged, "it is current already".into())
    };
    if needs.is_empty() {
        return Ok(without_more);
    }
    tracing::info!("it is this node's turn in the group {}", notice.group);
    requester.report(RolloutPhase::Downloading, "").await?;
    let options = options(platform, &group, goal, needs)?;
    Ok(match upgrade::begin(platform, &options, Some(requester.request)).await? {
        Begun::Saved => Taken::Saved,
        Begun::Unchanged(_) => without_more,
    })
}

async fn verified_group(api: &impl ClusterApi, node: &Node, notice: &Turn) -> Result<NodeGroup> {
    let group = api.group(&notice.group).await.map_err(|problem| {
        problem.during("the node cannot read its NodeGroup").with_kind(ErrorKind::Blocked)
    })?;
    group.filter(|group| group.gives_turn(node, &notice.id)).ok_or_else(|| {
        Problem::new(
            "this node ignores the notice of its turn",
            "no NodeGroup of that name gives it that turn",
            "The controller asks again if there is something to do.",
        )
        .with_kind(ErrorKind::Cancelled)
    })
}

fn options(
    platform: &impl RequestSteps,
    group: &NodeGroup,
    goal: GroupGoal,
    needs: Needs,
) -> Result<UpgradeOptions> {
    let version = if needs.version { goal.version } else { None };
    let settings = if needs.settings { goal.settings } else { platform.state().group_settings() };
    let termination_grace_period = group.termination_grace_period()?;
    Ok(UpgradeOptions {
        request: version.map(to_version),
        reboot: needs.reboot,
        turn: Some(TurnOptions { settings, termination_grace_period }),
        cordon: true,
        evict: true,
        may_delete: group.may_delete(),
        timeout: DOWNLOAD_TIMEOUT,
        ready_timeout: READY_TIMEOUT,
    })
}

/// The agent's part of a turn. It answers a failure itself, and leaves a success to the new daemon.
pub async fn upgrade_agent(platform: &impl RequestSteps) -> Result<()> {
    let api = platform.cluster()?;
    let Some(node) = api.node().await? else { return Ok(()) };
    let Some(request) = node.annotations.get(REQUEST) else { return Ok(()) };
    let Ok(Request::Turn(notice)) = Request::parse(request) else { return Ok(()) };
    let requester = Requester { api: &api, request };
    let replace = async {
        let source = match verified_group(&api, &node, &notice).await?.agent()? {
            None => return Ok(()),
            Some(Agent::Package(version)) => AgentSource::Package(version),
            Some(Agent::Binaries(mut binaries)) => {
                let Some(binary) = binaries.remove(&node.info.architecture) else { return Ok(()) };
                AgentSource::Binary { location: binary.url, digest: Some(binary.sha256) }
            }
        };
        let may_switch = async || {
            requester.report(RolloutPhase::UpgradingAgent, "").await?;
            requester.confirm().await
        };
        let options = SelfUpdateOptions { source, timeout: READY_TIMEOUT };
        self_update::replace_if(platform, &options, may_switch).await.map(drop)
    };
    match replace.await {
        Ok(()) => requester.report(RolloutPhase::Switching, "").await,
        Err(problem) => give_up(platform, &requester, &problem).await,
    }
}
