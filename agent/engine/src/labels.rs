//! Asks the cluster whether the running pods can do without the labels that a pass would change.

use model::recipes::{self, Desired, Inputs};
use model::resource::{Id, Kind};
use model::{Problem, Result, labels};

use crate::machine::Machine;
use crate::saved_config;

const UNKNOWN: &str = "cannot tell whether pods require the node's labels";

pub struct Conflict {
    pub labels: Vec<Id>,
    pub problem: Problem,
}

/// Refuses new inputs whose labels running pods would not survive.
///
/// Without the API server that cannot be told, and such a change cannot wait for later either:
/// kubelet sets the topology labels itself when it starts.
pub async fn check(machine: &Machine, inputs: &Inputs) -> Result<()> {
    if let Some(Err(outage)) = machine.membership.as_ref().map(|membership| &membership.sight)
        && let (Some(before), Some(after)) =
            (machine.book.read(saved_config::accepted), &inputs.config)
        && before.labels.iter().any(|(key, value)| after.labels.get(key) != Some(value))
    {
        return Err(outage.clone().during(UNKNOWN));
    }
    let conflict = conflict(machine, &recipes::desire(inputs)?).await;
    conflict.map_or(Ok(()), |conflict| Err(conflict.problem))
}

/// Pods are listed only if a label would change.
pub async fn conflict(machine: &Machine, desired: &Desired) -> Option<Conflict> {
    let membership = machine.membership.as_ref()?;
    let before = &membership.node()?.labels;
    let after = machine.book.read(|ledger| labels::after_pass(before, desired, ledger));
    if after == *before {
        return None;
    }
    let problem = match membership.api.workloads().await {
        Ok(pods) => labels::check_pods_fit(&pods, before, &after).err()?,
        Err(problem) => problem.during(UNKNOWN),
    };
    let keys = labels::changed_keys(before, &after).into_iter();
    Some(Conflict { labels: keys.map(|key| Id::new(Kind::Label, key)).collect(), problem })
}
