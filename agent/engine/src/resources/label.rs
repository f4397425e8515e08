//! The Node's labels: whether running pods can do without the old ones, and the change itself.

use std::collections::BTreeMap;

use model::components::{self, Desired, Inputs};
use model::ledger::{Entry, Ledger, Origin};
use model::plan::Change;
use model::resource::{Id, Kind};
use model::{Problem, Result, labels};

use super::context::HostContext;
use crate::state::saved_config;

const UNKNOWN: &str = "cannot tell whether pods require the node's labels";

pub struct Conflict {
    pub labels: Vec<Id>,
    pub problem: Problem,
}

/// Refuses new inputs whose labels running pods would not survive.
///
/// Without the API server that cannot be told, and such a change cannot wait for later either:
/// kubelet sets the topology labels itself when it starts.
pub async fn check(context: &HostContext, inputs: &Inputs) -> Result<()> {
    if let Some(Err(outage)) = context.access.as_ref().map(|access| &access.snapshot)
        && let (Some(before), Some(after)) =
            (context.ledger.read(saved_config::last_known_good), &inputs.config)
        && before.labels.iter().any(|(key, value)| after.labels.get(key) != Some(value))
    {
        return Err(outage.clone().during(UNKNOWN));
    }
    let conflict = conflict(context, &components::desire(inputs)?).await;
    conflict.map_or(Ok(()), |conflict| Err(conflict.problem))
}

/// Pods are listed only if a label would change.
pub async fn conflict(context: &HostContext, desired: &Desired) -> Option<Conflict> {
    let access = context.access.as_ref()?;
    let before = &access.node()?.labels;
    let after = context.ledger.read(|ledger| labels::after_reconcile(before, desired, ledger));
    if after == *before {
        return None;
    }
    let problem = match access.api.workloads().await {
        Ok(pods) => labels::check_pods_fit(&pods, before, &after).err()?,
        Err(problem) => problem.during(UNKNOWN),
    };
    let keys = labels::changed_keys(before, &after).into_iter();
    Some(Conflict { labels: keys.map(|key| Id::new(Kind::Label, key)).collect(), problem })
}

/// Makes all of a plan's label changes in one request, so that the Node never has only some of them.
pub async fn apply(context: &HostContext, changes: &[&Change]) -> Result<()> {
    let access = context.access()?;
    let changes = || changes.iter().copied();
    let claim = |ledger: &mut Ledger| {
        for change in changes() {
            let Some(resource) = &change.resource else { continue };
            let earlier = access.node().and_then(|node| node.labels.get(&change.id.name));
            let origin =
                earlier.map_or(Origin::Absent, |value| Origin::Value { value: value.clone() });
            ledger.claim(change.id.clone(), Entry::new(resource.component, origin));
        }
    };
    context.ledger.update(claim).await?;
    let values: BTreeMap<_, _> = context.ledger.read(|ledger| {
        let value = |change| labels::new_value(change, ledger).cloned();
        changes().map(|change| (change.id.name.clone(), value(change))).collect()
    });
    access.api.set_labels(&values).await?;
    let forget = |ledger: &mut Ledger| {
        for removal in changes().filter(|change| change.resource.is_none()) {
            ledger.entries.remove(&removal.id);
        }
    };
    context.ledger.update(forget).await
}
