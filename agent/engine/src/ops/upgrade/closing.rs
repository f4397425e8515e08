//! The last phase of an upgrade, which tells the cluster and clears the ledger.

use jiff::Timestamp;
use model::group::NodeState;
use model::health::Event;
use model::ledger::OwnCordon;
use model::rollout::RolloutPhase;
use model::upgrade::Upgrade;
use model::{ErrorKind, Problem, Result};
use tokio::time::timeout;

use super::options::UpgradeSteps;
use crate::ops::requester::Requester;
use crate::state::{API_TIMEOUT, ClusterApi};

/// A node that is not `usable` stays cordoned.
pub(super) async fn close<P: UpgradeSteps>(
    platform: &P,
    api: &P::Cluster,
    upgrade: &Upgrade,
    failure: Option<&Problem>,
    usable: bool,
) -> Result<()> {
    let done = upgrade.achievement();
    let requester = upgrade.request.as_ref().map(|request| Requester { api, request });
    let has_cordoned = upgrade.drain.has_cordoned();
    let tell_cluster = async {
        if has_cordoned && usable {
            api.cordon(false).await?;
            tracing::info!("uncordoned the node");
        }
        let Some(requester) = &requester else { return Ok(()) };
        let mut state = current_state(platform).await;
        if let Some(state) = &mut state {
            // The ledger hears of it only below.
            let earlier = state.is_kept_cordoned && failure.is_some();
            state.is_kept_cordoned = if has_cordoned { !usable } else { earlier };
        }
        let success =
            if upgrade.only_reboots() { RolloutPhase::Rebooted } else { RolloutPhase::Upgraded };
        match failure {
            Some(problem) => requester.answer_failure(problem, state.as_ref()).await,
            None => requester.answer(success, &done, state.as_ref()).await,
        }
    };
    tell_cluster.await.map_err(|problem| {
        let outcome = failure.map_or(done.clone(), Problem::one_line);
        problem
            .during("cannot reopen the node after its upgrade")
            .fixed_by(format!("The daemon does so once it can. {outcome}"))
    })?;

    let has_failed = failure.is_some_and(|problem| match &requester {
        Some(requester) => requester.outcome_of(problem) == RolloutPhase::Failed,
        None => problem.kind != ErrorKind::Cancelled,
    });
    let reason = if upgrade.only_reboots() { "Rebooted" } else { "Upgraded" };
    let event = match failure {
        None => Some(Event::new(platform.now(), false, reason, &done)),
        Some(problem) => has_failed.then(|| failure_event(platform.now(), problem)),
    };
    if let Some(event) = event {
        let _ = timeout(API_TIMEOUT, api.post(&event)).await;
    }
    // A group's status has the failure. It would outlast its cause here, if the group is put back.
    let is_kept_on_record = has_failed && !(upgrade.is_groups_turn() && usable);
    platform
        .state()
        .update_ledger(|ledger| {
            ledger.operation = None;
            if failure.is_none() || is_kept_on_record {
                ledger.failed_upgrade = failure.cloned();
            }
            if has_cordoned {
                ledger.cordon = if usable { None } else { Some(OwnCordon::Kept) };
            } else if ledger.cordon.is_some() && (failure.is_none() || !usable) {
                // This upgrade has left an earlier cordon alone, but knows better what it is good for.
                ledger.cordon = Some(if usable { OwnCordon::ToLift } else { OwnCordon::Kept });
            }
            // After a failure the downloads stay, for the next try.
            if failure.is_none() {
                platform.prune_downloads(ledger);
            }
        })
        .await
}

/// `None` if the machine cannot be looked at. The next repair publishes it then.
pub async fn current_state(platform: &impl UpgradeSteps) -> Option<NodeState> {
    platform.node_state(&platform.saved_node().await.ok()?).ok()
}

pub fn failure_event(now: Timestamp, problem: &Problem) -> Event {
    Event::new(now, true, "UpgradeFailed", &problem.one_line())
}
