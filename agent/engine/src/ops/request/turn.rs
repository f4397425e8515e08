//! The node's turn in its NodeGroup. Anybody who may patch the Node can put a notice there, so all that
//! the node does comes from the group, which it reads itself.
//!
//! The agent goes first, since the settings may have keys that only the new one knows. Nothing of the
//! turn is saved until the rest begins: each daemon works out anew what is left.

use std::cell::Cell;
use std::time::Duration;

use cluster::Node;
use cluster::node_groups::NodeGroup;
use model::autonomy::SERVING_MARK;
use model::group::{Agent, GroupGoal, Needs, NodeState};
use model::rollout::{READY_TIMEOUT, REQUEST, Request, RolloutPhase, Turn};
use model::{ErrorKind, Problem, Result};
use tokio::time::timeout;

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
    let reached = requester.progress_on(node).map(|progress| progress.phase);
    if reached.is_none() {
        check_has_caught_up(platform)?;
    }

    if needs(&GroupGoal { agent: group.agent()?, ..GroupGoal::default() })?.agent {
        if let Some(phase) = reached {
            return Err(agent_was_cut_off(&phase));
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
        Begun::Unchanged(_) if needs.recovery => {
            Taken::Done(RolloutPhase::Unchanged, "it is healthy again".into())
        }
        Begun::Unchanged(_) => without_more,
    })
}

/// The self-test would compare what autonomy serves with what kube-proxy does.
fn check_has_caught_up(platform: &impl RequestSteps) -> Result<()> {
    if !platform.state().path(SERVING_MARK).exists() {
        return Ok(());
    }
    let cause = "kube-proxy has yet to take the Services over again";
    let problem =
        Problem::new("the node is catching up after an outage", cause, "It is asked again.");
    Err(problem.with_kind(ErrorKind::Blocked))
}

/// Its service has ended with no answer.
fn agent_was_cut_off(phase: &RolloutPhase) -> Problem {
    let fix = "See `journalctl -u nodegraft-agent-upgrade -u nodegraft-rollback` on the node.";
    if *phase == RolloutPhase::Downloading {
        let problem = Problem::new("the agent is not downloaded", "that was cut off", fix);
        return problem.with_kind(ErrorKind::Blocked);
    }
    let cause = "it was cut off, or could not report its failure";
    Problem::new("the upgrade of the agent was rolled back", cause, fix)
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
    let has_switched = Cell::new(false);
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
            requester.confirm().await?;
            has_switched.set(true);
            Ok(())
        };
        let options = SelfUpdateOptions { source, timeout: READY_TIMEOUT };
        self_update::replace_if(platform, &options, may_switch).await.map(drop)
    };
    let called_off = async {
        let problem =
            timeout(DOWNLOAD_TIMEOUT, requester.withdrawal()).await.unwrap_or_else(|_| {
                let fix = "It goes on from where it has stopped at the next turn.";
                Problem::new("the agent is not downloaded", "that has taken an hour", fix)
                    .with_kind(ErrorKind::Blocked)
            });
        if has_switched.get() { std::future::pending().await } else { problem }
    };
    let outcome = tokio::select! {
        outcome = replace => outcome,
        problem = called_off => Err(problem),
    };
    match outcome {
        Ok(()) => requester.report(RolloutPhase::Switching, "").await,
        Err(problem) => give_up(platform, &requester, &problem).await,
    }
}
