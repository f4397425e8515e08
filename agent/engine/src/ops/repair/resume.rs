//! Takes up a join, an upgrade or an uninstall that nobody else is driving.

use identity::Intent;
use model::health::State;
use model::resource::Id;
use model::{ErrorKind, Result, paths};

use super::steps::{Caller, RepairSteps};
use crate::ops::{join, request, uninstall, upgrade};
use crate::state::not_joined;

/// `after_failed_upgrade` runs while the driver lock is still held.
pub async fn resume_operation(
    platform: &impl RepairSteps,
    caller: &Caller,
    after_failed_upgrade: impl AsyncFnOnce(),
) -> Result<()> {
    let state = platform.state();
    let is_due = |found| match found {
        State::Absent | State::Installed => {
            caller.is_daemon() && state.path(paths::CONFIG).exists()
        }
        State::Joined => has_open_request(caller),
        State::Joining | State::Upgrading | State::Removing => true,
    };
    let look = || state.ledger().map(|ledger| State::of(&ledger));
    let Some(holder) = caller.holder() else { return Ok(()) };
    if !is_due(look()?) {
        return Ok(());
    }
    let Some(_driver) = state.try_lock_driver(holder)? else { return Ok(()) };
    let outcome = match look()? {
        found if !is_due(found) => Ok(()),
        State::Joined => request::answer(platform).await,
        State::Upgrading => {
            let outcome = upgrade::take_up(platform).await;
            if outcome.is_err() {
                after_failed_upgrade().await;
            }
            outcome.map(drop)
        }
        State::Removing => uninstall::finish(platform).await.map(drop),
        State::Absent | State::Installed | State::Joining => finish_join(platform).await,
    };
    match outcome {
        // A change that was called off, or has given way, leaves nothing wrong with the node.
        Err(problem)
            if matches!(problem.kind, ErrorKind::Cancelled | ErrorKind::Blocked)
                && look()? == State::Joined =>
        {
            tracing::info!("{}", problem.one_line());
            Ok(())
        }
        outcome => outcome,
    }
}

fn has_open_request(caller: &Caller) -> bool {
    let Caller::Daemon(Some(snapshot)) = caller else { return false };
    matches!(&**snapshot, Ok(Some(node)) if request::is_open(node))
}

/// kubelet may have registered before the join was cut off, so the node may have been removed.
async fn finish_join(platform: &impl RepairSteps) -> Result<()> {
    keep_out_if_retired(platform).await?;
    let config = platform.state().config_file()?.ok_or_else(not_joined)?;
    let joined = join::resume(platform, &config, Intent::Unstated).await;
    if joined.is_err() {
        platform.check_deregistration().await?;
        keep_out_if_retired(platform).await?;
    }
    joined.map(drop)
}

async fn keep_out_if_retired(platform: &impl RepairSteps) -> Result<()> {
    let Some(removed) = platform.state().retirement() else { return Ok(()) };
    if platform.state().ledger()?.entries.contains_key(&Id::file(paths::KUBELET)) {
        platform.keep_out().await?;
    }
    Err(removed)
}
