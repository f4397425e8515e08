//! Takes a request from the Node, and sees that it gets an answer.

use cluster::Node;
use model::Result;
use model::rollout::{PROGRESS, REQUEST, Request, RolloutPhase, RolloutProgress};

use super::steps::{RequestSteps, Taken, check_is_open_to_requests, give_up};
use super::{command, turn};
use crate::ops::requester::{Requester, withdrawn};
use crate::ops::upgrade;
use crate::state::ClusterApi;

/// Whether the Node has a request, or a phase of one that is left without an outcome.
pub fn is_open(node: &Node) -> bool {
    node.annotations.contains_key(REQUEST) || unfinished(node).is_some()
}

fn unfinished(node: &Node) -> Option<RolloutProgress> {
    let progress = RolloutProgress::parse(node.annotations.get(PROGRESS)?);
    progress.filter(|progress| !progress.phase.is_outcome())
}

/// The caller holds the driver lock, and the ledger has no operation.
pub async fn answer(platform: &impl RequestSteps) -> Result<()> {
    if platform.agent_upgrade_is_running().await? {
        return Ok(());
    }
    let api = platform.cluster()?;
    let Some(node) = api.node().await? else { return Ok(()) };
    let Some(request) = node.annotations.get(REQUEST) else {
        // It was withdrawn while no process was at work on it.
        let Some(left) = unfinished(&node) else { return Ok(()) };
        let message = withdrawn().one_line();
        let outcome = RolloutProgress { phase: RolloutPhase::Cancelled, message, ..left };
        return api.answer("", &outcome, upgrade::current_state(platform).await.as_ref()).await;
    };
    let requester = Requester { api: &api, request };
    match take(platform, &requester, &node).await {
        Ok(Taken::Saved) => upgrade::finish(platform).await.map(drop),
        Ok(Taken::HandedOver) => Ok(()),
        Ok(Taken::Done(phase, message)) => {
            requester.answer(phase, &message, upgrade::current_state(platform).await.as_ref()).await
        }
        Err(problem) => give_up(platform, &requester, &problem).await,
    }
}

async fn take<P: RequestSteps>(
    platform: &P,
    requester: &Requester<'_, P::Cluster>,
    node: &Node,
) -> Result<Taken> {
    let request = Request::parse(requester.request)?;
    let state = platform.node_state(&platform.saved_node().await?)?;
    check_is_open_to_requests(platform, &state)?;
    match request {
        Request::Command(command) => command::take(platform, requester, &command, &state).await,
        Request::Turn(notice) => turn::take(platform, requester, node, &notice, &state).await,
    }
}
