//! What the reconciler asks of a machine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use model::components::{Desired, Inputs};
use model::plan::Change;
use model::resource::{Id, Observed, Resource};
use model::{Problem, Result};

use crate::state::{LedgerStore, NodeSnapshot};

/// Enough for a health check that is tried twice, or to hash the largest binaries on a slow disk.
pub const OBSERVATION_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Observations {
    pub seen: BTreeMap<Id, Observed>,
    /// What cannot be seen for now, for a reason that is reported elsewhere.
    pub unknown: BTreeSet<Id>,
    /// What could not be looked at.
    pub failed: BTreeMap<Id, Problem>,
}

impl Observations {
    /// Runs the observations side by side. One that fails or hangs holds up no other.
    pub async fn gather<F>(each: impl IntoIterator<Item = (Id, F)>) -> Self
    where
        F: Future<Output = Result<Observed>>,
    {
        let within_deadline = |(id, observation): (Id, F)| async move {
            let outcome = tokio::time::timeout(OBSERVATION_TIMEOUT, observation).await;
            let outcome = outcome.unwrap_or_else(|_| Err(timed_out(&id)));
            (id, outcome)
        };
        let mut observations = Self::default();
        for (id, outcome) in join_all(each.into_iter().map(within_deadline)).await {
            match outcome {
                Ok(seen) => drop(observations.seen.insert(id, seen)),
                Err(problem) => drop(observations.failed.insert(id, problem)),
            }
        }
        observations
    }
}

fn timed_out(id: &Id) -> Problem {
    Problem::new(
        format!("cannot check {id}"),
        format!("there was no answer in {} s", OBSERVATION_TIMEOUT.as_secs()),
        "Look for a hung process or a dead mount. It is checked again in the next reconcile.",
    )
}

/// The changes that would do harm now, each with the reason.
pub type Refusals = BTreeMap<Id, Problem>;

/// Each method that changes the machine writes its intent to the ledger first, and may be cut off
/// at any point and repeated.
pub trait Backend {
    fn ledger(&self) -> &LedgerStore;

    /// The Node as discovery has seen it. `None` while the machine has no identity.
    fn node_snapshot(&self) -> Option<&NodeSnapshot>;

    /// Changes nothing, and never takes the ledger's word.
    async fn observe(&self, desired: &Desired) -> Result<Observations>;

    /// Changes nothing, and does not wait.
    async fn preflight(&self, desired: &Desired, changes: &[Change]) -> Refusals;

    /// Waits for other software that has something in use which the changes need.
    async fn wait_until_free(&self, changes: &[Change]) -> Result<()>;

    /// Fetches what later changes will need, while the earlier ones are made.
    async fn prefetch(&self, changes: &[Change]);

    /// Says whether the change was still needed, since an earlier one may have seen to it.
    async fn apply(&self, change: &Change, resource: &Resource) -> Result<bool>;

    /// Puts back what was there before, and then drops the ledger's entry.
    async fn revert(&self, change: &Change) -> Result<()>;

    /// Applies and reverts all the changes of one batched kind in one step.
    async fn apply_batch(&self, changes: &[&Change]) -> Result<()>;

    /// Does what the changes, or those of a run that was cut off, have left for the end.
    async fn finish(&self) -> Result<()>;

    /// Fails if a service that has just been started exits.
    async fn verify(&self, resource: &Resource) -> Result<()>;

    /// Refuses new inputs that cannot be honoured, or that would lock somebody out. No drain changes that.
    fn check_settings(&self, inputs: &Inputs) -> Result<()>;

    /// Refuses new inputs that running pods would not survive.
    async fn check_pods_survive(&self, inputs: &Inputs) -> Result<()>;

    /// Has the installed software read the settings that new inputs lead to.
    async fn validate(&self, inputs: &Inputs) -> Result<()>;

    /// Saves what lets later reconciles work from the inputs that are being committed.
    fn persist(&self) -> Result<()>;
}
