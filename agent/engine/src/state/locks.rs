//! The driver lock, held for a whole operation, and the converge lock, held for one reconcile or one
//! change of the ledger. The driver lock is taken first.

use std::sync::Arc;

use host::lock::Lock;
use model::ledger::{Ledger, Operation};
use model::{Problem, Result, paths};

use super::dir::StateDir;
use super::ledger::LedgerStore;

/// The converge lock, with the ledger as it was found under it.
pub struct ConvergeLock {
    pub ledger: Arc<LedgerStore>,
    _lock: Lock,
}

/// Each `holder` names the command to any process that has to wait.
impl StateDir {
    pub(super) async fn lock(&self, path: &str, holder: &str) -> Result<Lock> {
        let waiting = |other: &str| tracing::info!("waiting for {other} to finish");
        Lock::acquire(&self.path(path), holder, waiting).await
    }

    pub async fn lock_driver(&self, holder: &str) -> Result<Lock> {
        self.lock(paths::DRIVER_LOCK, holder).await
    }

    pub fn try_lock_driver(&self, holder: &str) -> Result<Option<Lock>> {
        Lock::if_free(&self.path(paths::DRIVER_LOCK), holder)
    }

    /// For a command that cannot begin while an upgrade or an uninstall is unfinished.
    pub async fn lock_idle_driver(&self, holder: &str) -> Result<Lock> {
        let lock = self.lock_driver(holder).await?;
        match &self.ledger()?.operation {
            Some(other) => Err(unfinished(other)),
            None => Ok(lock),
        }
    }

    pub async fn lock_converge(&self, holder: &str) -> Result<ConvergeLock> {
        let lock = self.lock(paths::CONVERGE_LOCK, holder).await?;
        Ok(ConvergeLock { ledger: self.open_ledger()?, _lock: lock })
    }

    /// As [`Self::lock_converge`], but first brings back the ledger from before an agent upgrade, if
    /// this binary cannot read the present one.
    pub async fn lock_converge_for_rollback(&self, holder: &str) -> Result<ConvergeLock> {
        let lock = self.lock(paths::CONVERGE_LOCK, holder).await?;
        self.restore_previous_ledger_if_needed()?;
        Ok(ConvergeLock { ledger: self.open_ledger()?, _lock: lock })
    }

    /// Changes the ledger between reconciles.
    pub async fn update_ledger(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let _lock = Lock::acquire(&self.path(paths::CONVERGE_LOCK), "nodegraft", |_| {}).await?;
        self.open_ledger()?.update(change).await
    }
}

pub fn unfinished(operation: &Operation) -> Problem {
    let (job, command) = match operation {
        Operation::Upgrading(upgrade) if upgrade.reboot => ("a reboot", "repair".into()),
        Operation::Upgrading(upgrade) => {
            ("an upgrade", format!("upgrade {}", upgrade.to.release.version))
        }
        Operation::Removing(_) => ("an uninstall", "uninstall".into()),
    };
    Problem::new(
        format!("{job} of this node has not finished"),
        "it is still at work, or was cut off",
        format!("Run `nodegraft {command}`, which waits for it or finishes it."),
    )
}
