//! Looks after a cordon of ours that has outlasted the operation which set it.

use model::Result;
use model::ledger::OwnCordon;

use crate::ops::platform::Platform;
use crate::state::{ClusterApi, ConvergeLock, try_get_node};

pub async fn settle(platform: &impl Platform, lock: &ConvergeLock) -> Result<()> {
    let own = lock.ledger.read(|ledger| match ledger.operation {
        // An upgrade takes the cordon over.
        Some(_) => None,
        None => ledger.cordon,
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
