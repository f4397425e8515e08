//! Looks after a cordon of ours that has outlasted the operation which set it.

use model::ledger::{Ledger, Operation, OwnCordon};
use model::{Problem, Result};

use super::platform::Platform;
use crate::state::{ClusterApi, ConvergeLock, try_get_node};

pub async fn settle(platform: &impl Platform, lock: &ConvergeLock) -> Result<()> {
    let own = lock.ledger.read(|ledger| match &ledger.operation {
        None => ledger.cordon,
        Some(Operation::Upgrading(upgrade)) if upgrade.drain.waiting => ledger.cordon,
        // Its drain has taken the cordon over.
        Some(_) => None,
    });
    let Some(own) = own else { return Ok(()) };
    let api = platform.cluster()?;
    // The daemon's snapshot may be from before the cordon. An outage is reported elsewhere.
    let Ok(node) = try_get_node(&api).await else { return Ok(()) };
    // Once somebody has lifted it, any later cordon is theirs.
    if node.is_some_and(|node| node.cordoned) {
        if own == OwnCordon::Kept {
            return Ok(());
        }
        api.cordon(false).await.map_err(|problem| problem.during("cannot uncordon the node"))?;
        tracing::info!("uncordoned the node");
    }
    lock.ledger.update(|ledger| ledger.cordon = None).await
}

pub fn warning(ledger: &Ledger) -> Option<Problem> {
    (ledger.cordon == Some(OwnCordon::Kept)).then(|| {
        Problem::new(
            "the node is still cordoned",
            "it was not healthy after a reboot, or after the rollback of an upgrade",
            "Once the node works, run `nodegraft upgrade` again, or `kubectl uncordon`.",
        )
    })
}
